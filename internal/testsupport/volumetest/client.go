package volumetest

import (
	"context"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/cache"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
)

var kinds = map[schema.GroupVersion][]string{
	{Version: "v1"}:                                           {"Pod", "Node", "PersistentVolume", "PersistentVolumeClaim", "Event", "ResourceQuota", "ConfigMap"},
	{Group: "policy", Version: "v1"}:                          {"PodDisruptionBudget"},
	{Group: "coordination.k8s.io", Version: "v1"}:             {"Lease"},
	{Group: "snapshot.storage.k8s.io", Version: "v1"}:         {"VolumeSnapshot", "VolumeSnapshotContent"},
	{Group: "harvesterhci.io", Version: "v1beta1"}:            {"VirtualMachineBackup", "VirtualMachineRestore", "Upgrade"},
	{Group: "nodemaintenance.medik8s.io", Version: "v1beta1"}: {"NodeMaintenance"},
	{Group: "storage.k8s.io", Version: "v1"}:                  {"VolumeAttachment", "CSINode"},
	{Group: "longhorn.io", Version: "v1beta2"}:                {"Volume", "VolumeAttachment", "Engine", "EngineFrontend", "Replica", "Node", "InstanceManager", "Backup", "BackupTarget"},
	{Group: "kubevirt.io", Version: "v1"}:                     {"VirtualMachine", "VirtualMachineInstance", "VirtualMachineInstanceMigration", "KubeVirt"},
}

// Client serves a snapshot. It records writes and applies none, so it shows what
// is decided, and nothing of how a cluster answers.
type Client struct{ *fake.FakeDynamicClient }

// Client returns a client for the cluster and any further objects.
func (c Cluster) Client(more ...*unstructured.Unstructured) Client {
	lists := map[schema.GroupVersionResource]string{}
	for version, names := range kinds {
		for _, kind := range names {
			resource, _ := meta.UnsafeGuessKindToResource(version.WithKind(kind))
			lists[resource] = kind + "List"
		}
	}
	var objects []runtime.Object
	for _, obj := range append(c.Objects(), more...) {
		objects = append(objects, obj)
	}
	client := Client{fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), lists, objects...)}
	client.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if c.NoLonghorn && action.GetResource().Group == "longhorn.io" {
			return true, nil, apierrors.NewNotFound(action.GetResource().GroupResource(), "")
		}
		if created, ok := action.(clienttesting.CreateAction); ok {
			obj := created.GetObject().(*unstructured.Unstructured).DeepCopy()
			obj.SetUID("uid-created")
			obj.SetResourceVersion("1")
			return true, obj, nil
		}
		return isWrite(action), Object("v1", "Status", "", "", Fields{}), nil
	})
	return client
}

// Caches returns the cluster as a host's informers would hold it.
func (c Cluster) Caches() map[schema.GroupResource]belay.Cache {
	caches := map[schema.GroupResource]belay.Cache{}
	for version, names := range kinds {
		for _, kind := range names {
			store := cache.NewStore(cache.MetaNamespaceKeyFunc)
			for _, obj := range c.Objects() {
				if obj.GroupVersionKind() == version.WithKind(kind) {
					_ = store.Add(obj)
				}
			}
			resource, _ := meta.UnsafeGuessKindToResource(version.WithKind(kind))
			caches[resource.GroupResource()] = store
		}
	}
	return caches
}

// Host returns a host that uses the client.
func (c Client) Host() belay.Host { return belay.Host{Client: c} }

// Writes returns the requests that were not reads.
func (c Client) Writes() []clienttesting.Action {
	return slices.DeleteFunc(c.Actions(), func(action clienttesting.Action) bool { return !isWrite(action) })
}

func isWrite(action clienttesting.Action) bool {
	return action.GetVerb() != "get" && action.GetVerb() != "list"
}

// Evidence makes the cluster a [fencing.Reader] of its fenced nodes.
func (c Cluster) Evidence(_ context.Context, node string) (*fencing.Evidence, error) {
	if slices.ContainsFunc(c.Nodes, func(n Node) bool { return n.Name == node && n.Fenced }) {
		return &fencing.Evidence{Node: node, State: fencing.Off, Strength: fencing.Observed}, nil
	}
	return nil, nil
}

// Reasons returns the blockers' reasons, in order and without repeats.
func Reasons(blockers []belay.Blocker) []belay.Reason {
	var reasons []belay.Reason
	for _, blocker := range blockers {
		if !slices.Contains(reasons, blocker.Reason) {
			reasons = append(reasons, blocker.Reason)
		}
	}
	return reasons
}
