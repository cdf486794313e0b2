package explain

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
	locate "github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func finalizers(ref belay.Ref, obj metav1.Object) []belay.Blocker {
	if obj.GetDeletionTimestamp() == nil || len(obj.GetFinalizers()) == 0 {
		return nil
	}
	return []belay.Blocker{{
		Reason: finalizer.ReasonFinalizerPending, Object: ref,
		Message: fmt.Sprintf("It is being deleted, and waits for the finalizers %q.", obj.GetFinalizers()),
		Remedy:  "Clear what blocks the objects below it. If nothing does, check the controllers that own the finalizers.",
	}}
}

func (g guest) inFlight(migration types.UID) bool {
	return slices.ContainsFunc(g.migrations, func(m *kubevirt.Migration) bool { return m.UID == migration && !m.Final() })
}

func (g guest) instanceBlockers() []belay.Blocker {
	ref := kubevirt.VMIs.RefTo(g.vmi)
	blockers := finalizers(ref, g.vmi)
	state := g.vmi.Status.MigrationState
	if state != nil && !state.Completed && !state.Failed && state.End == nil && !g.vmi.Final() && !g.inFlight(state.MigrationUID) {
		message := fmt.Sprintf("Its migration to node %s is over or gone, but the VMI still shows it in flight.", state.TargetNode)
		if state.Start != nil {
			message += " An eviction therefore starts no evacuation."
		}
		blockers = append(blockers, belay.Blocker{
			Reason: ReasonStateOpen, Object: ref, Message: message,
			Remedy: fmt.Sprintf("Bring back virt-handler on node %s, which closes the state. KubeVirt discards anyone else's edit.", state.SourceNode),
		})
	}
	return blockers
}

func (g guest) migrationBlockers(m *kubevirt.Migration) []belay.Blocker {
	ref := kubevirt.Migrations.RefTo(m)
	if m.DeletionTimestamp == nil || m.Final() || g.vmi == nil {
		return finalizers(ref, m)
	}
	blocker := belay.Blocker{Reason: ReasonAbortPending, Object: ref}
	switch state := g.vmi.StateOf(m.UID); {
	case state.PostCopy():
		blocker.Message = "It is in post-copy: the guest already runs on the target, and cannot go back."
		blocker.Remedy = "Let it finish. Stopping either pod kills the guest."
	case state == nil || state.Failed || state.Completed:
		blocker.Message = "It was deleted, and virt-controller has yet to end it."
		blocker.Remedy = "Wait a moment. If it lasts, check virt-controller."
	case len(state.TargetPorts) == 0:
		blocker.Message = fmt.Sprintf("It was deleted while node %s prepares the target, and KubeVirt aborts only once the transfer runs.", state.TargetNode)
		blocker.Remedy = "If it lasts, bring back virt-handler on that node; without it, the target gives up in about five minutes. Do not stop the target's pod: it could get the guest as it stops."
	default:
		blocker.Message = fmt.Sprintf("It was deleted, and virt-handler on node %s has not confirmed the abort.", state.SourceNode)
		if node := named(g.s, kube.Nodes, "", state.SourceNode); node != nil && node.Annotations[kubevirt.AnnotationHeartbeat] != "" {
			blocker.Message += fmt.Sprintf(" Its last heartbeat was at %s.", node.Annotations[kubevirt.AnnotationHeartbeat])
		}
		blocker.Remedy = "If it lasts, bring that virt-handler back. Do not stop the target's pod or strip the finalizer: the guest may have moved."
	}
	return []belay.Blocker{blocker}
}

