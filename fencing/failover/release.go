package failover

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/pulse"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

const (
	// detachPoll is the period of Kubernetes' attach/detach loop.
	detachPoll = 100 * time.Millisecond
	// attachPoll is slower, as no write waits for it.
	attachPoll = 500 * time.Millisecond
	// evictionWait bounds the wait for an eviction controller that may be off.
	evictionWait = 10 * time.Second
	// heartbeatAge is twice what KubeVirt takes for an unresponsive node.
	heartbeatAge = 10 * time.Minute
)

// release decides for a node that has evidence.
func (p *plan) release(pol policy, s snapshot) {
	p.wait = pace(detachPoll, s.fencedFor)
	p.holdLocks(pol, s)
	if s.name == pol.Self {
		p.ownNode()
		return
	}
	if p.vetoed(pol, s, s.evidence.Strength) {
		if s.pulseErr == nil && s.pulse == pulse.Alive {
			// Other controllers may not see the heartbeat.
			p.add(write{verb: revokeEvidence, detail: "its second heartbeat is alive"})
		}
		return
	}
	if s.node == nil && s.stored == nil && len(s.remains.pods)+len(s.remains.attachments)+len(s.remains.tickets) == 0 {
		p.done, p.wait = true, 0
		return
	}
	j := s.journal
	j.Outage = s.outage
	switch {
	case !p.clear(pol, s, &j):
	case !j.Cleared:
		j.Cleared = true
		p.note(j, "nothing is left on the node")
		p.wait = soon
	case len(j.Workloads) > len(s.journal.Workloads):
		// A workload has just been added, and the next step reads where it is.
		p.wait = soon
	default:
		p.finish(pol, s, j)
	}
	p.handleLeftPods(s)
}

// marked reports whether a fenced node has all that markNode gives it. Until then
// only a dry run reads its pods, so none can hold up the taint.
func (s snapshot) marked() bool {
	return s.node == nil || readyStatus(s.node) == corev1.ConditionUnknown && outOfService(s.node)
}

// clear takes everything off the node, and reports whether that is seen done.
func (p *plan) clear(pol policy, s snapshot, j *journal) bool {
	j.addWorkloads(s.pods(deleteNow, kept))
	// The scheduler may have placed one just before it saw the taint.
	j.Verified = j.Verified && len(j.Workloads) == len(s.journal.Workloads)
	p.noteIfAble(*j, s.evidence.String())
	if pods := s.pods(deleteNow); len(pods) > 0 || !s.marked() {
		if p.markNode(s); p.forceDelete(s, pods) || !s.marked() {
			p.wait = soon
		}
		for _, m := range s.migrations {
			p.add(write{verb: cancelMigration, object: m.ref, token: m.uid, detail: "node " + s.name + " is fenced"})
		}
		return false
	}
	p.wakeKubeVirt(s, *j)
	return p.clearVolumes(pol, s, s.pods(deleteLast))
}

// handleLeftPods deals with the pods that nothing waits for, so it comes last.
func (p *plan) handleLeftPods(s snapshot) {
	for _, pod := range s.pods(stay, tolerate, deleteLast, kept) {
		if podReady(pod) {
			p.add(write{verb: markPodUnready, pod: pod, detail: "so that it leaves its Services"})
		}
	}
	p.forceDelete(s, slices.DeleteFunc(s.pods(kept), heldByFinalizer))
	if !p.done {
		p.blockers = append(p.blockers, s.leftPods()...)
	}
}

func (p *plan) markNode(s snapshot) {
	if s.node == nil {
		return
	}
	// Longhorn ignores Ready=False at first, and Harvester strips the taint from a
	// node that is Ready.
	if readyStatus(s.node) != corev1.ConditionUnknown {
		p.add(write{verb: markUnknown, detail: s.evidence.String()})
	}
	if !outOfService(s.node) {
		p.add(write{verb: addTaint, detail: ourTaint.ToString()})
	}
}

