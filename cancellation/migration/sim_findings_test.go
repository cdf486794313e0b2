package migration

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testsupport/sim"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// These are what the simulation has found. Its quick batch is too small to find them again.

func TestASilentSideIsNamed(t *testing.T) {
	for name, tc := range map[string]struct {
		rolePlan edit
		down     string
	}{
		"the target of a copy":      {func(*snapshot) {}, "b"},
		"the target of a post-copy": {inPostCopy, "b"},
		"the source of a post-copy": {inPostCopy, "a"},
	} {
		s := queued(copying, tc.rolePlan, calledOff, nodeIs(tc.down, node{}), after(time.Minute))
		if blockers := decide(s).compute.blockers; !slices.ContainsFunc(blockers, func(b belay.Blocker) bool {
			return b.Reason == ReasonGuestUnlocated && b.Object.Name == tc.down
		}) {
			t.Errorf("%s: the blockers are %v", name, blockers)
		}
	}
}

func TestAVMIThatEndedUnseenStillGivesItsSource(t *testing.T) {
	s := queued(scheduled, vmiFailed)
	s.facts = facts{}
	if s.learn(); s.facts.source != "a" {
		t.Errorf("the source is %q", s.facts.source)
	}
}

func TestAFailedMigrationIsNotCreditedWithALaterOnesMove(t *testing.T) {
	s := queued(handedOff)
	s.migration.Status.Phase, s.pods = kubevirt.PhaseFailed, nil
	s.vmi.Status.NodeName = "c"
	s.vmi.Status.MigrationState = &kubevirt.MigrationState{MigrationUID: "later", SourceNode: "b", TargetNode: "c"}
	if s.guest().HasSwitched() {
		t.Error("it counts as having moved the guest")
	}
}

func TestAnUnknownTargetIsSoughtWhereverLonghornHasTheDisk(t *testing.T) {
	s := queued(vmiFailed)
	s.disks = []disk{{longhorn: &longhorn.State{CurrentNode: "b", Tickets: []longhorn.Ticket{{Type: longhorn.TicketCSI, Node: "c"}}}}}
	if got := s.losingNodes(nil); !slices.Equal(got, []string{"a", "b", "c"}) {
		t.Errorf("the losing nodes are %v", got)
	}
}

func TestADiskIsHandedOverToTheGuestsNodeOnlyIfThatIsReady(t *testing.T) {
	for _, tc := range []struct {
		ready bool
		// With onSource, an aborted migration back to "a" finds the one to "b" unconfirmed.
		at guest.Place
	}{{true, guest.OnTarget}, {false, guest.OnTarget}, {true, guest.OnSource}, {false, guest.OnSource}} {
		ready := tc.ready
		s := queued(copying, arrived, reportsDone, nodeIs("b", node{ready: ready}))
		s.targetLauncher().Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{}}}}
		state := &longhorn.State{Name: "pv", Node: "a", CurrentNode: "a", MigrationNode: "b", CurrentMigrationNode: "b"}
		for _, name := range []string{"a", "b"} {
			state.Tickets = append(state.Tickets, longhorn.Ticket{ID: longhorn.TicketID("pv", name), Type: longhorn.TicketCSI, Node: name})
		}
		var st rolePlan
		st.releaseLoser(s, tc.at, disk{longhorn: state, placements: map[string]placement{"a": {Attachment: volume.Attachment{NodeReady: true}}}}, false)
		if removed := len(st.writes) > 0; removed != ready {
			t.Errorf("with the guest's node ready: %t, the writes are %v and the blockers %v", ready, st.writes, st.blockers)
		}
	}
}

