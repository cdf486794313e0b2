package migration

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/kubevirt"
)

const (
	// overdue is how long a healthy KubeVirt takes at most over an abort: it gives
	// libvirt that long.
	overdue = 30 * time.Second
	// exitGrace lets the target of a migration that failed by itself exit by
	// itself, which keeps its pod, and the log that says why.
	exitGrace = 10 * time.Second
)

// decideCompute plans for the migration object and the losing side's pods.
func decideCompute(p *plan, s *snapshot, at place) {
	st := &p.compute
	deleting := st.endMigration(s, at)
	st.awaitGuest(s, at)
	losing := s.losingPods(at)
	for _, pod := range losing {
		st.awaitPod(s, pod)
		if s.linked && !s.facts.crossCluster && (at != onSource || deleting || s.ending()) {
			st.stopPod(s, at, pod)
		}
	}
	p.leftovers = len(losing) > 0 || at == inFlight || at == switching || at == unlocated
	st.done = len(st.blockers) == 0
}

// endMigration reports whether it plans to delete the migration.
func (st *stage) endMigration(s *snapshot, at place) bool {
	// Any participant may cancel as having failed, so KubeVirt's own failure must show.
	failed := s.token.Cause.Kind == cancellation.CauseFailed && s.ending()
	requested := s.token.State == cancellation.Cancelled && !failed
	undoable := requested && (at == onSource || at == inFlight)
	if undoable && len(s.vmi.Status.MigratedVolumes) > 0 && len(s.others) == 0 {
		st.block(ReasonStorageMigration, kubevirt.VMs.Ref(s.subject.Namespace, s.facts.vmi),
			"Put the original volumes back in the VM's spec; in Harvester, cancel the storage migration.",
			"The migration copies disks to other claims, and KubeVirt starts it again if it is only deleted.")
		return false
	}
	if s.over() {
		return false
	}
	m := s.migration
	switch {
	case m.DeletionTimestamp != nil && s.vmi == nil:
		st.block(ReasonMigrationFinalizer, s.subject.Ref(), "Run the teardown workflow, or remove that finalizer once the VMI's pods have gone.",
			"Its VMI has gone, so KubeVirt will never remove the finalizer %s.", kubevirt.FinalizerMigration)
	case m.DeletionTimestamp != nil:
		st.block(ReasonMigrationFinalizer, s.subject.Ref(), "Clear any other blocker, and check virt-controller. Do not strip the finalizer: the transfer would go on.",
			"The finalizer %s holds it until KubeVirt has ended the migration.", kubevirt.FinalizerMigration)
	case undoable && s.facts.crossCluster:
		st.block(ReasonCrossCluster, s.subject.Ref(), "Delete both migrations with this migrationID, the sender's and the receiver's, and then the receiving VM and its disks.",
			"The migration has a second half in another cluster or namespace, which deleting this one does not undo.")
	default:
		st.block(ReasonMigrationRunning, s.subject.Ref(), "If this lasts, check that virt-controller and belay's compute role run.",
			"KubeVirt has not finished with the migration.")
		// One that has failed is about to be final, and must stay for KubeVirt's back-off.
		if undoable && !s.ending() {
			st.writes = append(st.writes, write{Action: belay.Action{Verb: "delete", Object: s.subject.Ref(), Detail: "to have KubeVirt abort it"}, migration: m})
			return true
		}
	}
	return false
}

