package failover

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// conditionReason is that of the conditions which a release writes.
const conditionReason = "NodeFenced"

// editFencedNode retries a lost race itself: several controllers answer each of
// these writes with one of their own.
func (a *acting) editFencedNode(ctx context.Context, v verb) error {
	for attempt := 1; ; attempt++ {
		if err := a.tryEditFencedNode(ctx, v); !kube.IsStale(err) || attempt == 5 {
			return err
		}
	}
}

func (a *acting) tryEditFencedNode(ctx context.Context, v verb) error {
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	node, err := a.sameOutage(ctx)
	switch {
	case err != nil:
	case v == markUnknown:
		err = a.markUnknown(ctx, node)
	case v == addTaint && !outOfService(node):
		err = a.setTaints(ctx, node, append(node.Spec.Taints, ourTaint))
	case v == backdateHeartbeat:
		annotations := kube.Fields{kubevirt.AnnotationHeartbeat: staleHeartbeat(a.evidence)}
		_, err = kube.Nodes.Patch(ctx, a.client, node, kube.Fields{"metadata": kube.Fields{"annotations": annotations}})
	}
	return err
}

// markUnknown keeps the condition's heartbeat time, which is a sign of life.
func (a *acting) markUnknown(ctx context.Context, node *corev1.Node) error {
	conditions := node.Status.Conditions
	i := slices.IndexFunc(conditions, func(c corev1.NodeCondition) bool { return c.Type == corev1.NodeReady })
	if i < 0 {
		i, conditions = len(conditions), append(conditions, corev1.NodeCondition{Type: corev1.NodeReady})
	}
	ready := &conditions[i]
	if ready.Status == corev1.ConditionUnknown {
		return nil
	}
	ready.Status, ready.Reason, ready.Message = corev1.ConditionUnknown, conditionReason, a.evidence.String()
	ready.LastTransitionTime = metav1.NewTime(a.evidence.Time)
	_, err := kube.Nodes.Patch(ctx, a.client, node, kube.Fields{"status": kube.Fields{"conditions": conditions}}, "status")
	return err
}

func (a *acting) setTaints(ctx context.Context, node *corev1.Node, taints []corev1.Taint) error {
	_, err := kube.Nodes.Patch(ctx, a.client, node, kube.Fields{"spec": kube.Fields{"taints": taints}})
	return err
}

// forceDeletePod notes a pod that cannot be deleted, which then holds up no other.
// Any failure may be its owner's doing, but only a denial is known at once to last.
func (a *acting) forceDeletePod(ctx context.Context, pod *corev1.Pod) (made bool, err error) {
	switch err = kube.Pods.ForceDeleteByUID(ctx, a.client, pod); {
	case err == nil || kube.IsStale(err):
		return err == nil, nil
	case !kube.IsDenied(err) && !a.memory.failedBefore(a.name, pod.UID):
		return false, err
	}
	refusal, known := kube.BlockerFor(err)
	if !known {
		refusal = a.podRemains(pod)
		refusal.Message, refusal.Remedy = fmt.Sprintf("The pod cannot be deleted: %.300v.", err), "Clear that cause."
	}
	a.memory.refused(a.name, pod.UID, refusal)
	return false, nil
}

// markPodUnready does what Kubernetes does only for a node that it marked itself.
func (a *acting) markPodUnready(ctx context.Context, pod *corev1.Pod) error {
	conditions := slices.Clone(pod.Status.Conditions)
	for i := range conditions {
		if c := &conditions[i]; c.Type == corev1.PodReady {
			c.Status, c.Reason, c.LastTransitionTime = corev1.ConditionFalse, conditionReason, metav1.NewTime(a.evidence.Time)
		}
	}
	_, err := kube.Pods.Patch(ctx, a.client, pod, kube.Fields{"status": kube.Fields{"conditions": conditions}}, "status")
	return err
}
