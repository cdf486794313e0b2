package failover

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// conditionReason is that of the conditions which a release writes.
const conditionReason = "NodeFenced"

// force makes a write that would harm a node that runs, and reports whether it was made.
func (a *executor) force(ctx context.Context, w write, confirm func(context.Context) ([]belay.Blocker, error)) (bool, error) {
	planned := engine.Write{Action: w.action(), Confirm: confirm}
	if w.pod == nil {
		return a.editFencedNode(ctx, planned, w.verb)
	}
	planned.Target = kube.Pods.Reference(w.pod)
	sent := false
	planned.Do = func(ctx context.Context) error {
		if sent = true; w.verb == markPodUnready {
			return a.markPodUnready(ctx, w.pod)
		}
		return kube.Pods.ForceDeleteByUID(ctx, a.client, w.pod)
	}
	result, err := a.writer.Write(ctx, planned)
	switch {
	case result.Done || !sent && err != nil:
		return result.Done, err
	case w.verb == forceDeletePod && !kube.IsStale(err):
		return false, a.skipPod(w.pod, result.Blockers, err)
	case err != nil:
		// Nothing waits for it, and the next step repeats it.
		a.client.Logger(ctx).V(1).Info("Cannot write to a pod", "action", planned.String(), "error", err.Error())
	}
	return false, nil
}

// editFencedNode retries a lost race itself: several controllers answer each of
// these writes with one of their own.
func (a *executor) editFencedNode(ctx context.Context, planned engine.Write, v verb) (made bool, err error) {
	var node *corev1.Node
	planned.Target = kube.Nodes.Reference(a.node)
	planned.Confirm = func(ctx context.Context) ([]belay.Blocker, error) {
		return nil, kube.Together(
			func() error { return a.recheck(ctx, v) },
			func() (err error) { node, err = a.sameOutage(ctx); return err },
		)
	}
	planned.Do = func(ctx context.Context) (err error) {
		switch {
		case v == deleteNode:
			err = kube.Nodes.Delete(ctx, a.client, a.node)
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
	err = retry.OnError(retry.DefaultRetry, apierrors.IsConflict, func() error {
		result, err := a.writer.Write(ctx, planned)
		if made = result.Done; len(result.Blockers) > 0 {
			return blocked{result.Blockers[0]}
		}
		return err
	})
	return made, err
}

// markUnknown keeps the condition's heartbeat time, which is a sign of life.
func (a *executor) markUnknown(ctx context.Context, node *corev1.Node) error {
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

// setTaints leaves the annotation as it is while our taint outlasts its evidence.
func (a *executor) setTaints(ctx context.Context, node *corev1.Node, taints []corev1.Taint) error {
	mark := kube.Fields{}
	if !slices.ContainsFunc(taints, isOurTaint) {
		mark[annotationFenced] = nil
	} else if a.evidence != nil {
		mark[annotationFenced] = a.evidence.BootID
	}
	_, err := kube.Nodes.Patch(ctx, a.client, node, kube.Fields{"metadata": kube.Fields{"annotations": mark}, "spec": kube.Fields{"taints": taints}})
	return err
}

// skipPod notes a pod that cannot be deleted, which then holds up no other. Any
// failure may be its owner's doing, but only a refusal is known at once to last.
func (a *executor) skipPod(pod *corev1.Pod, refusals []belay.Blocker, err error) error {
	if len(refusals) == 0 {
		if !a.memory.failedBefore(a.name, pod.UID) {
			return err
		}
		failure := a.podRemains(pod)
		failure.Message, failure.Remedy = fmt.Sprintf("The pod cannot be deleted: %.300v.", err), "Clear that cause."
		refusals = append(refusals, failure)
	}
	a.memory.refused(a.name, pod.UID, refusals[0])
	return nil
}

// markPodUnready does what Kubernetes does only for a node that it marked itself.
func (a *executor) markPodUnready(ctx context.Context, pod *corev1.Pod) error {
	conditions := slices.Clone(pod.Status.Conditions)
	for i := range conditions {
		if c := &conditions[i]; c.Type == corev1.PodReady {
			c.Status, c.Reason, c.LastTransitionTime = corev1.ConditionFalse, conditionReason, metav1.NewTime(a.evidence.Time)
		}
	}
	_, err := kube.Pods.Patch(ctx, a.client, pod, kube.Fields{"status": kube.Fields{"conditions": conditions}}, "status")
	return err
}
