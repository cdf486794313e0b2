package failover

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
)

// endOutage drops what the journal says of a silence that is over. The next one
// gets a new token, and a new escalation.
func (p *plan) endOutage(s snapshot, why string) {
	if token := s.journal.Token; token != "" {
		outcome := cancellation.Aborted
		if s.journal.Cleared || len(s.journal.Workloads) > 0 && s.storage.fence != nil {
			outcome = cancellation.Completed
		}
		p.add(write{verb: settleToken, token: token, outcome: outcome, detail: why})
	}
	p.note(journal{Node: s.name, Asked: s.journal.Asked}, why)
	p.wait = soon
}

// decideReturn decides for a node that was being failed over, and now is alive or
// deleted, with no evidence. Nothing is forced: its kubelet and Kubernetes
// finish what was begun.
func (p *plan) decideReturn(pol policy, s snapshot) {
	p.wait = pace(attachPoll, s.backFor)
	p.unlockTickets(s)
	if s.node == nil {
		p.abandon(s)
		return
	}
	p.holdLocks(pol, s)
	healthy := kube.NodeReady(s.node)
	switch {
	case !healthy:
		p.liftTaintEarly(s)
		p.block(ReasonNodeNotReady, "Check the node's kubelet.", "The node gives signs of life, but is not Ready.")
	default:
		// Harvester may have lifted the taint already.
		p.blockers = s.staleBlockers()
		if healthy = len(p.blockers) == 0; healthy && (hasOurTaint(s.node) || metav1.HasAnnotation(s.node.ObjectMeta, annotationFenced)) {
			p.add(write{verb: removeTaint, detail: ourTaint.ToString()})
		}
	}
	if healthy {
		p.removeStale(s)
	}
	if healthy && len(s.journal.Asked) == 0 {
		p.close(s)
		p.done, p.wait = true, pol.LookAfter-s.silentFor
		return
	}
	if healthy {
		p.add(write{verb: releaseLocks})
	}
	// A request that is still queued would stop a node that lives. This comes last,
	// since a fencer may hang.
	p.undoPowerOff(pol)
}

// removeStale removes what a living node has proved to be out of date.
func (p *plan) removeStale(s snapshot) {
	if s.voidRecord {
		p.add(write{verb: removeVoid, detail: "the node lives"})
	}
}

// abandon ends the failover of a deleted Node, unless it left volumes behind.
func (p *plan) abandon(s snapshot) {
	if len(s.remains.attachments) > 0 && !s.journal.Cleared {
		p.block(belay.ReasonFencingRequired, "Make sure that the machine is off, and attest it as deleted.", "The Node was deleted while volumes were attached to it.")
		p.wait = lockRenewal
		return
	}
	p.endOutage(s, "the Node was deleted")
	p.close(s)
	p.done, p.wait = true, 0
}

func (p *plan) close(s snapshot) {
	p.add(write{verb: releaseLocks})
	if s.stored != nil {
		p.add(write{verb: deleteJournal})
	}
}

// undoPowerOff calls PowerOn on each fencer. One that succeeds leaves the
// journal's Asked; one that is no longer configured is dropped from it.
func (p *plan) undoPowerOff(pol policy) {
	j := p.saved
	j.Asked = slices.DeleteFunc(slices.Clone(j.Asked), func(name string) bool { return pol.fencer(name) < 0 })
	p.note(j, "a fencer is no longer configured")
	for _, name := range j.Asked {
		p.add(write{verb: powerOn, fencer: pol.fencer(name), detail: "through " + name})
	}
}

// fencer returns the index of the fencer of that name, or -1.
func (p policy) fencer(name string) int {
	return slices.IndexFunc(p.Fencers, func(stage Stage) bool { return stage.Fencer.Name() == name })
}
