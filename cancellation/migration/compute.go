package migration

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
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
func decideCompute(p *plan, s *snapshot, at guest.Place) {
	st := &p.compute
	st.endMigration(s, at)
	st.awaitGuest(s, at)
	losing := s.guest().LosingPods()
	for _, pod := range losing {
		st.awaitPod(s, at, pod)
		if s.linked && !s.facts.crossCluster {
			st.stopPod(s, at, pod)
		}
	}
	st.bar(s)
	p.leftovers = len(losing) > 0 || s.barIsSpent() || !at.Known()
	st.done = len(st.blockers) == 0
}

// endMigration plans to delete the migration, which has KubeVirt abort it.
func (st *rolePlan) endMigration(s *snapshot, at guest.Place) {
	// Any participant may cancel as having failed, so KubeVirt's own failure must show.
	failed := s.token.Cause.Kind == cancellation.CauseFailed && s.ending()
	requested := s.token.State == cancellation.Cancelled && !failed
	undoable := requested && (at == guest.OnSource || at == guest.InFlight)
	// A hold is for the storage migration's abort to delete, once that is safe.
	if undoable && !s.ending() && (s.migration.IsHold() || !s.facts.crossCluster && s.vmi.MovesStorage() && len(s.others) == 0) {
		st.block(ReasonStorageMigration, kubevirt.VMs.Ref(s.subject.Namespace, s.facts.vmi),
			fmt.Sprintf("Run `kubectl belay abort -n %s storage-migration/%s`. Do not put the source claims back by hand: the guest may switch meanwhile.", s.subject.Namespace, s.facts.vmi),
			"The migration belongs to a storage migration, which deleting it does not undo.")
		return
	}
	if s.over() {
		return
	}
	m := s.migration
	switch {
	case m.DeletionTimestamp != nil && s.vmi == nil:
		st.block(ReasonMigrationFinalizer, s.subject.Ref(), "Run the teardown workflow, or remove that finalizer once the VMI's pods have gone.",
			"Its VMI has gone, so KubeVirt will never remove the finalizer %s.", kubevirt.FinalizerMigration)
	case s.recovers():
		st.block(ReasonStateRecovery, belay.Ref{Kind: "Job", Namespace: m.Namespace, Name: "recover-" + m.Name},
			fmt.Sprintf("If its pod cannot mount the claim, cordon the other nodes until one of its retries runs on node %s. Do not strip the migration's finalizer.", s.facts.source),
			"The target stopped early, so KubeVirt ends the migration only when this Job has read claim %s, which may attach to the source alone.", s.state().SourceStateClaim)
	case m.DeletionTimestamp != nil:
		st.block(ReasonMigrationFinalizer, s.subject.Ref(), "Clear any other blocker, and check virt-controller. Do not strip the finalizer: the transfer would go on.",
			"The finalizer %s holds it until KubeVirt has ended the migration.", kubevirt.FinalizerMigration)
	case undoable && s.facts.crossCluster && !slices.Contains(m.Finalizers, kubevirt.FinalizerSynchronization):
		// That finalizer came with the controller that deletes the other half, in 1.6.2.
		st.block(ReasonCrossCluster, s.subject.Ref(), "Delete both migrations with this migrationID, the sender's and the receiver's, and then the receiving VM and its disks.",
			"The migration has a second half in another cluster or namespace, which deleting this one does not undo.")
	default:
		st.block(ReasonMigrationRunning, s.subject.Ref(), "If this lasts, check that virt-controller and belay's compute role run.",
			"KubeVirt has not finished with the migration.")
		// One that has failed is about to be final, and must stay for KubeVirt's back-off.
		if undoable && !s.ending() {
			st.writes = append(st.writes, write{Action: belay.Action{Verb: "delete", Object: s.subject.Ref(), Detail: "to have KubeVirt abort it"}, migration: m})
		}
	}
}

