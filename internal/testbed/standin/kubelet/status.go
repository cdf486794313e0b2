package kubelet

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

func (k *Kubelets) report(ctx context.Context, pod *corev1.Pod, status *corev1.PodStatus) error {
	if equality.Semantic.DeepEqual(&pod.Status, status) {
		return nil
	}
	updated := *pod
	updated.Status = *status
	return ignoreStale(k.write(pod.Spec.NodeName, func() error {
		_, err := k.kube.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, &updated, metav1.UpdateOptions{})
		return err
	}))
}

func waitingStatus(pod *corev1.Pod) *corev1.PodStatus {
	state := corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ContainerCreating"}}
	return newStatus(pod, pod.Status.Phase, corev1.ContainerStatus{State: state}, "ContainersNotReady")
}

func (k *Kubelets) runningStatus(pod *corev1.Pod, restarts int32) *corev1.PodStatus {
	container := corev1.ContainerStatus{
		State:        corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.Now()}},
		Ready:        !k.world.Held(standin.Readiness, pod),
		RestartCount: restarts,
	}
	if old := pod.Status.ContainerStatuses; len(old) > 0 && old[0].State.Running != nil {
		container.State = old[0].State
	}
	return newStatus(pod, corev1.PodRunning, container, "ContainersNotReady")
}

func exitedStatus(pod *corev1.Pod, code int32) *corev1.PodStatus {
	phase, reason, unready := corev1.PodSucceeded, "Completed", "PodCompleted"
	if code != 0 {
		phase, reason, unready = corev1.PodFailed, "Error", "PodFailed"
	}
	if finished(pod) {
		phase = pod.Status.Phase
	}
	state := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: code, Reason: reason, FinishedAt: metav1.Now()}}
	if old := pod.Status.ContainerStatuses; len(old) > 0 && old[0].State.Terminated != nil {
		state = old[0].State
	}
	return newStatus(pod, phase, corev1.ContainerStatus{State: state}, unready)
}

// newStatus gives every container the same state, and keeps others' conditions.
func newStatus(pod *corev1.Pod, phase corev1.PodPhase, each corev1.ContainerStatus, unreadyReason string) *corev1.PodStatus {
	status := pod.Status.DeepCopy()
	status.Phase = phase
	if status.StartTime == nil {
		status.StartTime = ptr.To(metav1.Now())
	}
	if len(status.ContainerStatuses) > 0 {
		each.RestartCount = max(each.RestartCount, status.ContainerStatuses[0].RestartCount)
	}
	status.ContainerStatuses = nil
	for _, container := range pod.Spec.Containers {
		each.Name, each.Image, each.Started = container.Name, container.Image, ptr.To(each.State.Running != nil)
		status.ContainerStatuses = append(status.ContainerStatuses, each)
	}
	setCondition(status, corev1.ContainersReady, each.Ready, unreadyReason)
	closed := func(gate corev1.PodReadinessGate) bool { return !hasCondition(status, gate.ConditionType) }
	if each.Ready && slices.ContainsFunc(pod.Spec.ReadinessGates, closed) {
		each.Ready, unreadyReason = false, "ReadinessGatesNotReady"
	}
	setCondition(status, corev1.PodReady, each.Ready, unreadyReason)
	return status
}

func hasCondition(status *corev1.PodStatus, kind corev1.PodConditionType) bool {
	return slices.ContainsFunc(status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == kind && c.Status == corev1.ConditionTrue
	})
}

func setCondition(status *corev1.PodStatus, kind corev1.PodConditionType, holds bool, reasonIfNot string) {
	condition := corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()}
	if !holds {
		condition.Status, condition.Reason = corev1.ConditionFalse, reasonIfNot
	}
	i := slices.IndexFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
	if i < 0 {
		status.Conditions = append(status.Conditions, condition)
		return
	}
	if status.Conditions[i].Status == condition.Status {
		condition.LastTransitionTime = status.Conditions[i].LastTransitionTime
	}
	status.Conditions[i] = condition
}
