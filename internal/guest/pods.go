package guest

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// IsTarget reports whether the pod was made for this migration.
func (m Migration) IsTarget(pod *corev1.Pod) bool { return kubevirt.MigrationOf(pod) == m.UID }

// Running returns the pods that have not stopped and that match.
func (m Migration) Running(match func(*corev1.Pod) bool) []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(m.Pods), func(pod *corev1.Pod) bool { return kube.PodStopped(pod) || !match(pod) })
}

// TargetLauncher returns the launcher made for this migration, or nil.
func (m Migration) TargetLauncher() *corev1.Pod {
	for _, pod := range m.Pods {
		if m.IsTarget(pod) && !kubevirt.IsHotplug(pod) {
			return pod
		}
	}
	return nil
}

// TargetRuns reports whether the target's launcher exists and has not stopped.
func (m Migration) TargetRuns() bool {
	launcher := m.TargetLauncher()
	return launcher != nil && !kube.PodStopped(launcher)
}

// HostHasLauncher reports whether a launcher runs on the node that the VMI names.
func (m Migration) HostHasLauncher() bool {
	return len(m.Running(func(pod *corev1.Pod) bool { return !kubevirt.IsHotplug(pod) && pod.Spec.NodeName == m.VMI.Host() })) > 0
}

// MayStopTarget reports whether the target's pods neither have the guest nor can get
// it, however late a deletion lands. No precondition ties a pod's deletion to the VMI,
// so only KubeVirt can hold that still: it hands off no migration that is over, and
// publishes no ports for one that has failed.
//
// Waiting until the migration is over also spares it KubeVirt's recovery Job, which a
// target that stops sooner sets off.
//
// A later migration overwrites the state, and with it any doubt. KubeVirt starts one only
// beside a single launcher, so the target may be that one unless the VMI's node has its own.
func (m Migration) MayStopTarget() bool {
	state := m.state()
	m.SourceOutlasted = false // It may come from a token, where anyone can write it.
	return m.Locate() == OnSource && m.HostHasLauncher() && (m.Object == nil || m.Object.Final()) && (state == nil || state.Failed || !m.TargetRuns())
}

// AwaitsPorts reports whether the migration has been handed to a target that has neither
// published its ports nor been failed.
func (m Migration) AwaitsPorts() bool {
	state := m.state()
	return m.Locate() == OnSource && state != nil && !state.Failed
}

// MayStopBarredTarget is MayStopTarget for a launcher whose ports the API server refuses.
// With a state claim on each side, stopping it would set off KubeVirt's recovery Job.
func (m Migration) MayStopBarredTarget() bool {
	separate := func(s *kubevirt.MigrationState) bool { return s != nil && s.SourceStateClaim != s.TargetStateClaim }
	return m.AwaitsPorts() && !m.CrossCluster && m.HostHasLauncher() && m.TargetRuns() && !m.MayBeOn(m.TargetLauncher().Spec.NodeName) &&
		!separate(m.state()) && (m.Object == nil || !separate(m.Object.Status.MigrationState))
}

// LosingPods returns the pods of the losing side that have yet to stop, hotplug pods
// first: they belong to their launcher.
func (m Migration) LosingPods() []*corev1.Pod {
	at := m.Locate()
	pods := m.Running(func(pod *corev1.Pod) bool {
		if m.MayBeOn(pod.Spec.NodeName) && !m.CrossCluster {
			return false
		}
		switch at {
		case OnSource:
			return m.IsTarget(pod)
		case OnTarget:
			return !m.isLaterTarget(pod) && !m.IsTarget(pod) && pod.Spec.NodeName != "" && pod.Spec.NodeName == m.Source
		}
		return at == Ended
	})
	hotplug := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !kubevirt.IsHotplug(pod) })
	return append(hotplug, slices.DeleteFunc(pods, kubevirt.IsHotplug)...)
}

// isLaterTarget tells a later migration's pod from this one's source, which has the
// label of an earlier one. The later migration's object may have gone.
func (m Migration) isLaterTarget(pod *corev1.Pod) bool {
	if kubevirt.MigrationOf(pod) == "" {
		return false
	}
	later := slices.Contains(m.Others, kubevirt.MigrationOf(pod)) || m.VMI.StateOf(kubevirt.MigrationOf(pod)) != nil
	winner := m.TargetLauncher()
	return later || !kubevirt.IsHotplug(pod) && (pod.Status.Phase == corev1.PodPending ||
		winner != nil && m.madeAfter(winner, pod))
}

// madeAfter tells launchers of the same second apart by the source's name, where KubeVirt gives it.
func (m Migration) madeAfter(winner, pod *corev1.Pod) bool {
	if state := cmp.Or(m.state(), m.Object.State()); state != nil && state.SourcePod != "" && winner.CreationTimestamp.Equal(&pod.CreationTimestamp) {
		return pod.Name != state.SourcePod
	}
	return winner.CreationTimestamp.Before(&pod.CreationTimestamp)
}
