package kubevirt

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"sync"

	jsonpatch "github.com/evanphx/json-patch/v5"
	jsondiff "gomodules.xyz/jsonpatch/v2"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// object is a pointer to a struct with metadata.
type object[T any] interface {
	*T
	metav1.Object
}

// store holds one kind of object, decoded once and grouped by the VM that it
// belongs to. It takes in the replies to its own writes, so that a controller
// never repeats a creation that its watch has yet to show.
type store[T any, P object[T]] struct {
	world    *standin.World
	resource schema.GroupVersionResource
	kind     string
	// keyOf returns the namespace/name of the object's VM, or "" to ignore it.
	keyOf func(P) string

	mu     sync.RWMutex
	groups map[string][]P
	gone   map[types.UID]bool
}

func newStore[T any, P object[T]](w *standin.World, resource schema.GroupVersionResource, kind string, keyOf func(P) string) *store[T, P] {
	return &store[T, P]{world: w, resource: resource, kind: kind, keyOf: keyOf, groups: map[string][]P{}, gone: map[types.UID]bool{}}
}

func key(namespace, name string) string { return namespace + "/" + name }

func ownKey[P metav1.Object](obj P) string { return key(obj.GetNamespace(), obj.GetName()) }

func decode[T any](obj *unstructured.Unstructured) (*T, error) {
	decoded := new(T)
	return decoded, runtime.DefaultUnstructuredConverter.FromUnstructured(obj.Object, decoded)
}

func (s *store[T, P]) decode(obj metav1.Object) (P, error) {
	if typed, ok := obj.(P); ok {
		return typed, nil
	}
	decoded, err := decode[T](obj.(*unstructured.Unstructured))
	P(decoded).SetManagedFields(nil)
	return decoded, err
}

func (s *store[T, P]) watch(changed func(key string, obj P)) error {
	_, err := s.world.Watch(s.resource, func(event standin.Event) {
		obj, err := s.decode(event.Object)
		if err != nil {
			s.world.Logf("kubevirt: cannot decode %s %s: %v", s.kind, event.Object.GetName(), err)
			return
		}
		if key := s.keyOf(obj); key != "" {
			s.put(key, obj, event.Gone)
			changed(key, obj)
		}
	})
	return err
}

func (s *store[T, P]) put(key string, obj P, gone bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	group := slices.Clone(s.groups[key])
	i := slices.IndexFunc(group, func(known P) bool { return known.GetUID() == obj.GetUID() })
	switch {
	case gone:
		s.gone[obj.GetUID()] = true
		if i >= 0 {
			group = slices.Delete(group, i, i+1)
		}
	case s.gone[obj.GetUID()]:
	case i < 0:
		group = append(group, obj)
	case version(obj) > version(group[i]):
		group[i] = obj
	}
	s.groups[key] = group
}

func version(obj metav1.Object) uint64 {
	n, _ := strconv.ParseUint(obj.GetResourceVersion(), 10, 64)
	return n
}

// list returns a VM's objects, oldest first. They are shared: do not modify them.
func (s *store[T, P]) list(key string) []P {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.groups[key]
}

// find returns the newest of a VM's objects that matches, or nil.
func (s *store[T, P]) find(key string, match func(P) bool) P {
	for _, obj := range slices.Backward(s.list(key)) {
		if match(obj) {
			return obj
		}
	}
	return nil
}

func (s *store[T, P]) get(key string) P { return s.find(key, func(P) bool { return true }) }

func (s *store[T, P]) all() []P {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var all []P
	for _, key := range slices.Sorted(maps.Keys(s.groups)) {
		all = append(all, s.groups[key]...)
	}
	return all
}

func (s *store[T, P]) client(author, namespace string) dynamic.ResourceInterface {
	return s.world.As(author).Dynamic.Resource(s.resource).Namespace(namespace)
}

