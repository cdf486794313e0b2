package teardown

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// pods are all those of one namespace.
type pods []*corev1.Pod

func (all pods) where(keep func(*corev1.Pod) bool) pods {
	return slices.DeleteFunc(slices.Clone(all), func(pod *corev1.Pod) bool { return !keep(pod) })
}

// ofVMI returns the launchers of any VMI of that name, which may have gone, and
// their hotplug pods.
func (all pods) ofVMI(name string) pods {
	launchers := all.where(func(pod *corev1.Pod) bool {
		owner := metav1.GetControllerOfNoCopy(pod)
		return owner != nil && owner.Kind == kubevirt.VMIs.Kind && owner.Name == name
	})
	return append(launchers, all.where(launchers.own)...)
}

// own reports whether one of the pods controls this one.
func (all pods) own(pod *corev1.Pod) bool {
	return slices.ContainsFunc(all, func(owner *corev1.Pod) bool { return owner.UID == kubevirt.ControllerUID(pod) })
}

// using returns the pods for which Kubernetes protects the claim. An unscheduled
// pod does not count: it may be waiting for that very claim to be replaced.
func (all pods) using(claim string) pods {
	return all.where(func(pod *corev1.Pod) bool {
		return pod.Spec.NodeName != "" && slices.Contains(kube.PodClaims(pod), claim)
	})
}

func (all pods) unstopped() pods {
	return all.where(func(pod *corev1.Pod) bool { return !kube.PodStopped(pod) })
}

// otherConsumers returns the pods that use the claim and will outlive the VMI.
func (all pods) otherConsumers(claim, vmi string) pods {
	ours := all.ofVMI(vmi)
	return all.using(claim).where(func(pod *corev1.Pod) bool {
		lostLauncher := kubevirt.IsHotplug(pod) && !all.own(pod)
		return pod.DeletionTimestamp == nil && !lostLauncher && !slices.Contains(ours, pod)
	})
}

// running names each pod that has not stopped, or its node if that is silent.
func (all pods) running(silent map[string]bool) []belay.Blocker {
	var blockers []belay.Blocker
	for _, pod := range all.unstopped() {
		blocker := belay.Blocker{
			Reason: belay.ReasonPodRunning, Object: kube.Pods.RefTo(pod),
			Message: "The pod has yet to stop.",
			Remedy:  "Wait for its grace period. If its node is fenced, fail the node over.",
		}
		if silent[pod.Spec.NodeName] {
			blocker = fencingRequired(pod.Spec.NodeName)
		}
		blockers = append(blockers, blocker)
	}
	return blockers
}

// consumers names each pod as a reason for a deleted claim to stay.
func (all pods) consumers(claim belay.Ref) []belay.Blocker {
	var blockers []belay.Blocker
	for _, pod := range all {
		user := "Pod " + pod.Name
		if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
			user = fmt.Sprintf("%s %s, through pod %s,", owner.Kind, owner.Name, pod.Name)
		}
		blockers = append(blockers, belay.Blocker{
			Reason: volume.ReasonClaimInUse, Object: claim,
			Message: fmt.Sprintf("%s uses the claim on node %s.", user, pod.Spec.NodeName),
			Remedy:  "Stop that workload, after saving any data that you want: the deletion cannot be undone. Do not strip the claim's finalizers.",
		})
	}
	return blockers
}

func fencingRequired(node string) belay.Blocker {
	return belay.Blocker{
		Reason: belay.ReasonFencingRequired, Object: kube.Nodes.Ref("", node),
		Message: "The node cannot confirm that its workloads have stopped.",
		Remedy:  "Bring the node back, or fence it: power it off and record the evidence, as `kubectl belay fence --attest` does.",
	}
}
