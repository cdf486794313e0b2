package explain

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

func podCondition(pod *corev1.Pod, which corev1.PodConditionType) corev1.PodCondition {
	for _, c := range pod.Status.Conditions {
		if c.Type == which {
			return c
		}
	}
	return corev1.PodCondition{}
}

func podReady(pod *corev1.Pod) bool {
	return podCondition(pod, corev1.PodReady).Status == corev1.ConditionTrue && pod.DeletionTimestamp == nil
}

// startedAt is when the pod began to wait for what it waits for now.
func startedAt(pod *corev1.Pod) time.Time {
	if scheduled := podCondition(pod, corev1.PodScheduled).LastTransitionTime; !scheduled.IsZero() {
		return scheduled.Time
	}
	return pod.CreationTimestamp.Time
}

// lastChange is the latest time at which the pod began to start, to stop or to go.
func lastChange(pod *corev1.Pod) (last time.Time) {
	if pod.Status.Phase == corev1.PodPending {
		last = startedAt(pod)
	}
	for _, container := range pod.Status.ContainerStatuses {
		if ended := container.State.Terminated; ended != nil {
			last = latest(last, ended.FinishedAt.Time)
		}
	}
	return latest(last, deletedAt(pod))
}

func deletedAt(obj metav1.Object) time.Time {
	if at := obj.GetDeletionTimestamp(); at != nil {
		return at.Time
	}
	return time.Time{}
}

// podCauses says why a pod is not starting or not going, or what is wrong with one that runs.
func (s *snapshot) podCauses(pod *corev1.Pod) []cause {
	ref := kube.Pods.RefTo(pod)
	if kube.PodStopped(pod) {
		return held(ref, pod)
	}
	if down := s.nodeCauses(pod.Spec.NodeName); len(down) > 0 {
		return down
	}
	if pod.DeletionTimestamp != nil {
		var unmounting []cause
		for _, r := range s.inspect(pod.Namespace, kube.PodClaims(pod)...) {
			unmounting = append(unmounting, s.pluginCauses(r, pod.Spec.NodeName)...)
		}
		return dated(deletedAt(pod), first(unmounting, s.warningOn(ref, pod, deletedAt(pod)), stalled(ref,
			fmt.Sprintf("It was deleted, and the kubelet of node %s has not stopped it%s.", pod.Spec.NodeName, when(len(pod.Finalizers) > 0, fmt.Sprintf(", or it waits for the finalizers %q", pod.Finalizers))),
			"Read that kubelet's log. Do not force the deletion: the pod may still write to its disks.")))
	}
	complaints := s.containerCauses(pod)
	if pod.Status.Phase != corev1.PodPending && pod.Spec.NodeName != "" {
		return dated(podCondition(pod, corev1.PodReady).LastTransitionTime.Time, complaints)
	}
	return dated(startedAt(pod), first(complaints, s.startCauses(pod)))
}

func (s *snapshot) startCauses(pod *corev1.Pod) []cause {
	ref := kube.Pods.RefTo(pod)
	if podCondition(pod, corev1.PodScheduled).Reason == corev1.PodReasonSchedulingGated {
		return busy
	}
	var disks []cause
	for _, r := range s.inspect(pod.Namespace, kube.PodClaims(pod)...) {
		disks = append(disks, s.arrivalCauses(r, pod.Spec.NodeName)...)
	}
	// A claim that waits for its first pod is unbound because that fits no node.
	disks, noRoom := deepest(disks), causesOf(fault, unschedulable(pod)...)
	if len(disks) > 0 && (disks[0].depth > waiting || len(noRoom) == 0 || waitsForClaim(pod)) {
		return disks
	}
	absent := "The scheduler has said nothing of it."
	if pod.Spec.NodeName != "" {
		absent = fmt.Sprintf("The kubelet of node %s has not started its containers.", pod.Spec.NodeName)
	}
	if len(noRoom) > 0 {
		return noRoom
	}
	return first(s.warningOn(ref, pod, startedAt(pod)), stalled(ref, absent, "Run "+kubectl(pod.Namespace, "describe pod %s", pod.Name)+", and read the log of the scheduler or of that kubelet."))
}