// awaitGuest names what must be reported before either side can be called the loser.
func (st *stage) awaitGuest(s *snapshot, at place) {
	source := kube.Nodes.Ref("", s.facts.source)
	for _, name := range map[place][]string{inFlight: {s.facts.target}, switching: {s.facts.source, s.facts.target}}[at] {
		if !s.nodes[name].ready && !s.facts.crossCluster && s.sinceVerdict() > overdue {
			st.block(ReasonGuestUnlocated, kube.Nodes.Ref("", name), "Bring the node back. If it is dead, fence it and fail its VMs over.",
				"The node is not Ready, so it cannot report what became of the guest.")
		}
	}
	switch {
	case at == inFlight && (!s.nodes[s.facts.source].ready || s.heartbeatStale() || s.sinceVerdict() > overdue):
		st.block(ReasonSourceSilent, source, "Bring back virt-handler on that node. If the node is dead, fence it and fail its VMs over. Do not delete the target pod.",
			"virt-handler has not reported how the transfer ended, so the guest may be on either side.")
	case at == inFlight:
		st.block(ReasonAwaitingSource, source, "Wait for virt-handler on that node. Do not delete the target pod.",
			"The target has published its ports, so only the source can say how the transfer ends.")
	case at == switching && s.abortWanted():
		st.block(ReasonTooLate, s.subject.Ref(), "Let the migration finish, and migrate back if need be.",
			"The guest already runs on node %s, and stopping the migration would kill it.", s.facts.target)
	case at == switching:
		st.block(ReasonMigrationRunning, s.vmiRef(), "If this lasts, check virt-handler on both nodes.",
			"The guest runs on node %s, and KubeVirt has yet to complete the switch.", s.facts.target)
	case at == unlocated:
		st.block(ReasonGuestUnlocated, s.vmiRef(), "Check virt-handler on both nodes. Stopping the VM ends the doubt.",
			"Its status and its migration state disagree on whether it runs on node %s or %s.", s.facts.source, s.facts.target)
	case at != ended && !s.facts.crossCluster && len(s.running(func(pod *corev1.Pod) bool { return !isHotplug(pod) && pod.Spec.NodeName == s.host() })) == 0:
		st.block(ReasonGuestUnlocated, s.vmiRef(), "Wait for KubeVirt to fail the VMI; on a dead node, fence it and fail its VMs over.",
			"It is said to run on node %s, where it has no running launcher.", s.host())
	}
}

func (st *stage) awaitPod(s *snapshot, pod *corev1.Pod) {
	name := pod.Spec.NodeName
	if n := s.nodes[name]; name != "" && !n.ready && !n.fenced {
		st.blockers = append(st.blockers, fencingRequired(name))
		return
	}
	if s.vmi != nil && s.vmi.Final() && s.vmi.DeletionTimestamp == nil {
		st.block(belay.ReasonPodRunning, kube.Pods.RefTo(pod), "If this lasts, stop or restart the VM: KubeVirt then deletes its pods.",
			"The VMI has ended, but this pod runs on, and may hold the guest.")
		return
	}
	st.block(belay.ReasonPodRunning, kube.Pods.RefTo(pod), "If this lasts, check the node's kubelet, and that belay's compute role runs.",
		"The pod is on the losing side, and has yet to stop.")
}

func fencingRequired(node string) belay.Blocker {
	return belay.Blocker{
		Reason: belay.ReasonFencingRequired, Object: kube.Nodes.Ref("", node),
		Message: "The node is not Ready, so it cannot confirm that the losing side has stopped.",
		Remedy:  "Bring the node back, or fence it: power it off and record the evidence.",
	}
}

// stopPod asks only a target that never got the guest to stop. The source of a
// migration that succeeded, and the pods of a VMI that has ended, are KubeVirt's
// to stop, unless their node is fenced.
func (st *stage) stopPod(s *snapshot, at place, pod *corev1.Pod) {
	action := belay.Action{Object: kube.Pods.RefTo(pod)}
	switch fenced := s.nodes[pod.Spec.NodeName].fenced; {
	case fenced && (at != ended || s.ours(pod) || s.targetReleased()):
		action.Verb, action.Detail = "force-delete", "its node is fenced"
		st.writes = append(st.writes, write{Action: action, pod: pod, force: true})
	case at != onSource, pod.DeletionTimestamp != nil:
	case !s.nodes[pod.Spec.NodeName].ready && s.state() != nil && !s.state().Failed:
		// With only its kubelet down, the pod could still get the guest, and be stopped afterwards.
	case s.token.Cause.Kind == cancellation.CauseFailed && s.sinceVerdict() < exitGrace:
	default:
		action.Verb, action.Detail = "delete", "the target never got the guest"
		st.writes = append(st.writes, write{Action: action, pod: pod})
	}
}
