package migration

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

var noon = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)

// edit changes a snapshot of a migration from node "a" to node "b".
type edit func(*snapshot)

// queued is a migration that has just been made, with an Active token.
func queued(edits ...edit) *snapshot {
	s := &snapshot{
		subject: subject("default", "move", "move-uid"), now: noon, linked: true,
		token:     cancellation.Token{State: cancellation.Active, Window: 300 * time.Second, Opened: noon, Renewed: noon},
		facts:     facts{vmi: "vm", vmiUID: "vmi-uid", source: "a"},
		migration: &kubevirt.Migration{ObjectMeta: metav1.ObjectMeta{Name: "move", UID: "move-uid", CreationTimestamp: metav1.NewTime(noon)}},
		vmi:       &kubevirt.VMI{Status: kubevirt.VMIStatus{Phase: "Running", NodeName: "a"}},
		pods:      []*corev1.Pod{launcherOn("a", "")},
		nodes:     map[string]node{"a": {ready: true}, "b": {ready: true}},
	}
	for _, change := range edits {
		change(s)
	}
	s.learn()
	return s
}

func launcherOn(node string, migration types.UID) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: "launcher-" + node, UID: types.UID("pod-" + node), CreationTimestamp: metav1.NewTime(noon),
			Labels: map[string]string{kubevirt.LabelMigrationUID: string(migration)},
		},
		Spec:   corev1.PodSpec{NodeName: node},
		Status: corev1.PodStatus{Phase: corev1.PodRunning},
	}
}

func scheduled(s *snapshot) { s.pods = append(s.pods, launcherOn("b", s.subject.UID)) }

func handedOff(s *snapshot) {
	scheduled(s)
	s.vmi.Status.MigrationState = &kubevirt.MigrationState{MigrationUID: s.subject.UID, SourceNode: "a", TargetNode: "b"}
}

func portsPublished(s *snapshot) {
	handedOff(s)
	s.state().TargetPorts = map[string]int{"40001": 0}
}

func copying(s *snapshot) {
	portsPublished(s)
	s.state().Start = &metav1.Time{Time: noon}
}

func inPostCopy(s *snapshot)   { s.state().Mode = "PostCopy" }
func domainReady(s *snapshot)  { s.state().TargetDomainReady = &metav1.Time{Time: noon} }
func reportsFail(s *snapshot)  { s.state().Failed = true }
func reportsDone(s *snapshot)  { s.state().Completed = true }
func arrived(s *snapshot)      { s.vmi.Status.NodeName = "b" }
func vmiFailed(s *snapshot)    { s.vmi.Status.Phase = "Failed" }
func objectGone(s *snapshot)   { s.migration = nil }
func objectMarked(s *snapshot) { s.migration.DeletionTimestamp = &metav1.Time{Time: noon} }

func targetGone(s *snapshot) { s.pods = slices.DeleteFunc(s.pods, s.ours) }
func separateState(s *snapshot) {
	s.state().SourceStateClaim, s.state().TargetStateClaim = "state-a", "state-b"
}
func listsVolumes(s *snapshot) { s.vmi.Status.MigratedVolumes = []kubevirt.MigratedVolume{{}} }

func movesStorage(s *snapshot) {
	s.vmi.Status.Conditions = []kubevirt.Condition{{Type: "VolumesChange", Status: "True"}}
}

// sends makes it the sender's half of a migration across clusters.
func sends(finalizers ...string) edit {
	return func(s *snapshot) { s.migration.Spec.SendTo, s.migration.Finalizers = &kubevirt.Peer{}, finalizers }
}

// controllerFails closes the state as virt-controller does. Only the reason tells 1.9's handler from it.
func controllerFails(reason string) edit {
	return func(s *snapshot) {
		state := s.state()
		state.SourcePod, state.Start, state.End = "launcher-a", &metav1.Time{Time: noon}, &metav1.Time{Time: noon}
		state.Failed, state.Completed, state.FailureReason = true, true, reason
	}
}

// overwritten gives the VMI's state to a later migration.
func overwritten(from, to string) edit {
	return func(s *snapshot) {
		s.learn()
		s.facts.switched = false // As if nobody had been looking.
		s.vmi.Status.MigrationState = &kubevirt.MigrationState{MigrationUID: "later", SourceNode: from, TargetNode: to}
	}
}

func after(d time.Duration) edit { return func(s *snapshot) { s.now = noon.Add(d) } }

func nodeIs(name string, state node) edit { return func(s *snapshot) { s.nodes[name] = state } }

func calledOff(s *snapshot) {
	s.token = owner.Cancel(cancellation.CauseRequested, "test").Applied(s.token, s.now)
}
