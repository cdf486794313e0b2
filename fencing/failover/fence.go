package failover

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/harvester"
	"github.com/belay-k8s/belay/internal/kube"
)

const remedyAttest = "Bring the node back, or power it off yourself and attest that."

// fence decides for a node that is late and has no evidence.
func (p *plan) fence(pol policy, s snapshot) {
	p.wait = pace(pol.LookAfter/12, s.silentFor-pol.LookAfter)
	p.holdLocks(s)
	if s.journal.Cleared {
		// It has been started, or is about to be. Powering it off again would
		// release nothing, and could go on for ever.
		p.block(ReasonNodeNotReady, "Check the machine's power and network.", "The node was failed over, and has not come back.")
		return
	}
	if stopped, ok := p.judgeReadings(pol, s); ok {
		if reading := s.readings[stopped]; !p.vetoed(pol, s, reading.Strength) {
			p.add(write{verb: recordEvidence, fencer: stopped, detail: pol.says(stopped, reading)})
			p.blockers, p.wait = nil, soon
			return
		}
	} else {
		p.seekPowerOff(pol, s)
	}
	if policy := s.forceReset; policy != nil && policy.Enabled {
		p.blockers = append(p.blockers, unfencedRelease(policy))
	}
}

func unfencedRelease(policy *harvester.ForceResetPolicy) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonUnfencedRelease, Object: harvester.Settings.Ref("", harvester.ForceResetSetting),
		Message: fmt.Sprintf("Harvester releases a node's VMs %s after it turns unready, with no proof that it has stopped.", policy.After),
		Remedy:  `Set "enable" to false in this setting's value, and keep its "period".`,
	}
}

