package finalizer

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// Object identifies one object of any kind, for as long as it exists. Another
// that takes its name means that it has gone.
type Object struct {
	Resource schema.GroupVersionResource
	// Kind names it in actions and blockers. The default is the resource's name.
	Kind string
	// Namespace is empty for a cluster-scoped object.
	Namespace string
	Name      string
	UID       types.UID
}

// ObjectOf identifies an object that was read from the cluster or from a cache.
func ObjectOf(resource schema.GroupVersionResource, kind string, obj metav1.Object) Object {
	return Object{Resource: resource, Kind: kind, Namespace: obj.GetNamespace(), Name: obj.GetName(), UID: obj.GetUID()}
}

// ref names the object for people.
func (o Object) ref() belay.Ref { return o.resource().Ref(o.Namespace, o.Name) }

func (o Object) resource() kube.Resource[unstructured.Unstructured] {
	return kube.Resource[unstructured.Unstructured]{GVR: o.Resource, Kind: cmp.Or(o.Kind, o.Resource.Resource)}
}

func (o Object) validate() error {
	switch {
	case o.Resource.Resource == "" || o.Resource.Version == "":
		return fmt.Errorf("object %q has no resource and version", o.Name)
	case o.Name == "":
		return errors.New("the object has no name")
	case o.UID == "":
		return fmt.Errorf("%s has no UID: without one, a new object of that name could be mistaken for it", o.ref())
	}
	return nil
}

// read returns the object, or nil if it has gone.
func (o Object) read(ctx context.Context, c *kube.Client) (*unstructured.Unstructured, error) {
	live, err := o.resource().Get(ctx, c, o.Namespace, o.Name)
	if live == nil || live.GetUID() != o.UID {
		return nil, err
	}
	return live, nil
}

// Guard shows that it is safe for a finalizer to go.
type Guard struct {
	// Why says what holds once Check passes, as in "its VMI is gone". It is the
	// reason given in the action and in the Event.
	Why string
	// Check returns what still stands in the way, judged from live reads. It is
	// given the object as just read, and must write nothing. An error means
	// unknown, and the finalizer stays.
	Check func(ctx context.Context, obj *unstructured.Unstructured) ([]belay.Blocker, error)
}

func (g Guard) check(ctx context.Context, live *unstructured.Unstructured) ([]belay.Blocker, error) {
	if g.Check == nil {
		return nil, nil
	}
	return g.Check(ctx, live.DeepCopy())
}

func (g Guard) validate(name string) error {
	if g.Check == nil || g.Why == "" {
		return fmt.Errorf("finalizer %q is another controller's: its guard needs a Check and a Why", name)
	}
	return nil
}
