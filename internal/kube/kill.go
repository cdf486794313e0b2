package kube

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Kill is Delete with the shortest grace period that is not a force: the pod
// stays until its kubelet has confirmed that it stopped.
func (r Resource[T]) Kill(ctx context.Context, c *Client, seen metav1.Object) error {
	second := int64(1)
	return r.delete(ctx, c, seen, &second)
}