func TestALaterMigrationsTargetIsNotThisOnesSource(t *testing.T) {
	for name, later := range map[string]func(*corev1.Pod){
		"it never ran":                func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodPending },
		"it is newer than the winner": func(pod *corev1.Pod) { pod.CreationTimestamp.Time = noon.Add(time.Second) },
	} {
		s := queued(copying, arrived, reportsDone)
		s.pods[0] = launcherOn("a", "another")
		if len(s.guest().LosingPods()) != 1 {
			t.Fatal("a source that won an earlier migration is not the loser")
		}
		if later(s.pods[0]); len(s.guest().LosingPods()) > 0 {
			t.Errorf("%s, and counts as the source", name)
		}
	}
}

func TestAFailedMigrationWhoseTargetIsTheNextSourceMovedTheGuest(t *testing.T) {
	s := queued(copying, arrived, overwritten("b", "c"))
	s.migration.Status.Phase, s.vmi.Status.NodeName = kubevirt.PhaseFailed, "c"
	s.vmi.Status.MigrationState.SourcePod = s.targetLauncher().Name
	if at := s.locate(); at != guest.OnTarget {
		t.Errorf("the place is %d", at)
	}
}

func TestAQueuedMigrationsSourceIsWhereItsVMIEnded(t *testing.T) {
	s := queued(scheduled, vmiFailed, objectGone)
	s.facts.source = "where it was when the token opened"
	if s.learn(); s.facts.source != "a" {
		t.Errorf("the source is %q", s.facts.source)
	}
}

func TestRareSchedules(t *testing.T) {
	for name, schedule := range map[string]sim.Schedule{
		"a bar whose token was removed is lifted from a VMI that has ended": {
			Setup: sim.Setup{Processes: 3, Variant: 220, Mishap: 4, Policy: 2},
			Events: []sim.Event{
				{Kind: sim.Migrate, A: 72, B: 10, C: 3}, {Kind: sim.HandOff, A: 127, B: 20, C: 5}, {Kind: sim.Abort, A: 186, B: 11, C: 2},
				{Kind: sim.Step, A: 250, B: 9, C: 5}, {Kind: sim.Step, A: 59, B: 21, C: 6}, {Kind: sim.Move, A: 7, B: 6, C: 8},
				{Kind: sim.Move, A: 48, B: 20, C: 6}, {Kind: sim.Migrate, A: 255, B: 18, C: 4}, {Kind: sim.Move, A: 108, B: 23, C: 3},
				{Kind: sim.Move, A: 145, B: 4, C: 8}, {Kind: sim.Move, A: 160, B: 7, C: 7}, {Kind: sim.DeleteTarget, A: 144, B: 24, C: 2},
				{Kind: sim.StripToken, A: 13, B: 19, C: 1},
			},
		},
		"a stale migration is not linked to the VM's next VMI": {
			Setup: sim.Setup{Restarts: true, Processes: 3, Variant: 6, Ending: 2, Mishap: 5, Policy: 2, Lagging: true, Skew: -2 * time.Minute},
			Events: []sim.Event{
				{Kind: sim.Migrate, A: 222, B: 19, C: 2}, {Kind: sim.Move, A: 3, B: 23, C: 3}, {Kind: sim.Move, A: 253, B: 10, C: 5},
				{Kind: sim.Move, A: 213, B: 6, C: 3}, {Kind: sim.Move, A: 237, B: 17, C: 5}, {Kind: sim.Move, A: 252, B: 24, C: 3},
				{Kind: sim.DeleteTarget, A: 227, B: 14, C: 7}, {Kind: sim.Lag, A: 207, B: 9, C: 6}, {Kind: sim.Move, A: 198, B: 5, C: 6},
				{Kind: sim.Move, A: 133, B: 4, C: 4}, {Kind: sim.StripAttachment, A: 17, B: 22, C: 1}, {Kind: sim.Move, A: 11, B: 24, C: 3},
				{Kind: sim.Lag, A: 176, B: 11, C: 3}, {Kind: sim.Move, A: 19, B: 4, C: 6}, {Kind: sim.Step, A: 2, B: 24, C: 8},
			},
		},
	} {
		if sim.Run(schedule, simulated).Violation != "" {
			t.Errorf("%s: %s", name, story(schedule, simulated))
		}
	}
}
