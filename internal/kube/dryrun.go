package kube

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
)

// DryRunCreate returns what Create would store, and stores nothing. The result's
// creationTimestamp is the API server's time.
func (r Resource[T]) DryRunCreate(ctx context.Context, c *Client, view *T) (*T, error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(view)
	if err != nil {
		return nil, r.fail("create", "", "", err)
	}
	obj := &unstructured.Unstructured{Object: content}
	obj.SetGroupVersionKind(r.GVR.GroupVersion().WithKind(r.Kind))
	opts := metav1.CreateOptions{FieldManager: c.Name, DryRun: []string{metav1.DryRunAll}}
	tried, err := r.in(c, obj.GetNamespace()).Create(ctx, obj, opts)
	if err != nil {
		return nil, r.fail("create", obj.GetNamespace(), obj.GetName(), err)
	}
	return r.Decode(tried)
}
