package kube

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay"
)

// Resource is a kind of object, read as T: a type of k8s.io/api, or a view that
// embeds metav1.ObjectMeta and declares only the fields that belay uses.
type Resource[T any] struct {
	GVR schema.GroupVersionResource
	// Kind is the kind as a belay.Ref spells it.
	Kind string
}

// Ref names an object of this kind.
func (r Resource[T]) Ref(namespace, name string) belay.Ref {
	return belay.Ref{Kind: r.Kind, Namespace: namespace, Name: name}
}

// RefTo names the object.
func (r Resource[T]) RefTo(obj metav1.Object) belay.Ref {
	return r.Ref(obj.GetNamespace(), obj.GetName())
}

// Get returns the object, or nil if the server says that there is none of that
// name. Any other failure is an error, ErrNotServed for a missing CRD: it means
// unknown, never gone.
func (r Resource[T]) Get(ctx context.Context, c *Client, namespace, name string) (*T, error) {
	item, err := r.get(ctx, c, namespace, name)
	if item == nil || err != nil {
		return nil, r.Fail("get", namespace, name, err)
	}
	return r.Decode(item)
}

func (r Resource[T]) get(ctx context.Context, c *Client, namespace, name string) (any, error) {
	if store := r.store(ctx, c); store != nil {
		key := name
		if namespace != "" {
			key = namespace + "/" + name
		}
		item, exists, err := store.GetByKey(key)
		if !exists {
			return nil, err
		}
		return item, err
	}
	item, err := r.in(c, namespace).Get(ctx, name, metav1.GetOptions{})
	if IsGone(err, name) {
		return nil, nil
	}
	return item, err
}

// List returns the objects that have all the labels, ordered by namespace and
// name. An empty namespace means all.
func (r Resource[T]) List(ctx context.Context, c *Client, namespace string, with labels.Set) ([]*T, error) {
	selector := labels.SelectorFromValidatedSet(with)
	store := r.store(ctx, c)
	if store == nil {
		return r.Select(ctx, c, namespace, metav1.ListOptions{LabelSelector: selector.String()})
	}
	var found []metav1.Object
	for _, item := range store.List() {
		obj, ok := item.(metav1.Object)
		if ok && (namespace == "" || obj.GetNamespace() == namespace) && selector.Matches(labels.Set(obj.GetLabels())) {
			found = append(found, obj)
		}
	}
	return r.decodeSorted(found)
}

// pageSize keeps each answer, and the API server's memory for it, small.
const pageSize = 500

// Select is List for any label or field selector. It is always live, and its pages
// are all of one moment.
func (r Resource[T]) Select(ctx context.Context, c *Client, namespace string, opts metav1.ListOptions) ([]*T, error) {
	var found []metav1.Object
	for opts.Limit = pageSize; ; {
		page, err := r.in(c, namespace).List(ctx, opts)
		if err != nil {
			return nil, r.Fail("list", namespace, "", err)
		}
		for i := range page.Items {
			found = append(found, &page.Items[i])
		}
		if opts.Continue = page.GetContinue(); opts.Continue == "" {
			return r.decodeSorted(found)
		}
	}
}

func (r Resource[T]) decodeSorted(found []metav1.Object) ([]*T, error) {
	slices.SortFunc(found, func(a, b metav1.Object) int {
		return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
	})
	views := make([]*T, len(found))
	for i, obj := range found {
		view, err := r.Decode(obj)
		if err != nil {
			return nil, err
		}
		views[i] = view
	}
	return views, nil
}

// Decode copies a typed or unstructured object into a T.
func (r Resource[T]) Decode(item any) (*T, error) {
	obj, ok := item.(metav1.Object)
	if !ok {
		return nil, fmt.Errorf("decode %s: %T is not a Kubernetes object", r.Kind, item)
	}
	if typed, ok := item.(*T); ok {
		return clone(typed), nil
	}
	view := new(T)
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(item)
	if err == nil {
		err = runtime.DefaultUnstructuredConverter.FromUnstructured(content, view)
	}
	if err != nil {
		return nil, Invalid(r.RefTo(obj), err)
	}
	return view, nil
}

// clone spares an object from a typed cache two conversions. Only tests cache views,
// which have no DeepCopy.
func clone[T any](item *T) *T {
	if deep, ok := any(item).(interface{ DeepCopy() *T }); ok {
		return deep.DeepCopy()
	}
	shallow := *item
	return &shallow
}

func (r Resource[T]) in(c *Client, namespace string) dynamic.ResourceInterface {
	return c.Client.Resource(r.GVR).Namespace(namespace)
}

func (r Resource[T]) store(ctx context.Context, c *Client) belay.Cache {
	if !IsCached(ctx) {
		return nil
	}
	return c.Caches[r.GVR.GroupResource()]
}