// recovers reports whether KubeVirt has to find out which side has the persistent TPM or
// EFI state before it can end the migration.
func (s *snapshot) recovers() bool {
	state := s.state()
	return state != nil && state.SourceStateClaim != state.TargetStateClaim && !s.guest().TargetRuns() && !s.facts.crossCluster
}

// awaitGuest names what must be reported before either side can be called the loser.
func (st *rolePlan) awaitGuest(s *snapshot, at guest.Place) {
	source := kube.Nodes.Ref("", s.facts.source)
	for _, name := range map[guest.Place][]string{guest.InFlight: {s.facts.target}, guest.Switching: {s.facts.source, s.facts.target}}[at] {
		if !s.nodes[name].ready && !s.facts.crossCluster && s.sinceVerdict() > overdue {
			st.block(ReasonGuestUnlocated, kube.Nodes.Ref("", name), s.orFailOver(name, bringBack),
				"The node is not Ready, so it cannot report what became of the guest.")
		}
	}
	switch {
	case at == guest.InFlight && (!s.nodes[s.facts.source].ready || s.heartbeatStale() || s.sinceVerdict() > overdue):
		st.block(ReasonSourceSilent, source,
			s.orFailOver(s.facts.source, "Bring back virt-handler on that node. If the node is dead, fence it and fail its VMs over.")+" Do not delete the target pod.",
			"virt-handler has not reported how the transfer ended, so the guest may be on either side.")
	case at == guest.InFlight:
		st.block(ReasonAwaitingSource, source, "Wait for virt-handler on that node. Do not delete the target pod.",
			"The target has published its ports, so only the source can say how the transfer ends.")
	case at == guest.Switching && s.abortWanted():
		st.block(ReasonTooLate, s.subject.Ref(), "Let the migration finish, and migrate back if need be.",
			"The guest already runs on node %s, and stopping the migration would kill it.", s.facts.target)
	case at == guest.Switching:
		st.block(ReasonMigrationRunning, s.vmiRef(), "If this lasts, check virt-handler on both nodes.",
			"The guest runs on node %s, and KubeVirt has yet to complete the switch.", s.facts.target)
	case at == guest.Unreported:
		st.awaitReport(s)
	case at == guest.Unlocated:
		st.block(ReasonGuestUnlocated, s.vmiRef(), "Check virt-handler on both nodes. Stopping the VM ends the doubt, unless the migration moves its disks.",
			"Its status and its migration state disagree on whether it runs on node %s or %s.", s.facts.source, s.facts.target)
	case at != guest.Ended && !s.facts.crossCluster && !s.guest().HostHasLauncher():
		st.block(ReasonGuestUnlocated, s.vmiRef(), s.orFailOver(s.host(), "Wait for KubeVirt to fail the VMI; on a dead node, fence it and fail its VMs over."),
			"It is said to run on node %s, where it has no running launcher.", s.host())
	}
}

// awaitReport names what keeps a failure that only virt-controller recorded from being settled.
func (st *rolePlan) awaitReport(s *snapshot) {
	remedy := s.orFailOver(s.facts.source,
		fmt.Sprintf("Wait for two heartbeats of virt-handler on node %s. If it is down, bring it back; if the node is dead, fence it and fail its VMs over.", s.facts.source))
	if target := s.nodes[s.facts.target]; !target.ready && !target.fenced {
		st.blockers = append(st.blockers, fencingRequired(s.facts.target))
	} else if s.guest().TargetRuns() && !target.fenced {
		remedy = fmt.Sprintf("Do not delete the target pod. Check in which launcher the guest runs: virt-handler on node %s ends that pod as soon as it can.", s.facts.target)
	}
	st.block(ReasonGuestUnlocated, s.vmiRef(), remedy,
		"virt-controller failed the migration without a handler's report, so the guest may have left node %s for %s.", s.facts.source, s.facts.target)
	if !s.nodes[s.facts.source].ready {
		st.block(ReasonSourceSilent, kube.Nodes.Ref("", s.facts.source), s.orFailOver(s.facts.source, bringBack),
			"The node is not Ready, so it cannot show that it still has the guest.")
	}
}

