package kubelet

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// MarkUnknown writes what the node lifecycle controller would after a node has
// been silent for 50 seconds: Ready=Unknown, and its pods not Ready. The real
// controller then adds its taints.
func (k *Kubelets) MarkUnknown(ctx context.Context, node string) error {
	if k.world.Connected(node) {
		return fmt.Errorf("node %s is not silent: power it off or cut it off first", node)
	}
	core := k.world.As("node-lifecycle").Kube.CoreV1()
	now := time.Now().UTC().Format(time.RFC3339)
	unknown := fmt.Appendf(nil, `{"status":{"conditions":[{"type":"Ready","status":"Unknown","reason":"NodeStatusUnknown",`+
		`"message":"Kubelet stopped posting node status.","lastTransitionTime":%q}]}}`, now)
	if _, err := core.Nodes().PatchStatus(ctx, node, unknown); err != nil {
		return err
	}
	pods, err := core.Pods("").List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + node})
	if err != nil {
		return err
	}
	unready := fmt.Appendf(nil, `{"status":{"conditions":[{"type":"Ready","status":"False","lastTransitionTime":%q}]}}`, now)
	for _, pod := range pods.Items {
		if !hasCondition(&pod.Status, corev1.PodReady) {
			continue
		}
		_, err := core.Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, unready, metav1.PatchOptions{}, "status")
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return nil
}

// AgeLease makes a silent node's last renewal read as that long ago.
func (k *Kubelets) AgeLease(ctx context.Context, node string, age time.Duration) error {
	return k.setRenewTime(ctx, node, time.Now().Add(-age))
}
