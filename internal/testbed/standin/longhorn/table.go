package longhorn

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// table is a cache of one kind that sees its own writes at once, so that a
// controller neither waits for its watch nor repeats a write. Objects are
// grouped by their volume; those of no volume, by their name.
type table[Spec, Status any] struct {
	kind    string
	client  dynamic.ResourceInterface
	changed func(group string)

	mu     sync.Mutex
	groups map[string][]*Object[Spec, Status]
	// gone keeps a late answer from bringing a deleted object back.
	gone map[types.UID]bool
}

func groupOf(obj metav1.Object) string { return cmp.Or(obj.GetLabels()[VolumeLabel], obj.GetName()) }

func revision(obj metav1.Object) uint64 {
	n, _ := strconv.ParseUint(obj.GetResourceVersion(), 10, 64)
	return n
}

// Decode reads an unstructured Longhorn object as T, one of this package's kinds.
func Decode[T any](item *unstructured.Unstructured) (*T, error) {
	obj := new(T)
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(item.Object, obj); err != nil {
		return nil, fmt.Errorf("decode %s %s: %w", item.GetKind(), item.GetName(), err)
	}
	return obj, nil
}

// list returns the group's objects, by name. The slice is never modified.
func (t *table[Spec, Status]) list(group string) []*Object[Spec, Status] {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.groups[group]
}

func (t *table[Spec, Status]) get(name string) *Object[Spec, Status] {
	if found := t.list(name); len(found) > 0 {
		return found[0]
	}
	return nil
}

func (t *table[Spec, Status]) keys() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	keys := make([]string, 0, len(t.groups))
	for key := range t.groups {
		keys = append(keys, key)
	}
	return keys
}

// follow sets the table up and feeds it from the world's watch.
func (t *table[Spec, Status]) follow(w *standin.World, resource schema.GroupVersionResource, kind string, changed func(string)) error {
	t.kind, t.changed = kind, changed
	t.client = w.As(Manager).Dynamic.Resource(resource).Namespace(w.LonghornNamespace)
	t.groups, t.gone = map[string][]*Object[Spec, Status]{}, map[types.UID]bool{}
	_, err := w.Watch(resource, func(event standin.Event) {
		item, ok := event.Object.(*unstructured.Unstructured)
		switch {
		case !ok || item.GetNamespace() != w.LonghornNamespace:
		case event.Gone:
			t.drop(item)
		default:
			if _, err := t.keep(item, nil); err != nil {
				w.Logf("longhorn: %v", err)
			}
		}
	})
	return err
}

// keep stores the result of a request, unless the table has a later one.
func (t *table[Spec, Status]) keep(item *unstructured.Unstructured, err error) (*Object[Spec, Status], error) {
	if err != nil {
		return nil, err
	}
	obj, err := Decode[Object[Spec, Status]](item)
	if err != nil {
		return nil, err
	}
	obj.ManagedFields = nil
	group := groupOf(obj)
	t.mu.Lock()
	objects := t.groups[group]
	i, found := slices.BinarySearchFunc(objects, obj.Name, func(o *Object[Spec, Status], name string) int { return cmp.Compare(o.Name, name) })
	if t.gone[obj.UID] || found && revision(objects[i]) >= revision(obj) {
		t.mu.Unlock()
		return obj, nil
	}
	objects = slices.Clone(objects)
	if found {
		objects[i] = obj
	} else {
		objects = slices.Insert(objects, i, obj)
	}
	t.groups[group] = objects
	t.mu.Unlock()
	t.changed(group)
	return obj, nil
}

func (t *table[Spec, Status]) drop(obj metav1.Object) {
	group := groupOf(obj)
	t.mu.Lock()
	t.gone[obj.GetUID()] = true
	t.groups[group] = slices.DeleteFunc(slices.Clone(t.groups[group]), func(o *Object[Spec, Status]) bool { return o.UID == obj.GetUID() })
	if len(t.groups[group]) == 0 {
		delete(t.groups, group)
	}
	t.mu.Unlock()
	t.changed(group)
}

// read is list from the API server.
func (t *table[Spec, Status]) read(ctx context.Context, volume string) ([]*Object[Spec, Status], error) {
	list, err := t.client.List(ctx, metav1.ListOptions{LabelSelector: VolumeLabel + "=" + volume})
	if err != nil {
		return nil, err
	}
	objects := make([]*Object[Spec, Status], len(list.Items))
	for i := range list.Items {
		if objects[i], err = t.keep(&list.Items[i], nil); err != nil {
			return nil, err
		}
	}
	return objects, nil
}

