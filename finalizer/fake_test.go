package finalizer_test

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic/fake"
	k8stesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay/finalizer"
)

var (
	vmis    = schema.GroupVersionResource{Group: "kubevirt.io", Version: "v1", Resource: "virtualmachineinstances"}
	claims  = schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumeclaims"}
	kinds   = map[schema.GroupVersionResource]string{vmis: "VirtualMachineInstance", claims: "PersistentVolumeClaim"}
	midday  = time.Date(2025, 1, 1, 12, 0, 0, 0, time.UTC)
	anHour  = time.Hour
	notEver = time.Duration(0)
)

// cluster is client-go's fake, with an API server's clock that stands at midday.
// It enforces no precondition and removes no object: the end-to-end tests cover those.
type cluster struct {
	*fake.FakeDynamicClient
	events []*unstructured.Unstructured
}

func newCluster() *cluster {
	c := &cluster{FakeDynamicClient: fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(),
		map[schema.GroupVersionResource]string{vmis: kinds[vmis] + "List", claims: kinds[claims] + "List"})}
	c.PrependReactor("create", "events", func(action k8stesting.Action) (bool, runtime.Object, error) {
		event := action.(k8stesting.CreateAction).GetObject().(*unstructured.Unstructured)
		event.SetCreationTimestamp(metav1.NewTime(midday))
		if event.GetName() != "" {
			c.events = append(c.events, event)
		}
		return true, event, nil
	})
	return c
}

// add stores an object that was deleted that long ago.
func (c *cluster) add(resource schema.GroupVersionResource, name string, deleted time.Duration, finalizers ...string) finalizer.Object {
	obj := &unstructured.Unstructured{}
	obj.SetGroupVersionKind(resource.GroupVersion().WithKind(kinds[resource]))
	obj.SetNamespace("demo")
	obj.SetName(name)
	obj.SetUID(types.UID("uid-" + name))
	obj.SetResourceVersion("1")
	obj.SetFinalizers(finalizers)
	if deleted != notEver {
		obj.SetDeletionTimestamp(&metav1.Time{Time: midday.Add(-deleted)})
	}
	if err := c.Tracker().Create(resource, obj, "demo"); err != nil {
		panic(err)
	}
	return finalizer.ObjectOf(resource, obj.GetKind(), obj)
}

func (c *cluster) finalizers(obj finalizer.Object) []string {
	stored, err := c.Tracker().Get(obj.Resource, obj.Namespace, obj.Name)
	if err != nil {
		panic(err)
	}
	return stored.(metav1.Object).GetFinalizers()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
