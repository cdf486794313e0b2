package kube

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

// Fields is a JSON merge patch. A nil value removes its key.
type Fields = map[string]any

// Delete gracefully deletes the object exactly as it was read: the same UID and
// resourceVersion. One that has gone is no error; one that has changed is
// IsStale, and must be judged again.
func (r Resource[T]) Delete(ctx context.Context, c *Client, seen metav1.Object) error {
	return r.delete(ctx, c, seen, metav1.DeleteOptions{})
}

// Orphan is Delete, but what the object owns stays.
func (r Resource[T]) Orphan(ctx context.Context, c *Client, seen metav1.Object) error {
	return r.delete(ctx, c, seen, metav1.DeleteOptions{PropagationPolicy: ptr.To(metav1.DeletePropagationOrphan)})
}

// Kill is Delete with the shortest grace period that is not a force: the pod
// stays until its kubelet has confirmed that it stopped.
func (r Resource[T]) Kill(ctx context.Context, c *Client, seen metav1.Object) error {
	return r.delete(ctx, c, seen, metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](1)})
}

// ForceDelete is Delete without waiting for the kubelet. It stops nothing, so
// the caller must hold evidence that the pod's node is fenced.
func (r Resource[T]) ForceDelete(ctx context.Context, c *Client, seen metav1.Object) error {
	return r.delete(ctx, c, seen, metav1.DeleteOptions{GracePeriodSeconds: new(int64)})
}

// ForceDeleteByUID is ForceDelete whatever has changed since the pod was read, for
// when only its node matters. Its owner could otherwise keep it by editing it.
func (r Resource[T]) ForceDeleteByUID(ctx context.Context, c *Client, seen metav1.Object) error {
	return r.deleteIf(ctx, c, seen, metav1.DeleteOptions{GracePeriodSeconds: new(int64)}, nil)
}

func (r Resource[T]) delete(ctx context.Context, c *Client, seen metav1.Object, opts metav1.DeleteOptions) error {
	version := seen.GetResourceVersion()
	return r.deleteIf(ctx, c, seen, opts, &version)
}

func (r Resource[T]) deleteIf(ctx context.Context, c *Client, seen metav1.Object, opts metav1.DeleteOptions, version *string) error {
	err := guard(ctx, seen)
	if err == nil {
		opts.Preconditions = &metav1.Preconditions{UID: ptr.To(seen.GetUID()), ResourceVersion: version}
		err = r.in(c, seen.GetNamespace()).Delete(ctx, seen.GetName(), opts)
	}
	if IsGone(err, seen.GetName()) {
		return nil
	}
	return r.Fail("delete", seen.GetNamespace(), seen.GetName(), err)
}

// Patch merges the fields into the object exactly as it was read, and returns
// the result. If it has changed or gone, the error is IsStale.
func (r Resource[T]) Patch(ctx context.Context, c *Client, seen metav1.Object, fields Fields, subresource ...string) (*T, error) {
	patched, err := r.patch(ctx, c, seen, fields, subresource)
	if err != nil {
		return nil, r.Fail("patch", seen.GetNamespace(), seen.GetName(), err)
	}
	return r.Decode(patched)
}

func (r Resource[T]) patch(ctx context.Context, c *Client, seen metav1.Object, fields Fields, subresource []string) (*unstructured.Unstructured, error) {
	if err := guard(ctx, seen); err != nil {
		return nil, err
	}
	metadata := Fields{}
	if given, ok := fields["metadata"].(Fields); ok {
		maps.Copy(metadata, given)
	}
	metadata["uid"], metadata["resourceVersion"] = seen.GetUID(), seen.GetResourceVersion()
	guarded := Fields{}
	maps.Copy(guarded, fields)
	guarded["metadata"] = metadata
	body, err := json.Marshal(guarded)
	if err != nil {
		return nil, err
	}
	return r.in(c, seen.GetNamespace()).Patch(ctx, seen.GetName(), types.MergePatchType, body,
		metav1.PatchOptions{FieldManager: c.Name}, subresource...)
}

// Create stores the object, whose apiVersion and kind it fills in.
func (r Resource[T]) Create(ctx context.Context, c *Client, view *T) (*T, error) {
	return r.create(ctx, c, view, nil)
}

// DryRunCreate returns what Create would store, and stores nothing. The result's
// creationTimestamp is the API server's time.
func (r Resource[T]) DryRunCreate(ctx context.Context, c *Client, view *T) (*T, error) {
	return r.create(ctx, c, view, []string{metav1.DryRunAll})
}

func (r Resource[T]) create(ctx context.Context, c *Client, view *T, dryRun []string) (*T, error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(view)
	if err != nil {
		return nil, r.Fail("create", "", "", err)
	}
	obj := &unstructured.Unstructured{Object: content}
	kind, _, _ := strings.Cut(r.Kind, ".")
	obj.SetGroupVersionKind(r.GVR.GroupVersion().WithKind(kind))
	created, err := r.in(c, obj.GetNamespace()).Create(ctx, obj, metav1.CreateOptions{FieldManager: c.Name, DryRun: dryRun})
	if err != nil {
		return nil, r.Fail("create", obj.GetNamespace(), obj.GetName(), err)
	}
	return r.Decode(created)
}

// guard refuses a write that no live read stands behind.
func guard(ctx context.Context, seen metav1.Object) error {
	if err := NeedLive(ctx); err != nil {
		return err
	}
	if seen.GetUID() == "" || seen.GetResourceVersion() == "" {
		return errors.New("the object was not read from the cluster: it has no UID or resourceVersion")
	}
	return nil
}
