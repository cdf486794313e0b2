package migration

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/longhorn"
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
