package migration

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kubevirt"
)

// place is where this migration has left the guest. Every decision to touch a
// side starts from it.
type place int

const (
	// inFlight: the transfer may have begun, so either side may end up with the guest.
	inFlight place = iota
	// onSource: the target does not have the guest, and cannot have begun to get it.
	onSource
	// switching: the guest runs on the target, but the VMI does not say so yet.
	switching
	onTarget
	// unlocated: the reports contradict each other.
	unlocated
	// ended: the VMI is final or gone.
	ended
)

// locate goes by the VMI. The migration's phase lags it, and a missing
// startTimestamp proves nothing, since the source reports that after it starts.
func (s *snapshot) locate() place {
	state := s.state()
	switch {
	case s.facts.crossCluster && s.switched():
		return onTarget // The sender's VMI ends when the migration succeeds.
	case s.vmi == nil || s.vmi.Final():
		return ended
	case s.switched():
		return onTarget
	case state == nil:
		return onSource
	case state.PostCopy() || state.TargetDomainReady != nil || succeeded(state):
		if state.Failed {
			return unlocated
		}
		return switching
	case !s.facts.crossCluster && s.host() != state.SourceNode:
		return unlocated
	case state.Failed, len(state.TargetPorts) == 0 && state.Start == nil:
		return onSource
	}
	return inFlight
}

// switched reports whether this migration moved the guest, even if a later one
// has moved it again.
func (s *snapshot) switched() bool {
	phaseSucceeded := s.migration != nil && s.migration.Status.Phase == kubevirt.PhaseSucceeded
	if state := s.state(); state != nil && s.facts.crossCluster {
		return succeeded(state) || phaseSucceeded
	} else if state != nil && s.host() != "" {
		return s.host() == state.TargetNode
	}
	if phaseSucceeded || s.facts.switched {
		return true
	}
	if s.host() == "" {
		return false
	}
	// A later migration has overwritten the state, or there never was a handoff.
	// A target that won keeps its label, and is the next migration's source.
	if len(s.running(func(pod *corev1.Pod) bool { return s.ours(pod) && pod.Spec.NodeName == s.host() })) > 0 {
		return true
	}
	later, launcher := s.vmi.Status.MigrationState, s.targetLauncher()
	if later == nil || s.migration != nil && s.migration.Status.Phase == kubevirt.PhaseFailed {
		return false
	}
	return launcher != nil && later.SourcePod == launcher.Name ||
		s.facts.target != "" && later.SourceNode == s.facts.target && s.host() != s.facts.source
}

func (s *snapshot) hasSucceeded() bool {
	state := s.lastState()
	return state != nil && succeeded(state) || s.migration != nil && s.migration.Status.Phase == kubevirt.PhaseSucceeded
}

func succeeded(state *kubevirt.MigrationState) bool { return state.Completed && !state.Failed }

// survivor is the node where this migration left the guest, if it left it anywhere.
func (s *snapshot) survivor(at place) string {
	switch at {
	case onSource:
		return s.facts.source
	case onTarget:
		return s.facts.target
	}
	return ""
}

// mayHoldGuest reports whether any live report puts the guest, or the memory that
// it still needs, on the node.
func (s *snapshot) mayHoldGuest(node string) bool {
	if s.host() == "" {
		return false
	}
	other := s.vmi.Status.MigrationState
	return node == s.host() ||
		other != nil && other.MigrationUID != s.subject.UID && other.End == nil && node == other.SourceNode
}

// losingPods returns the pods of the losing side that have yet to stop, hotplug
// pods first: they belong to their launcher.
func (s *snapshot) losingPods(at place) []*corev1.Pod {
	pods := s.running(func(pod *corev1.Pod) bool {
		if s.mayHoldGuest(pod.Spec.NodeName) && !s.facts.crossCluster {
			return false
		}
		switch at {
		case onSource:
			return s.ours(pod)
		case onTarget:
			return !s.isLaterTarget(pod) && !s.ours(pod) && pod.Spec.NodeName != "" && pod.Spec.NodeName == s.facts.source
		}
		return at == ended
	})
	hotplug := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !isHotplug(pod) })
	return append(hotplug, slices.DeleteFunc(pods, isHotplug)...)
}

// isLaterTarget tells a later migration's pod from this one's source, which has the
// label of an earlier one. The later migration's object may have gone.
func (s *snapshot) isLaterTarget(pod *corev1.Pod) bool {
	if migrationOf(pod) == "" {
		return false
	}
	unfinished := slices.Contains(s.others, migrationOf(pod))
	winner := s.targetLauncher()
	return unfinished || !isHotplug(pod) && (pod.Status.Phase == corev1.PodPending ||
		winner != nil && winner.CreationTimestamp.Before(&pod.CreationTimestamp))
}

// successor returns the migration or VMI that has started to use the volumes
// since, and whether it has moved the guest, which leaves nothing here to verify.
func (s *snapshot) successor(at place) (next belay.Ref, moved bool) {
	if at == ended {
		if s.newVMI == nil {
			return belay.Ref{}, false
		}
		return kubevirt.VMIs.RefTo(s.newVMI), true
	}
	moved = s.host() != s.survivor(at)
	losing := s.losingPods(at)
	began := s.token.Opened.Truncate(time.Second)
	if s.migration != nil {
		began = s.migration.CreationTimestamp.Time
	}
	later := func(pod *corev1.Pod) bool {
		return migrationOf(pod) != "" && !s.ours(pod) && !pod.CreationTimestamp.Time.Before(began)
	}
	for _, pod := range s.running(later) {
		if (moved || pod.Spec.NodeName != s.host()) && !slices.Contains(losing, pod) {
			return kubevirt.Migrations.Ref(pod.Namespace, pod.Annotations[kubevirt.AnnotationMigrationName]), moved
		}
	}
	if moved {
		return s.vmiRef(), true
	}
	return belay.Ref{}, false
}
