package failover

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// remains is what is bound to a node.
type remains struct {
	pods        []*corev1.Pod
	attachments []volume.Attachment
	tickets     []ticket
	// ticketLocks are what the removal of a ticket has left, by volume handle.
	ticketLocks []string
	// handovers are the Longhorn volumes that still count as the node's, though a
	// migration's engine serves them elsewhere.
	handovers []belay.Ref
}

// ticket is a CSI ticket for the node in a Longhorn volume's spec. Its ID is
// the name of the VolumeAttachment that made it.
type ticket struct {
	id     string
	object belay.Ref
}

// fate is what a release does with a pod.
type fate int

const (
	// deleteNow: it goes with the taint.
	deleteNow fate = iota
	// deleteLast: a Longhorn instance manager. Without it Longhorn re-attaches to
	// the dead node while that has a ticket; with it, a volume whose new ticket
	// came first stays mid-migration.
	deleteLast
	// stay: it belongs to the node, has finished, or can run nowhere else.
	stay
	// tolerate: its owner asked for it to stay on a node that is out of service.
	tolerate
)

func (p policy) fateOf(pod *corev1.Pod) fate {
	_, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
	owner := metav1.GetControllerOfNoCopy(pod)
	switch {
	case pod.Namespace == p.longhornNamespace && pod.Labels["longhorn.io/component"] == "instance-manager":
		return deleteLast
	case pod.DeletionTimestamp != nil:
		return deleteNow
	case mirror || kube.PodStopped(pod) || owner != nil && owner.Kind == "DaemonSet":
		return stay
	case pinned(pod):
		return stay
	case slices.ContainsFunc(pod.Spec.Tolerations, staysOutOfService):
		return tolerate
	}
	return deleteNow
}

// pinned reports whether a controller made the pod for this node, past the
// scheduler, and no kubelet has seen it. Deleted, it would be back at once.
func pinned(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodPending && len(pod.Status.Conditions) == 0 && metav1.GetControllerOfNoCopy(pod) != nil
}

// holdsUp reports whether the pod must go before the node's volumes can. One that
// only a finalizer keeps must not hold up the volumes of the others.
func (p policy) holdsUp(pod *corev1.Pod) bool {
	return p.fateOf(pod) == deleteNow && !heldByFinalizer(pod)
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

func podRemains(pod *corev1.Pod) belay.Blocker {
	blocker := belay.Blocker{
		Reason: ReasonPodRemains, Object: kube.Pods.RefTo(pod),
		Message: "The pod has yet to leave node " + pod.Spec.NodeName + ".", Remedy: "Wait a moment. If it lasts, check the pod's events.",
	}
	if heldByFinalizer(pod) {
		blocker.Message = fmt.Sprintf("The pod is deleted, and held by the finalizers %q.", pod.Finalizers)
		blocker.Remedy = "Check the controllers that own those finalizers."
	}
	return blocker
}

// stale returns the attachments and tickets that no pod on the node wants.
func (r remains) stale() (attachments []volume.Attachment, tickets []ticket) {
	wanted := map[string]bool{}
	for _, a := range r.attachments {
		if wanted[a.Object.Name] = len(a.Pods) > 0; len(a.Pods) == 0 {
			attachments = append(attachments, a)
		}
	}
	for _, t := range r.tickets {
		if !wanted[t.id] {
			tickets = append(tickets, t)
		}
	}
	return attachments, tickets
}

func (r remains) orphaned(t ticket) bool {
	return !slices.ContainsFunc(r.attachments, func(a volume.Attachment) bool { return a.Object.Name == t.id })
}

// leftovers says what keeps a node that is back from being clean.
func (r remains) leftovers(node string) []belay.Blocker {
	blockers := r.staleBlockers(node)
	for _, pod := range r.pods {
		if pod.DeletionTimestamp != nil {
			blockers = append(blockers, podRemains(pod))
		}
	}
	return blockers
}

// staleBlockers says what keeps each stale attachment and ticket.
func (r remains) staleBlockers(node string) []belay.Blocker {
	var blockers []belay.Blocker
	attachments, tickets := r.stale()
	for _, a := range attachments {
		blockers = append(blockers, a.Blockers()...)
	}
	for _, t := range tickets {
		if r.orphaned(t) {
			blockers = append(blockers, belay.Blocker{
				Reason: longhorn.ReasonTicketRemains, Object: t.object,
				Message: fmt.Sprintf("Ticket %s for node %s has no VolumeAttachment.", t.id, node),
				Remedy:  "Check Longhorn's managers, or sweep orphaned tickets.",
			})
		}
	}
	return blockers
}