func (s *store[T, P]) keep(reply *unstructured.Unstructured, err error) (P, error) {
	if err != nil {
		return nil, err
	}
	obj, err := s.decode(reply)
	if err == nil {
		s.put(s.keyOf(obj), obj, false)
	}
	return obj, err
}

// read asks the API server.
func (s *store[T, P]) read(ctx context.Context, namespace, name string) (P, error) {
	return s.keep(s.client(authorAPI, namespace).Get(ctx, name, metav1.GetOptions{}))
}

// create takes a pointer to any struct that marshals as the object.
func (s *store[T, P]) create(ctx context.Context, author string, from any) (P, error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(from)
	if err != nil {
		return nil, err
	}
	delete(content, "status")
	obj := &unstructured.Unstructured{Object: content}
	obj.SetGroupVersionKind(s.resource.GroupVersion().WithKind(s.kind))
	return s.keep(s.client(author, obj.GetNamespace()).Create(ctx, obj, metav1.CreateOptions{}))
}

// update writes what edit changes, if anything, provided that the object is as
// it was seen. Fields that T does not declare are left alone.
func (s *store[T, P]) update(ctx context.Context, author string, seen P, edit func(P), subresource ...string) error {
	before, after, err := s.apply(seen, edit)
	if err != nil || bytes.Equal(before, after) {
		return err
	}
	patch, err := jsonpatch.CreateMergePatch(before, after)
	if err != nil {
		return err
	}
	patch, err = jsonpatch.MergeMergePatches(patch, []byte(`{"metadata":{"resourceVersion":"`+seen.GetResourceVersion()+`"}}`))
	if err != nil {
		return err
	}
	_, err = s.keep(s.client(author, seen.GetNamespace()).Patch(ctx, seen.GetName(), types.MergePatchType, patch, metav1.PatchOptions{}, subresource...))
	return ignoreGone(err)
}

// updateInPlace is update for an object whose lists a real controller writes too.
// A merge patch would replace each list, and drop its items' undeclared fields.
func (s *store[T, P]) updateInPlace(ctx context.Context, author string, seen P, edit func(P)) error {
	before, after, err := s.apply(seen, edit)
	if err != nil || bytes.Equal(before, after) {
		return err
	}
	operations, err := jsondiff.CreatePatch(before, after)
	if err != nil {
		return err
	}
	patch, err := json.Marshal(append(operations, jsondiff.NewOperation("replace", "/metadata/resourceVersion", seen.GetResourceVersion())))
	if err != nil {
		return err
	}
	_, err = s.keep(s.client(author, seen.GetNamespace()).Patch(ctx, seen.GetName(), types.JSONPatchType, patch, metav1.PatchOptions{}))
	return ignoreGone(err)
}

// apply returns an object's JSON before and after an edit, which it makes on a copy.
func (s *store[T, P]) apply(seen P, edit func(P)) (before, after []byte, err error) {
	if before, err = json.Marshal(seen); err != nil {
		return nil, nil, err
	}
	edited := P(new(T))
	if err := json.Unmarshal(before, edited); err != nil {
		return nil, nil, err
	}
	edit(edited)
	after, err = json.Marshal(edited)
	return before, after, err
}

// delete is virt-controller's. It skips an object that is already going.
func (s *store[T, P]) delete(ctx context.Context, seen P) error {
	if seen == nil || seen.GetDeletionTimestamp() != nil {
		return nil
	}
	options := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(seen.GetUID()))}
	return ignoreGone(s.client(authorController, seen.GetNamespace()).Delete(ctx, seen.GetName(), options))
}

// release removes one of virt-controller's finalizers.
func (s *store[T, P]) release(ctx context.Context, seen P, finalizer string) error {
	if !slices.Contains(seen.GetFinalizers(), finalizer) {
		return nil
	}
	return s.update(ctx, authorController, seen, func(obj P) {
		obj.SetFinalizers(slices.DeleteFunc(obj.GetFinalizers(), func(f string) bool { return f == finalizer }))
	})
}

func ignoreGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