// readOne is get from the API server.
func (t *table[Spec, Status]) readOne(ctx context.Context, name string) (*Object[Spec, Status], error) {
	obj, err := t.keep(t.client.Get(ctx, name, metav1.GetOptions{}))
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return obj, err
}

func (t *table[Spec, Status]) create(ctx context.Context, meta metav1.ObjectMeta, spec Spec) (*Object[Spec, Status], error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&Object[Spec, Status]{
		TypeMeta:   metav1.TypeMeta{APIVersion: groupVersion.String(), Kind: t.kind},
		ObjectMeta: meta,
		Spec:       spec,
	})
	if err != nil {
		return nil, err
	}
	delete(content, "status")
	return t.keep(t.client.Create(ctx, &unstructured.Unstructured{Object: content}, metav1.CreateOptions{}))
}

// setSpec writes the spec if it differs, and if the object is still as seen.
func (t *table[Spec, Status]) setSpec(ctx context.Context, seen *Object[Spec, Status], spec Spec) (*Object[Spec, Status], error) {
	return t.set(ctx, seen, "spec", &seen.Spec, &spec)
}

// setStatus is setSpec for the status.
func (t *table[Spec, Status]) setStatus(ctx context.Context, seen *Object[Spec, Status], status Status) (*Object[Spec, Status], error) {
	return t.set(ctx, seen, "status", &seen.Status, &status, "status")
}

// set patches rather than updates, so that fields it does not know survive.
func (t *table[Spec, Status]) set(ctx context.Context, seen *Object[Spec, Status], field string, before, after any, subresource ...string) (*Object[Spec, Status], error) {
	if reflect.DeepEqual(before, after) {
		return seen, nil
	}
	old, err := runtime.DefaultUnstructuredConverter.ToUnstructured(before)
	if err != nil {
		return nil, err
	}
	wanted, err := runtime.DefaultUnstructuredConverter.ToUnstructured(after)
	if err != nil {
		return nil, err
	}
	markRemoved(old, wanted)
	return t.patch(ctx, seen, map[string]any{"metadata": map[string]any{"resourceVersion": seen.ResourceVersion}, field: wanted}, subresource...)
}

// markRemoved adds the nulls by which a merge patch removes keys.
func markRemoved(old, wanted map[string]any) {
	for key, was := range old {
		now, kept := wanted[key]
		if !kept {
			wanted[key] = nil
		}
		wasMap, _ := was.(map[string]any)
		if nowMap, ok := now.(map[string]any); ok {
			markRemoved(wasMap, nowMap)
		}
	}
}

func (t *table[Spec, Status]) patch(ctx context.Context, seen *Object[Spec, Status], fields map[string]any, subresource ...string) (*Object[Spec, Status], error) {
	body, err := json.Marshal(fields)
	if err != nil {
		return nil, err
	}
	return t.keep(t.client.Patch(ctx, seen.Name, types.MergePatchType, body, metav1.PatchOptions{}, subresource...))
}

// remove deletes the object, and reads back what its finalizer keeps of it.
func (t *table[Spec, Status]) remove(ctx context.Context, seen *Object[Spec, Status]) error {
	if seen.Deleting() {
		return nil
	}
	err := t.client.Delete(ctx, seen.Name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &seen.UID}})
	if err == nil {
		_, err = t.keep(t.client.Get(ctx, seen.Name, metav1.GetOptions{}))
	}
	if apierrors.IsNotFound(err) {
		t.drop(seen)
		return nil
	}
	return err
}

// release removes Longhorn's finalizer from an object that is being deleted.
func (t *table[Spec, Status]) release(ctx context.Context, seen *Object[Spec, Status]) error {
	rest := slices.DeleteFunc(slices.Clone(seen.Finalizers), func(name string) bool { return name == Finalizer })
	if len(rest) == len(seen.Finalizers) {
		return nil
	}
	_, err := t.patch(ctx, seen, map[string]any{"metadata": map[string]any{"resourceVersion": seen.ResourceVersion, "finalizers": rest}})
	if apierrors.IsNotFound(err) || err == nil && len(rest) == 0 {
		t.drop(seen)
		return nil
	}
	return err
}
