package migration

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// KubeVirt's limits on a pending target pod, and the annotations that set them.
const (
	unschedulableLimit           = 300 * time.Second
	pendingLimit                 = 900 * time.Second
	annotationUnschedulableLimit = "kubevirt.io/migrationUnschedulablePodTimeoutSeconds"
	annotationPendingLimit       = "kubevirt.io/migrationPendingPodTimeoutSeconds"
)

// heartbeatFresh is just over the longest gap between virt-handler's heartbeats.
const heartbeatFresh = 140 * time.Second

// health is the owner's test of an Active migration.
type health struct {
	// renew means that the window should start again now.
	renew bool
	// trouble, if set, is why the token lapses once its window has run out.
	trouble string
	// lapsed means that it has.
	lapsed   bool
	blockers []belay.Blocker
}

func checkHealth(s *snapshot) health {
	h := phaseHealth(s)
	switch {
	case h.trouble == "" || s.now.Before(s.token.Renewed.Add(s.token.Window)):
	case s.upgrading():
		h.blockers = []belay.Blocker{s.sparedBlocker(h.trouble)}
	default:
		h.lapsed = true
	}
	return h
}

func phaseHealth(s *snapshot) health {
	due := owner.RenewalDue(s.token, s.now)
	launcher, state := s.targetLauncher(), s.state()
	switch {
	case launcher == nil && state == nil:
		return health{renew: due, blockers: s.queueBlockers()}
	case s.facts.crossCluster:
		return health{renew: due}
	case state != nil && state.Start != nil:
		trouble := s.transferTrouble()
		return health{renew: due && trouble == "", trouble: trouble}
	case state == nil && launcher.Status.Phase == corev1.PodPending:
		if limit := pendingLimitOf(s.migration, launcher); s.now.Sub(launcher.CreationTimestamp.Time) >= limit {
			return health{trouble: fmt.Sprintf("the target pod %s is still pending after KubeVirt's limit of %s", launcher.Name, limit)}
		}
		return health{renew: due}
	}
	// KubeVirt has no limit for this stage. It gets one window from its start,
	// even if the owner was away at the time.
	began := s.preparationBegan()
	if s.now.Before(began.Add(s.token.Window)) {
		// A renewal before that time would leave another due, at once.
		return health{renew: s.token.Renewed.Before(began) && !s.now.Before(began)}
	}
	return health{trouble: fmt.Sprintf("the target on node %s was not prepared within one window", s.facts.target)}
}

func (s *snapshot) queueBlockers() []belay.Blocker {
	waits := s.migration.Waits()
	if len(waits) == 0 {
		return nil
	}
	return []belay.Blocker{{
		Reason: ReasonMigrationQueued, Object: s.subject.Ref(),
		Message: fmt.Sprintf("KubeVirt makes no target yet: %s.", strings.Join(waits, "; ")),
		Remedy:  "Wait for that to pass, clear it, or abort the migration.",
	}}
}

func (s *snapshot) transferTrouble() string {
	for _, name := range []string{s.facts.source, s.facts.target} {
		if !s.nodes[name].ready {
			return fmt.Sprintf("node %s is not Ready", name)
		}
	}
	if s.heartbeatStale() {
		return fmt.Sprintf("virt-handler on node %s has sent no heartbeat since %s", s.facts.source, s.nodes[s.facts.source].heartbeat)
	}
	return ""
}

// heartbeatStale counts a heartbeat that has changed since the last renewal as
// fresh, since its node's clock may be slow. One that cannot be read tells nothing.
func (s *snapshot) heartbeatStale() bool {
	text := s.nodes[s.facts.source].heartbeat
	beat, err := time.Parse(time.RFC3339, text)
	return err == nil && s.now.Sub(beat) > heartbeatFresh && text == s.token.Facts[factHeartbeat]
}

func pendingLimitOf(migration *kubevirt.Migration, launcher *corev1.Pod) time.Duration {
	limit := func(annotation string, fallback time.Duration) time.Duration {
		seconds, err := strconv.ParseInt(migration.Annotations[annotation], 10, 64)
		if err != nil {
			return fallback // As KubeVirt does.
		}
		return time.Duration(max(0, min(seconds, math.MaxInt32))) * time.Second
	}
	pending := limit(annotationPendingLimit, pendingLimit)
	if slices.ContainsFunc(launcher.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodScheduled && c.Reason == corev1.PodReasonUnschedulable
	}) {
		return min(pending, limit(annotationUnschedulableLimit, unschedulableLimit))
	}
	return pending
}

// preparationBegan is the last sign that the target had got further: its launcher
// started, it got a hotplug pod, or it was handed off. Those times are rounded
// down, so a second is added.
func (s *snapshot) preparationBegan() time.Time {
	times := []time.Time{s.migration.CreationTimestamp.Time}
	for _, transition := range s.migration.Status.Transitions {
		if transition.Phase != kubevirt.PhaseTargetReady {
			times = append(times, transition.Time.Time)
		}
	}
	for _, pod := range s.running(s.ours) {
		times = append(times, pod.CreationTimestamp.Time)
		for _, container := range pod.Status.ContainerStatuses {
			if started := container.State.Running; started != nil {
				times = append(times, started.StartedAt.Time)
			}
		}
	}
	// A time from a clock that is ahead must not renew the token at every step.
	times = slices.DeleteFunc(times, func(t time.Time) bool { return t.After(s.now.Add(time.Second)) })
	return slices.MaxFunc(append(times, s.token.Opened.Add(-time.Second)), time.Time.Compare).Add(time.Second)
}
