package kube

import (
	"cmp"
	"context"
	"reflect"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay"
)

// Resource is a kind of object, read as T: a type of k8s.io/api, or a view that
// embeds metav1.ObjectMeta and declares only the fields that belay uses.
type Resource[T any] struct {
	GVR schema.GroupVersionResource
	// Kind is the kind as a belay.Ref spells it.
	Kind   string
	Mirror Scope
	// Lean keeps in memory only what belay reads of one of Kubernetes' own types.
	Lean bool
}

// Ref names an object of this kind.
func (r Resource[T]) Ref(namespace, name string) belay.Ref {
	return belay.Ref{Kind: r.Kind, Namespace: namespace, Name: name}
}

// RefTo names the object.
func (r Resource[T]) RefTo(obj metav1.Object) belay.Ref {
	return r.Ref(obj.GetNamespace(), obj.GetName())
}

// Get returns the object, or nil if there is none of that name. Any other failure is
// an error, ErrNotServed for a missing CRD: it means unknown, never gone.
func (r Resource[T]) Get(ctx context.Context, c *Client, namespace, name string) (*T, error) {
	found, known, err := r.find(ctx, namespace, Filter{Name, name})
	if !known {
		found, err = share(ctx, scanKey{client: c, gvr: r.GVR, namespace: namespace}, []Filter{{Name, name}}, func([]Filter) ([]metav1.Object, error) {
			live, err := r.in(c, namespace).Get(ctx, name, metav1.GetOptions{})
			if IsGone(err, name) {
				return nil, nil
			}
			return []metav1.Object{live}, err
		})
	}
	if len(found) == 0 || err != nil {
		return nil, r.Fail("get", namespace, name, err)
	}
	return r.Decode(found[0])
}

// GetEach reads the objects together, and returns those that exist.
func (r Resource[T]) GetEach(ctx context.Context, c *Client, namespace string, names []string) ([]*T, error) {
	found, err := Each(names, func(name string) (*T, error) { return r.Get(ctx, c, namespace, name) })
	return slices.DeleteFunc(found, func(obj *T) bool { return obj == nil }), err
}

// List returns the objects that pass the filter, ordered by namespace and name. An
// empty namespace means all.
func (r Resource[T]) List(ctx context.Context, c *Client, namespace string, filter Filter) ([]*T, error) {
	return r.list(ctx, c, namespace, []Filter{filter})
}

// Labelled is List for the objects whose label has any of the values, in one request.
func (r Resource[T]) Labelled(ctx context.Context, c *Client, namespace, label string, values []string) ([]*T, error) {
	var filters []Filter
	for _, value := range sets.List(sets.New(values...)) {
		filters = append(filters, Label(label, value))
	}
	return r.list(ctx, c, namespace, filters)
}

func (r Resource[T]) list(ctx context.Context, c *Client, namespace string, filters []Filter) (_ []*T, err error) {
	var found []metav1.Object
	for _, filter := range filters {
		some, known, failure := r.find(ctx, namespace, filter)
		if found, err = append(found, some...), failure; !known {
			found, err = r.listLive(ctx, c, namespace, filters)
		}
		if !known || err != nil {
			break
		}
	}
	if err != nil {
		return nil, r.Fail("list", namespace, "", err)
	}
	slices.SortFunc(found, func(a, b metav1.Object) int {
		return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
	})
	views := make([]*T, len(found))
	for i, obj := range found {
		if views[i], err = r.Decode(obj); err != nil {
			return nil, err
		}
	}
	return views, nil
}

func (r Resource[T]) listLive(ctx context.Context, c *Client, namespace string, filters []Filter) ([]metav1.Object, error) {
	asked := filters
	if field := filters[0].Field; field.kind == byAnnotation {
		asked = []Filter{HasLabel(field.label)} // The API server's work is the same, so steps can share it.
	}
	shared, err := share(ctx, scanKey{client: c, gvr: r.GVR, namespace: namespace}, asked, func(filters []Filter) (all []metav1.Object, err error) {
		_, err = Pages(ctx, r.in(c, namespace), selector(r.GVR.Resource, filters), func(obj metav1.Object) {
			// What the API server cannot filter out is dropped page by page.
			if passesAny(filters, obj) {
				all = append(all, obj)
			}
		})
		return all, err
	})
	return slices.DeleteFunc(slices.Clone(shared), func(obj metav1.Object) bool { return !passesAny(filters, obj) }), err
}

func (r Resource[T]) find(ctx context.Context, namespace string, filter Filter) ([]metav1.Object, bool, error) {
	c, ok := ctx.Value(cachedKey{}).(cached)
	if !ok {
		return nil, false, nil
	}
	return c.source.Find(ctx, r.Untyped(), namespace, filter)
}

// PageSize keeps each answer, and the API server's memory for it, small.
const PageSize = 500

// Pages lists live, in pages that are all of one moment, and returns its resourceVersion.
func Pages(ctx context.Context, in dynamic.ResourceInterface, opts metav1.ListOptions, each func(metav1.Object)) (string, error) {
	for opts.Limit = PageSize; ; {
		page, err := in.List(ctx, opts)
		if err != nil {
			return "", err
		}
		for i := range page.Items {
			each(&page.Items[i])
		}
		if opts.Continue = page.GetContinue(); opts.Continue == "" {
			return page.GetResourceVersion(), nil
		}
	}
}

// Decode returns a typed or unstructured object as a T. A T is copied one level deep,
// so change a map or a slice of the result only by replacing it.
func (r Resource[T]) Decode(obj metav1.Object) (*T, error) {
	view := new(T)
	if typed, ok := any(obj).(*T); ok {
		*view = *typed
		return view, nil
	}
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(obj)
	if err == nil {
		err = runtime.DefaultUnstructuredConverter.FromUnstructured(content, view)
	}
	if err != nil {
		return nil, Invalid(r.RefTo(obj), err)
	}
	return view, nil
}

// Untyped describes the resource to a Source.
func (r Resource[T]) Untyped() Kind {
	return Kind{GVR: r.GVR, Mirror: r.Mirror, Type: reflect.TypeFor[T](), Lean: r.Lean, Trim: func(obj metav1.Object) metav1.Object {
		view, err := r.Decode(obj)
		if trimmed, ok := any(view).(metav1.Object); ok && err == nil {
			return trim(trimmed, r.Lean)
		}
		return obj // Whoever reads it gets the error.
	}}
}

func (r Resource[T]) in(c *Client, namespace string) dynamic.ResourceInterface {
	return c.Client.Resource(r.GVR).Namespace(namespace)
}