func (g guest) podBlockers(pod *corev1.Pod) []belay.Blocker {
	ref, node := kube.Pods.RefTo(pod), pod.Spec.NodeName
	host, known := get(g.s, kube.Nodes, "", node)
	switch {
	case kube.PodStopped(pod):
		return finalizers(ref, pod)
	case node == "":
		return unschedulable(pod)
	case known && g.s.evidence(node).Covers(pod.CreationTimestamp.Time):
		return []belay.Blocker{{
			Reason: belay.ReasonPodRunning, Object: ref,
			Message: fmt.Sprintf("Node %s is fenced, so no kubelet will end the pod.", node), Remedy: "Force-delete it, as a failover does.",
		}}
	case known && !kube.NodeReady(host):
		return []belay.Blocker{{
			Reason: belay.ReasonFencingRequired, Object: kube.Nodes.Ref("", node),
			Message: fmt.Sprintf("The node is %s, and pod %s may still run there.", nodeStatus(host), pod.Name),
			Remedy:  "Bring the node back, or fence it: power it off and record the evidence, as `kubectl belay fence --attest` does.",
		}}
	case pod.DeletionTimestamp != nil:
		return []belay.Blocker{{
			Reason: belay.ReasonPodRunning, Object: ref,
			Message: "The pod is being deleted, and has yet to stop.", Remedy: "Wait for its grace period. If it lasts, read the kubelet's log.",
		}}
	}
	return g.leftoverTarget(pod)
}

func (g guest) leftoverTarget(pod *corev1.Pod) []belay.Blocker {
	ref, node := kube.Pods.RefTo(pod), pod.Spec.NodeName
	if kube.PodStopped(pod) || pod.DeletionTimestamp != nil || node == "" {
		return nil
	}
	// A target that won keeps its label, and so does the source of a later migration.
	if uid := kubevirt.MigrationOf(pod); uid == "" || g.inFlight(uid) || g.node() == "" || node == g.node() || g.isSource(node) {
		return nil
	}
	if m := g.migrationOf(pod); !m.MayStopTarget() || !slices.Contains(m.LosingPods(), pod) {
		return []belay.Blocker{{
			Reason: locate.ReasonUnlocated, Object: kubevirt.VMIs.RefTo(g.vmi),
			Message: fmt.Sprintf("Its migration to node %s is over or gone, and nothing shows that the guest is not there, or cannot get there.", node),
			Remedy:  "Stop no launcher. Check virt-handler on both nodes, and in which launcher the guest runs. Stopping the VM ends the doubt, unless the migration moves its disks.",
		}}
	}
	return []belay.Blocker{{
		Reason: ReasonTargetLeftover, Object: ref,
		Message: fmt.Sprintf("Its migration is over or gone and the guest is on node %s, but the pod runs on, and holds up the next migration.", g.node()),
		Remedy:  "Run `kubectl belay abort` on the migration, or delete the pod: it cannot have the guest.",
	}}
}

// migrationOf returns the migration whose target the pod is or was.
func (g guest) migrationOf(pod *corev1.Pod) locate.Migration {
	m := locate.Migration{UID: kubevirt.MigrationOf(pod), VMI: g.vmi, Pods: g.pods}
	for _, object := range g.migrations {
		if object.UID == m.UID {
			m.Object, m.CrossCluster = object, object.Spec.SendTo != nil || object.Spec.Receive != nil
		}
	}
	return m
}

func (g guest) isSource(node string) bool {
	state := g.vmi.Status.MigrationState
	return state != nil && state.SourceNode == node
}

func unschedulable(pod *corev1.Pod) []belay.Blocker {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			blocker := belay.Blocker{
				Reason: ReasonUnschedulable, Object: kube.Pods.RefTo(pod),
				Message: fmt.Sprintf("The scheduler says %q.", condition.Message), Remedy: "Make room on a node that fits, or loosen what the pod asks for.",
			}
			if kubevirt.MigrationOf(pod) != "" {
				blocker.Message = fmt.Sprintf("VM %s has nowhere to go. %s", vmiOf(pod), blocker.Message)
				blocker.Remedy = "Make room on a node that fits. If the VM is tied to its host, stop it, or abort its migration and any drain that asks for one."
			}
			return []belay.Blocker{blocker}
		}
	}
	return nil
}
