package failover

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
)

// fence decides for a node that is late and has no evidence.
func (p *plan) fence(pol policy, s snapshot) {
	p.wait = pace(pol.LookAfter/12, s.silentFor-pol.LookAfter)
	p.holdLocks(pol, s)
	if s.skippedPower(pol) {
		p.block(ReasonStorageFencePending, "Wait a moment.", "The node is being fenced at the storage.")
		return
	}
	stopped, found := p.judgeReadings(pol, s)
	switch {
	case found && s.name == pol.Self:
		p.ownNode()
	case found && !s.readings[stopped].confirmed:
		// The other fencers may have been cut short.
		p.blockers, p.wait = nil, pol.confirmAfter()
		p.block(ReasonNodeSilent, "Wait a moment.", "Fencer %s, which counts once it has been read a second time, and any other fencer has had its time to answer.", pol.says(stopped, s.readings[stopped]))
	case found && !p.vetoed(pol, s, s.readings[stopped].Strength):
		p.add(write{verb: recordEvidence, fencer: stopped, detail: pol.says(stopped, s.readings[stopped])})
		p.blockers, p.wait = nil, soon
		return
	}
	if p.liftTaintEarly(s) {
		return
	}
	if s.journal.Cleared {
		// It has been started, or is about to be. Powering it off again would
		// release nothing, and could go on for ever.
		p.block(ReasonNodeNotReady, "Check the machine's power and network.", "The node was failed over, and has not come back.")
		return
	}
	if !found && p.finishStorage(s) {
		return
	}
	if !found {
		p.seekPowerOff(pol, s)
	}
	if policy := s.forceReset; policy != nil && policy.Enabled {
		p.blockers = append(p.blockers, unfencedRelease(policy))
	}
}

// liftTaintEarly lifts our taint from an unhealthy node whose evidence is void, if a pod
// is left that Kubernetes would force off it under that taint.
func (p *plan) liftTaintEarly(s snapshot) bool {
	if !hasOurTaint(s.node) || !slices.ContainsFunc(s.remains.pods, func(pod *corev1.Pod) bool {
		return usualFate(pod) == deleteNow || usualFate(pod) == tolerate && len(kube.PodClaims(pod)) > 0
	}) {
		return false
	}
	p.add(write{verb: removeTaint, detail: "the evidence is void, and its pods may run"})
	p.wait = soon
	return true
}

func unfencedRelease(policy *harvester.ForceResetPolicy) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonUnfencedRelease, Object: harvester.Settings.Ref("", harvester.ForceResetSetting),
		Message: fmt.Sprintf("Unless it is upgrading, Harvester releases a node's VMs %s after it falls silent, with no proof that it has stopped.", policy.After),
		Remedy:  `Set "enable" to false in this setting's value, and keep its "period".`,
	}
}

// judgeReadings returns the best reading that is evidence once it is confirmed, and
// reports what is wrong with the others.
func (p *plan) judgeReadings(pol policy, s snapshot) (best int, found bool) {
	for i, r := range s.readings {
		name, contradictedBy := pol.Fencers[i].Fencer.Name(), s.contradictedBy(r)
		switch fault, faulty := pol.sourceFault(s, i); {
		case faulty && contradictedBy < 0:
			p.blockers = append(p.blockers, fault)
		case !r.stopped():
		case r.Strength == fencing.Assumed && !pol.store.AllowAssumed:
			p.assumedOnly(name)
		case r.Strength != fencing.Observed && r.Strength != fencing.Assumed:
			p.block(ReasonFencerFailed, "Correct the fencer.", "Fencer %s gave a reading of strength %q.", name, r.Strength)
		case contradictedBy >= 0:
			p.block(ReasonReadingsConflict, "Find the fencer that is wired or configured wrongly.", "Fencer %s, but %s.", pol.says(i, r), pol.says(contradictedBy, s.readings[contradictedBy]))
		case !found || r.outranks(s.readings[best]):
			best, found = i, true
		}
	}
	return best, found
}

func (r reading) outranks(other reading) bool {
	if r.confirmed != other.confirmed {
		return r.confirmed
	}
	return r.Strength == fencing.Observed && other.Strength == fencing.Assumed
}

func (p *plan) assumedOnly(fencer string) {
	if !slices.ContainsFunc(p.blockers, func(b belay.Blocker) bool { return b.Reason == ReasonAssumedNotAllowed }) {
		p.block(ReasonAssumedNotAllowed, "Check the machine and attest that it is off, or allow assumed evidence.",
			"Fencer %s can only assume that the node has stopped, and assumed evidence is not allowed.", fencer)
	}
}

func (p policy) says(fencer int, r reading) string {
	text := fmt.Sprintf("%s reads %s", p.Fencers[fencer].Fencer.Name(), r.State)
	if r.Detail != "" {
		text += " (" + r.Detail + ")"
	}
	return text
}
