package failover

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	clocktesting "k8s.io/utils/clock/testing"
)

func TestCalmMustBeSeenWithoutABreak(t *testing.T) {
	p, clock := policyOf(Options{}), clocktesting.NewFakeClock(epoch)
	m := newMemory(clock)
	nodes := []*corev1.Node{newNode("a", corev1.ConditionUnknown), newNode("b", corev1.ConditionTrue), newNode("c", corev1.ConditionTrue)}
	for i, step := range []struct {
		after         int
		renew, blind  bool
		healthy, calm int
	}{
		{0, true, false, 0, 0}, // A Lease seen once may be hours old.
		{10, true, false, 2, 0},
		{10, true, false, 2, 10},
		{11, false, false, 2, 21},
		{1, false, false, 0, 0}, // Both are still Ready.
		{1, true, false, 2, 0},
		{10, true, true, 2, 0},
		{10, true, false, 2, 10},
		{91, true, false, 2, 0},
	} {
		clock.Step(time.Duration(step.after) * time.Second)
		if step.renew {
			// Their clocks run backwards: only a change counts.
			m.sawLease("b", epoch.Add(-clock.Since(epoch)))
			m.sawLease("c", epoch.Add(-clock.Since(epoch)))
		}
		if step.blind {
			m.blind("a")
		}
		s := snapshot{name: "a"}
		m.countPeers(p, &s, nodes)
		if healthy, _ := count(s.peers, isSelected); healthy != step.healthy || int(s.calmFor.Seconds()) != step.calm {
			t.Errorf("step %d: %d are healthy, calm for %s; want %+v", i, healthy, s.calmFor, step)
		}
	}
}