// forceDelete reports whether it has added a write.
func (p *plan) forceDelete(s snapshot, pods []*corev1.Pod) (added bool) {
	for _, pod := range pods {
		if evictionDue(s.node, pod) && s.fencedFor < evictionWait {
			p.blockers = append(p.blockers, s.podRemains(pod))
		} else {
			p.add(write{verb: forceDeletePod, optional: true, pod: pod, detail: s.evidence.String()})
			added = true
		}
	}
	return added
}

// wakeKubeVirt makes KubeVirt 1.1 fail the node's VMIs now. It looks when the
// Node changes, and spares a VMI that has a pod, so the pods must be gone.
func (p *plan) wakeKubeVirt(s snapshot, j journal) {
	if s.node == nil || j.Verified {
		return
	}
	if beat, ok := s.node.Annotations[kubevirt.AnnotationHeartbeat]; ok && beat != staleHeartbeat(s.evidence) {
		p.add(write{verb: backdateHeartbeat, detail: "to " + staleHeartbeat(s.evidence)})
	}
}

func staleHeartbeat(evidence *fencing.Evidence) string {
	return evidence.Time.Add(-heartbeatAge).UTC().Format(time.RFC3339)
}

func (p *plan) clearVolumes(pol policy, s snapshot, managers []*corev1.Pod) bool {
	attachments, tickets := s.stale()
	p.blockers = append(p.blockers, s.staleBlockers()...)
	undeleted := func(a volume.Attachment) bool { return !a.Deleting() }
	if slices.ContainsFunc(tickets, s.remains.orphaned) || pol.DeleteAttachments && slices.ContainsFunc(attachments, undeleted) {
		p.add(write{verb: releaseVolumes})
	}
	p.unlockTickets(s)
	// Failing the instance manager now would fault the volume, under a guest that
	// may already run on the migration's target.
	for _, v := range s.remains.handovers {
		p.blockers = append(p.blockers, belay.Blocker{
			Reason: longhorn.ReasonMigrating, Object: v,
			Message: "Longhorn has yet to confirm or roll back the volume's migration from node " + s.name + ".",
			Remedy:  "Wait a moment. If it lasts, check Longhorn's managers. Do not delete the node's instance manager.",
		})
	}
	if len(s.remains.handovers) > 0 {
		return false
	}
	// A detach whose ticket has gone may itself be waiting for the instance
	// manager to fail, so an attachment need only be on its way out.
	if len(tickets) == 0 && !slices.ContainsFunc(attachments, func(a volume.Attachment) bool {
		return a.Object.Spec.Attacher == longhorn.Driver && undeleted(a)
	}) {
		p.forceDelete(s, managers)
	}
	return len(attachments)+len(tickets)+len(managers) == 0
}

// finish verifies the workloads of a cleared node, and disposes of the node. The
// node does not wait for them: they may need its capacity.
func (p *plan) finish(pol policy, s snapshot, j journal) {
	p.wait = pace(attachPoll, s.fencedFor)
	if !j.Verified {
		p.blockers = append(p.blockers, s.tolerated()...)
		p.blockers = append(p.blockers, s.placement.blockers(s.name, j.Workloads)...)
		if len(p.blockers) == 0 {
			j.Verified = true
			p.warnings = slices.Concat(s.leftPods(), s.placement.confined)
			p.note(j, "the workloads have their volumes elsewhere")
		}
	}
	if j.Verified {
		note := s.evidence.String()
		if j.Unlisted {
			note += ". It had too many claims to verify them all"
		}
		p.settle(&j, cancellation.Completed, note)
		p.done, p.wait = true, lockRenewal
	}
	switch {
	case s.node == nil && j.Verified:
		p.close(s)
		p.wait = 0
	case s.node == nil:
	case s.evidence.State == fencing.Gone:
		if pol.DeleteGoneNodes && s.node.DeletionTimestamp == nil {
			p.add(write{verb: deleteNode, detail: "its instance is gone"})
			p.done, p.wait = false, soon
		}
	case len(j.Asked) > 0 && pol.mayStart(s):
		p.add(write{verb: takeLocks})
		p.undoPowerOff(pol)
		p.done, p.wait = false, pace(attachPoll, s.fencedFor)
	}
}