func (st *rolePlan) awaitPod(s *snapshot, at guest.Place, pod *corev1.Pod) {
	name := pod.Spec.NodeName
	if n := s.nodes[name]; name != "" && !n.ready && !n.fenced {
		st.blockers = append(st.blockers, fencingRequired(name))
		return
	}
	if s.nodes[name].fenced && !s.linked {
		st.block(belay.ReasonPodRunning, kube.Pods.RefTo(pod), fmt.Sprintf("Run kubectl belay fence %s --failover.", name),
			"Its node is fenced, but only the token still ties the pod to this migration, which allows no force.")
		return
	}
	if s.vmi != nil && s.vmi.Final() && s.vmi.DeletionTimestamp == nil {
		st.block(belay.ReasonPodRunning, kube.Pods.RefTo(pod), "If this lasts, stop or restart the VM: KubeVirt then deletes its pods.",
			"The VMI has ended, but this pod runs on, and may hold the guest.")
		return
	}
	if state := s.state(); at == guest.OnSource && state != nil && !state.Failed && s.guest().TargetRuns() && !s.nodes[name].fenced && !s.stoppingBehindBar(pod) {
		st.blockers = append(st.blockers, awaitingTarget(name))
		return
	}
	st.block(belay.ReasonPodRunning, kube.Pods.RefTo(pod), "If this lasts, check the node's kubelet, and that belay's compute role runs.",
		"The pod is on the losing side, and has yet to stop.")
}

func awaitingTarget(node string) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonAwaitingTarget, Object: kube.Nodes.Ref("", node),
		Message: "The target could publish its ports at any moment, so it is left to KubeVirt, which aborts once the transfer has begun.",
		Remedy:  "If this lasts, bring back virt-handler on that node; without it, the target gives up in about five minutes. Do not delete the target pod.",
	}
}

// orFailOver returns the remedy for a node that may be dead, unless it is known to be.
func (s *snapshot) orFailOver(node, remedy string) string {
	if s.nodes[node].fenced {
		return fmt.Sprintf("Node %s is fenced. If no controller fails its VMs over, run kubectl belay fence %[1]s --failover.", node)
	}
	return remedy
}

const bringBack = "Bring the node back. If it is dead, fence it and fail its VMs over."

func fencingRequired(node string) belay.Blocker {
	return belay.Blocker{
		Reason: belay.ReasonFencingRequired, Object: kube.Nodes.Ref("", node),
		Message: "The node is not Ready, so it cannot confirm that the losing side has stopped.",
		Remedy:  "Bring the node back, or fence it: power it off and record the evidence.",
	}
}

// stopPod asks only a target that cannot get the guest to stop. The source of a
// migration that succeeded, and the pods of a VMI that has ended, are KubeVirt's
// to stop, unless their node is fenced.
func (st *rolePlan) stopPod(s *snapshot, at guest.Place, pod *corev1.Pod) {
	action := belay.Action{Object: kube.Pods.RefTo(pod)}
	switch fenced := s.nodes[pod.Spec.NodeName].fenced; {
	case at == guest.OnSource && !s.ending():
	case fenced && (at != guest.Ended || s.ours(pod) || s.targetReleased()):
		action.Verb, action.Detail = "force-delete", "its node is fenced"
		st.writes = append(st.writes, write{Action: action, pod: pod, fenced: pod.Spec.NodeName})
	case !s.guest().MayStopTarget(), pod.DeletionTimestamp != nil:
	case s.token.Cause.Kind == cancellation.CauseFailed && s.sinceVerdict() < exitGrace:
	default:
		action.Verb, action.Detail = "delete", "the target never got the guest"
		st.writes = append(st.writes, write{Action: action, pod: pod})
	}
}
