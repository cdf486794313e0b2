package crds

import (
	"context"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
)

// VirtController returns $BELAY_VIRT_CONTROLLER: the path of a real
// virt-controller that runs in place of the played one, or "".
func VirtController() string { return os.Getenv("BELAY_VIRT_CONTROLLER") }

// watchedByVirtController are the kinds that a real virt-controller must be able
// to list before it acts, and of which no test makes any.
var watchedByVirtController = []struct {
	group           string
	versions, kinds []string
}{
	{"kubevirt.io", []string{"v1"}, []string{"InstanceReplicaSet", "InstancePreset"}},
	{"backup.kubevirt.io", []string{"v1alpha1"}, []string{"Backup", "BackupTracker"}},
	{"clone.kubevirt.io", []string{"v1beta1"}, []string{"Clone"}},
	{"export.kubevirt.io", []string{"v1beta1", "v1"}, []string{"Export"}},
	{"instancetype.kubevirt.io", []string{"v1beta1"}, []string{"Instancetype", "Preference", "ClusterInstancetype", "ClusterPreference"}},
	{"pool.kubevirt.io", []string{"v1beta1"}, []string{"Pool"}},
	{"snapshot.kubevirt.io", []string{"v1beta1"}, []string{"Snapshot", "SnapshotContent", "Restore"}},
}

// InstallForVirtController creates schemaless CRDs for the further kinds that a
// real virt-controller watches.
func InstallForVirtController(ctx context.Context, client dynamic.Interface) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, watched := range watchedByVirtController {
		for _, kind := range watched.kinds {
			crd := schemaless(watched.group, "VirtualMachine"+kind, watched.versions)
			group.Go(func() error {
				if err := install(ctx, client, crd); err != nil {
					return fmt.Errorf("install CRD %s: %w", crd.GetName(), err)
				}
				return nil
			})
		}
	}
	return group.Wait()
}

func schemaless(group, kind string, versions []string) *unstructured.Unstructured {
	plural, scope := strings.ToLower(kind)+"s", "Namespaced"
	if strings.Contains(kind, "Cluster") {
		scope = "Cluster"
	}
	var served []any
	for i, version := range versions {
		served = append(served, map[string]any{
			"name": version, "served": true, "storage": i == 0,
			"schema": map[string]any{"openAPIV3Schema": map[string]any{"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
		})
	}
	crd := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{
		"group": group, "scope": scope, "names": map[string]any{"kind": kind, "plural": plural}, "versions": served,
	}}}
	crd.SetGroupVersionKind(definitions.GroupVersion().WithKind("CustomResourceDefinition"))
	crd.SetName(plural + "." + group)
	return crd
}