// containerCauses are the complaints of the pod's containers.
func (s *snapshot) containerCauses(pod *corev1.Pod) (causes []cause) {
	status := detail[podDetail](s, kube.Pods, pod.Namespace, pod.Name).Status
	for _, c := range slices.Concat(status.Init, status.Containers) {
		var message, remedy string
		switch waits, ended := c.State.Waiting, c.State.Terminated; {
		case ended != nil && ended.Reason == "OOMKilled":
			message, remedy = "ran out of memory", "Give it more memory, and restart its workload."
		case waits == nil || slices.Contains([]string{"", "ContainerCreating", "PodInitializing"}, waits.Reason):
			continue
		case waits.Reason == "CrashLoopBackOff":
			message, remedy = "keeps crashing", "Read "+kubectl(pod.Namespace, "logs %s -c %s --previous", pod.Name, c.Name)+"."
			if last := c.Last.Terminated; last != nil {
				message += fmt.Sprintf(", last with exit code %d (%s)", last.ExitCode, last.Reason)
			}
		default:
			message = fmt.Sprintf("cannot start: %q", kube.Condition{Reason: waits.Reason, Message: waits.Message}.Text())
			remedy = "Supply the image or the object that it names; the kubelet retries."
		}
		causes = append(causes, because(fault, ReasonContainerFailing, kube.Pods.RefTo(pod), fmt.Sprintf("Container %s %s.", c.Name, message), remedy)...)
	}
	return causes
}

// warningOn returns the object's latest Warning Event since a wait began. A kubelet and a
// provisioner complain nowhere else. Events are many, so they are read only once it lasts.
func (s *snapshot) warningOn(ref belay.Ref, obj metav1.Object, since time.Time) []cause {
	if !s.lasted(since, 1) {
		return nil
	}
	var last *corev1.Event
	at := func(e *corev1.Event) time.Time { return latest(e.LastTimestamp.Time, e.EventTime.Time) }
	for _, e := range all(s, kube.Events, obj.GetNamespace(), kube.All) {
		stale := e.Reason == "FailedScheduling" || e.Reason == "FailedAttachVolume" || at(e).Before(since)
		if e.InvolvedObject.UID == obj.GetUID() && e.Type == corev1.EventTypeWarning && !stale && (last == nil || !at(e).Before(at(last))) {
			last = e
		}
	}
	if last == nil {
		return nil
	}
	return because(symptom, ReasonReportsError, ref, fmt.Sprintf("Its latest warning is %q.", last.Reason+": "+last.Message), "Clear what that names; it is retried.")
}

// componentCauses says why none of a component's pods works. It concludes nothing from
// there being none: they may be labelled otherwise, or out of sight.
func (s *snapshot) componentCauses(namespace, label, name, node string) []cause {
	pods := slices.DeleteFunc(all(s, kube.Pods, namespace, kube.Label(label, name)), func(pod *corev1.Pod) bool {
		return node != "" && pod.Spec.NodeName != node
	})
	if len(pods) == 0 || slices.ContainsFunc(pods, podReady) {
		return nil
	}
	return s.unreadyCauses(pods[0], name)
}

// unreadyCauses is for a pod that something else depends on.
func (s *snapshot) unreadyCauses(pod *corev1.Pod, name string) []cause {
	if down := s.nodeCauses(pod.Spec.NodeName); len(down) > 0 {
		return down
	}
	message, remedy := fmt.Sprintf("%s is needed, and this pod of it is not Ready.", name), "Run "+kubectl(pod.Namespace, "describe pod %s", pod.Name)+", and bring it back."
	if why := first(s.containerCauses(pod), causesOf(fault, unschedulable(pod)...)); len(why) > 0 {
		message, remedy = message+" "+why[0].Message, why[0].Remedy
	}
	since := latest(podCondition(pod, corev1.PodReady).LastTransitionTime.Time, lastChange(pod))
	return dated(since, because(fault, ReasonComponentDown, kube.Pods.RefTo(pod), message, remedy))
}

// held is for a deleted object that has nothing below it to blame.
func held(ref belay.Ref, obj metav1.Object) []cause {
	causes := dated(deletedAt(obj), causesOf(waiting, finalizers(ref, obj)...))
	for i := range causes {
		causes[i].Remedy = "Check the controllers that own the finalizers, and the webhooks that cover the object. Do not strip a finalizer: its work would be skipped."
	}
	return causes
}
