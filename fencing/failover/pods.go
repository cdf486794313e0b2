package failover

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// podAction is what a release does with a pod.
type podAction int

const (
	// deleteNow: it goes with the taint.
	deleteNow podAction = iota
	// deleteLast: a Longhorn instance manager. Without it Longhorn re-attaches to
	// the dead node while that has a ticket; with it, a volume whose new ticket
	// came first stays mid-migration.
	deleteLast
	// younger: it came after the evidence, which does not cover it. It is not touched:
	// under the taint, Kubernetes would turn even an ordinary deletion into a forced one.
	younger
	// kept: a finalizer keeps it, or its deletion fails. It is reported, and nothing waits for it.
	kept
	// stay: it belongs to the node, has finished, or can run nowhere else.
	stay
	// tolerate: its owner asked for it to stay on a node that is out of service.
	tolerate
)

// fateOf is the pod's under the node's evidence.
func (s snapshot) fateOf(pod *corev1.Pod) podAction {
	_, refused := s.refusals[pod.UID]
	switch usual := usualFate(pod); {
	case !s.evidence.Covers(pod.CreationTimestamp.Time):
		return younger
	case refused || heldByFinalizer(pod):
		return kept
	default:
		return usual
	}
}

// usualFate knows an instance manager in any namespace, in case Longhorn's is
// configured wrongly. A tenant who copies its label only delays their own pod.
func usualFate(pod *corev1.Pod) podAction {
	_, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
	owner := metav1.GetControllerOfNoCopy(pod)
	switch {
	case pod.Labels["longhorn.io/component"] == "instance-manager":
		return deleteLast
	case pod.DeletionTimestamp != nil:
		return deleteNow
	case mirror || kube.PodStopped(pod) || owner != nil && owner.Kind == "DaemonSet" || pinned(pod):
		return stay
	case slices.ContainsFunc(pod.Spec.Tolerations, staysOutOfService):
		return tolerate
	}
	return deleteNow
}

// pods returns the node's pods that have any of those fates.
func (s snapshot) pods(fates ...podAction) []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(s.remains.pods), func(pod *corev1.Pod) bool { return !slices.Contains(fates, s.fateOf(pod)) })
}

// pinned reports whether a controller made the pod for this node, past the
// scheduler, and no kubelet has seen it. Deleted, it would be back at once.
func pinned(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodPending && len(pod.Status.Conditions) == 0 && metav1.GetControllerOfNoCopy(pod) != nil
}

// staysOutOfService reports whether a toleration keeps a pod under Kubernetes'
// own form of the taint, or would let its replacement land on the node again.
func staysOutOfService(t corev1.Toleration) bool {
	usual := corev1.Taint{Key: corev1.TaintNodeOutOfService, Value: "nodeshutdown", Effect: corev1.TaintEffectNoExecute}
	return tolerates(t, ourTaint) || tolerates(t, usual) && t.TolerationSeconds == nil
}

// tolerates stands in for Toleration.ToleratesTaint, whose signature differs
// between the versions of k8s.io/api that we compile with.
func tolerates(t corev1.Toleration, taint corev1.Taint) bool {
	return (t.Effect == "" || t.Effect == taint.Effect) && (t.Key == "" || t.Key == taint.Key) &&
		(t.Operator == corev1.TolerationOpExists || t.Value == taint.Value)
}

// evictionDue reports whether another's NoExecute taint is about to have the pod
// evicted. That goes by name: were the pod deleted first, it would hit a
// StatefulSet's replacement.
func evictionDue(node *corev1.Node, pod *corev1.Pod) bool {
	return node != nil && pod.DeletionTimestamp == nil && slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
		return taint.Effect == corev1.TaintEffectNoExecute &&
			!slices.ContainsFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool { return tolerates(t, taint) })
	})
}

// heldByFinalizer reports whether the pod has been force-deleted, and remains.
func heldByFinalizer(pod *corev1.Pod) bool {
	return pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == 0 && len(pod.Finalizers) > 0
}

func podReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func (s snapshot) podRemains(pod *corev1.Pod) belay.Blocker {
	blocker := belay.Blocker{
		Reason: ReasonPodRemains, Object: kube.Pods.RefTo(pod),
		Message: "The pod has yet to leave node " + s.name + ".", Remedy: "Wait a moment. If it lasts, check the pod's events.",
	}
	if heldByFinalizer(pod) {
		blocker.Message = fmt.Sprintf("The pod is deleted, and held by the finalizers %.200q.", strings.Join(pod.Finalizers, ", "))
		blocker.Remedy = "Check the controllers that own those finalizers."
	} else if refusal, refused := s.refusals[pod.UID]; refused {
		return refusal
	}
	return blocker
}

// leftPods names the pods that a release had to leave on the node.
func (s snapshot) leftPods() (blockers []belay.Blocker) {
	for _, pod := range s.pods(kept) {
		blockers = append(blockers, s.podRemains(pod))
	}
	for _, pod := range s.pods(younger) {
		if usualFate(pod) == deleteNow && s.node != nil {
			blockers = append(blockers, belay.Blocker{
				Reason: ReasonPodRemains, Object: kube.Pods.RefTo(pod),
				Message: "The pod came to node " + s.name + " after the evidence, which does not cover it.",
				Remedy:  "Make sure that the node is still off, and attest that again.",
			})
		}
	}
	return blockers
}

// tolerated names the stateful pods that asked to stay on the node.
func (s snapshot) tolerated() (blockers []belay.Blocker) {
	for _, pod := range s.pods(tolerate) {
		if len(kube.PodClaims(pod)) > 0 {
			blockers = append(blockers, belay.Blocker{
				Reason: ReasonPodTolerates, Object: kube.Pods.RefTo(pod),
				Message: "The pod tolerates the out-of-service taint, so it keeps its volumes on node " + s.name + ".",
				Remedy:  "Remove the toleration from its workload, and delete the pod.",
			})
		}
	}
	return blockers
}