// judgeReadings returns the best reading that is evidence, and reports what is
// wrong with the others.
func (p *plan) judgeReadings(pol policy, s snapshot) (best int, found bool) {
	running := slices.IndexFunc(s.readings, func(r reading) bool { return r.err == nil && r.State == fencing.Running })
	for i, r := range s.readings {
		name := pol.Fencers[i].Fencer.Name()
		switch {
		case errors.Is(r.err, fencing.ErrNotManaged):
		case errors.Is(r.err, fencing.ErrWrongMachine):
			p.block(ReasonWrongMachine, "Correct the node's power source in the fencer's configuration.", "Fencer %s: %v.", name, r.err)
		case r.err != nil:
			p.block(ReasonFencerFailed, "Repair the path to the power source, or power the node off yourself and attest that.", "Fencer %s cannot read the machine's state: %v.", name, r.err)
		case !r.State.Stopped():
		case r.Strength == fencing.Assumed && !pol.store.AllowAssumed:
			p.assumedOnly(name)
		case r.Strength != fencing.Observed && r.Strength != fencing.Assumed:
			p.block(ReasonFencerFailed, "Correct the fencer.", "Fencer %s gave a reading of strength %q.", name, r.Strength)
		case r.State != fencing.Rebooted && running >= 0:
			p.block(ReasonReadingsConflict, "Find the fencer that is wired or configured wrongly.", "Fencer %s, but %s.", pol.says(i, r), pol.says(running, s.readings[running]))
		case !found || s.readings[best].Strength == fencing.Assumed && r.Strength == fencing.Observed:
			best, found = i, true
		}
	}
	return best, found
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

// seekPowerOff opens the token of an unready node, and powers the node off
// unless the token or a guard forbids it.
func (p *plan) seekPowerOff(pol policy, s snapshot) {
	if kube.NodeReady(s.node) || s.silentFor < pol.LookAfter && len(s.journal.Attempts) == 0 {
		p.block(ReasonNodeSilent, "Wait for the node to renew it, or to turn unready.", "The node's Lease is late, and nothing shows that the node has stopped.")
		return
	}
	usable := pol.usable(s)
	if !pol.PowerOff || len(usable) == 0 {
		p.unusable(pol, s)
		p.block(belay.ReasonFencingRequired, remedyAttest, "The node is not Ready and may still run, and no fencer is set to power it off.")
		return
	}
	j := s.journal
	j.Outage = s.outage
	if !p.tokenAllows(s, &j) {
		return
	}
	if guards := pol.guards(s); len(guards) > 0 {
		p.blockers = append(p.blockers, guards...)
		return
	}
	p.escalate(pol, s, j, usable)
}

// usable returns the fencers that could stop the node and give evidence of it.
func (p policy) usable(s snapshot) []int {
	var usable []int
	for i, r := range s.readings {
		if !errors.Is(r.err, fencing.ErrNotManaged) && !errors.Is(r.err, fencing.ErrWrongMachine) && !p.tooWeak(i) {
			usable = append(usable, i)
		}
	}
	return usable
}

func (p policy) tooWeak(fencer int) bool {
	return p.Fencers[fencer].Fencer.Strength() == fencing.Assumed && !p.store.AllowAssumed
}

// unusable names a fencer that was passed over only for its strength.
func (p *plan) unusable(pol policy, s snapshot) {
	for i, r := range s.readings {
		if pol.PowerOff && pol.tooWeak(i) && !errors.Is(r.err, fencing.ErrNotManaged) {
			p.assumedOnly(pol.Fencers[i].Fencer.Name())
		}
	}
}

// tokenAllows takes the token a step forward, and reports whether it is open and
// not cancelled. A token is for good, so each outage has its own.
func (p *plan) tokenAllows(s snapshot, j *journal) bool {
	if j.CalledOff == "" && s.token != nil && s.token.State == cancellation.Cancelled {
		j.CalledOff = cmp.Or(s.token.Cause.Reason, string(s.token.Cause.Kind))
		p.note(*j, "the power-off is called off")
	}
	if j.CalledOff != "" {
		p.settle(j, cancellation.Aborted, "the node was not powered off")
		p.block(ReasonCalledOff, remedyAttest, "The power-off was called off: %q.", j.CalledOff)
		return false
	}
	if s.token == nil {
		j.Token = types.UID(string(s.node.UID) + "-" + s.outage)
		p.note(*j, "the node is unready")
		p.add(write{verb: openToken, token: j.Token})
		p.wait = soon
		return false
	}
	if reason, asked := s.node.Annotations[cancellation.AnnotationAbort]; asked && s.token.State == cancellation.Active {
		p.add(write{verb: cancelToken, token: j.Token, detail: reason})
		p.wait = soon
		return false
	}
	return true
}

func (p *plan) settle(j *journal, outcome cancellation.Outcome, note string) {
	if j.Token != "" {
		p.add(write{verb: settleToken, token: j.Token, outcome: outcome, detail: note})
		j.Token = ""
		p.note(*j, "the token is settled")
	}
}

// escalate asks the fencer whose turn it is. When all have had theirs, it goes
// on asking all, since any may yet be repaired.
func (p *plan) escalate(pol policy, s snapshot, j journal, usable []int) {
	p.add(write{verb: takeLocks})
	if s.token.State != cancellation.Committed {
		p.add(write{verb: commitToken, token: j.Token})
	}
	ask := usable
	if turn, ok := pol.turn(s, usable); ok {
		ask, p.wait = []int{turn}, pace(pol.LookAfter/12, 0)
		if name := pol.Fencers[turn].Fencer.Name(); !j.tried(name) {
			j.Attempts = append(slices.Clone(j.Attempts), attempt{Fencer: name, Since: s.now})
			j.Asked = with(j.Asked, name)
			p.note(j, "it is the turn of fencer "+name)
			p.wait = soon
		}
	} else {
		p.unusable(pol, s)
		p.block(ReasonFencersExhausted, "Repair a fencer, or power the node off yourself and attest that.", "No fencer confirmed the power-off within its time limit.")
	}
	for _, i := range ask {
		r := s.readings[i]
		if r.err != nil || r.State != fencing.Stopping {
			p.add(write{verb: powerOff, fencer: i, detail: "through " + pol.Fencers[i].Fencer.Name()})
		}
		if r.err == nil {
			p.block(ReasonPowerOffPending, "Wait. If it lasts, check the machine and its power source.", "The power-off is not confirmed: %s.", pol.says(i, r))
		}
	}
}

// turn returns the fencer that is within its time limit, or else the first that
// has not been tried.
func (p policy) turn(s snapshot, usable []int) (int, bool) {
	if n := len(s.journal.Attempts); n > 0 {
		last := s.journal.Attempts[n-1]
		for _, i := range usable {
			if stage := p.Fencers[i]; stage.Fencer.Name() == last.Fencer && s.now.Sub(last.Since) < stage.Timeout {
				return i, true
			}
		}
	}
	for _, i := range usable {
		if !s.journal.tried(p.Fencers[i].Fencer.Name()) {
			return i, true
		}
	}
	return 0, false
}

// holdLocks keeps other tools off a node from our first power action until it is
// back. They would take a node that stays off for one to reboot.
func (p *plan) holdLocks(s snapshot) {
	if s.node != nil && s.lockDue && (s.holdsLock || len(s.journal.Attempts) > 0) {
		p.add(write{verb: keepLocks})
	}
}

// with returns the list with the item in it, and leaves the original alone.
func with[T comparable](list []T, item T) []T {
	if slices.Contains(list, item) {
		return list
	}
	return append(slices.Clone(list), item)
}
