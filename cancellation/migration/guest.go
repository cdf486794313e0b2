package migration

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// guest is the snapshot as package guest takes it.
func (s *snapshot) guest() guest.Migration {
	return guest.Migration{
		UID: s.subject.UID, Object: s.migration, VMI: s.vmi, Pods: s.pods, Others: s.others,
		Source: s.facts.source, TargetPod: s.facts.targetPod, CrossCluster: s.facts.crossCluster, Switched: s.facts.switched,
		SourceOutlasted: len(s.facts.outlasted) >= outlastingBeats,
	}
}

func (s *snapshot) locate() guest.Place { return s.guest().Locate() }

// outlastingBeats is how many of the source handler's heartbeats must be seen after the
// target has stopped. The first may be old. The other two must be a minute apart, which
// those of a handler that restarts are not: a launcher whose guest has left exits within 45 s.
const outlastingBeats = 3

// watchSource gathers the evidence for a failure that no handler reported, and that none
// will: they take the state for closed. Heartbeats are compared only with each other.
func (s *snapshot) watchSource() {
	source, target, seen := s.nodes[s.facts.source], s.nodes[s.facts.target], s.facts.outlasted
	stopped := target.fenced || target.ready && !s.guest().TargetRuns()
	beat, err := time.Parse(time.RFC3339, source.heartbeat)
	if s.locate() != guest.Unreported || !stopped || !source.ready || !s.guest().HostHasLauncher() || err != nil || slices.Contains(seen, source.heartbeat) {
		return
	}
	if len(seen) == outlastingBeats-1 {
		if last, _ := time.Parse(time.RFC3339, seen[len(seen)-1]); beat.Sub(last).Abs() < time.Minute {
			return
		}
	}
	s.facts.outlasted = append(slices.Clip(seen), source.heartbeat)
}

func (s *snapshot) hasSucceeded() bool {
	return s.lastState().Succeeded() || s.migration != nil && s.migration.Status.Phase == kubevirt.PhaseSucceeded
}

// survivor is the node where this migration left the guest, if it left it anywhere.
func (s *snapshot) survivor(at guest.Place) string {
	switch at {
	case guest.OnSource:
		return s.facts.source
	case guest.OnTarget:
		return s.facts.target
	}
	return ""
}

// began is when the migration was made, or else when its token was.
func (s *snapshot) began() time.Time {
	if s.migration != nil {
		return s.migration.CreationTimestamp.Time
	}
	return s.token.Opened.Truncate(time.Second)
}

// superseded is the outcome of a migration that is untraced.
const superseded cancellation.Outcome = "Superseded"

// untraced reports whether later migrations have left no sign of how this one ended, for a
// guest that is not known to have switched. A launcher older than this migration is such
// a sign, if it has the guest or was the source of the VMI's last migration.
func (s *snapshot) untraced() bool {
	last := s.vmi.Status.MigrationState
	if own := s.lastState(); last == nil || last.MigrationUID == s.subject.UID || s.facts.crossCluster || own != nil && own.FailedByHandler() {
		return false
	}
	if last.SourcePod != "" && last.SourcePod == s.facts.sourcePod {
		return false
	}
	return !slices.ContainsFunc(s.pods, func(pod *corev1.Pod) bool {
		return s.predates(pod) && (pod.Name == last.SourcePod && !kubevirt.IsHotplug(pod) || s.onHost(pod))
	})
}

// predates reports whether a launcher is known to be older than this migration. The token
// may be much younger, if it was opened for a target that has gone since.
func (s *snapshot) predates(pod *corev1.Pod) bool {
	target := s.targetLauncher()
	return pod.Name == s.facts.sourcePod || kubevirt.MigrationOf(pod) == "" ||
		target != nil && pod.CreationTimestamp.Before(&target.CreationTimestamp) ||
		(s.migration != nil || s.facts.target == "") && pod.CreationTimestamp.Time.Before(s.began())
}

// onHost reports whether the pod is a launcher that runs on the guest's node.
func (s *snapshot) onHost(pod *corev1.Pod) bool {
	return !kubevirt.IsHotplug(pod) && pod.Spec.NodeName == s.host() && !kube.PodStopped(pod)
}

// successor returns the migration or VMI that has started to use the volumes
// since, and whether it has moved the guest, which leaves nothing here to verify.
func (s *snapshot) successor(at guest.Place) (next belay.Ref, moved bool) {
	if at == guest.Ended {
		if s.newVMI == nil {
			return belay.Ref{}, false
		}
		return kubevirt.VMIs.RefTo(s.newVMI), true
	}
	moved = s.host() != s.survivor(at)
	losing := s.guest().LosingPods()
	began := s.began()
	later := func(pod *corev1.Pod) bool {
		return kubevirt.MigrationOf(pod) != "" && !s.ours(pod) && !pod.CreationTimestamp.Time.Before(began)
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
