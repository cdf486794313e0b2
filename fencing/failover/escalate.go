package failover

import (
	"cmp"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
)

const remedyAttest = "Bring the node back, or power it off yourself and attest that."

// seekPowerOff opens the token of an unready node, and powers the node off or fences its
// storage, unless the token or a guard forbids it.
func (p *plan) seekPowerOff(pol policy, s snapshot) {
	j := s.journal
	j.Outage = s.outage
	if kube.NodeReady(s.node) || s.silentFor < pol.LookAfter && len(s.journal.Attempts) == 0 {
		// A fence at the storage may follow as soon as the node turns unready, and its token
		// must be there to be cancelled before that.
		if pol.fencesStorage() && s.silentFor >= pol.UnreadyGrace && !p.tokenAllows(s, &j) {
			return
		}
		p.block(ReasonNodeSilent, "Wait for the node to renew it, or to turn unready.", "The node's Lease is late, and nothing shows that the node has stopped.")
		return
	}
	usable := pol.usable(s)
	powers := pol.PowerOff && len(usable) > 0
	if !powers && !pol.fencesStorage() {
		p.unusable(pol, s)
		p.block(belay.ReasonFencingRequired, remedyAttest, "The node is not Ready and may still run, and no fencer is set to power it off.")
		return
	}
	if !p.tokenAllows(s, &j) {
		return
	}
	switch turn := pol.storageTurn(s); {
	case turn && p.seekStorageFence(pol, s, j), turn && !powers:
		return
	case !powers:
		p.block(ReasonNodeSilent, "Wait a moment.", "A power source has stopped answering, and has its time before the node is fenced at the storage.")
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
		_, doubted := p.doubt(s, i, r)
		if !doubted && !errors.Is(r.err, fencing.ErrNotManaged) && !errors.Is(r.err, evidence.ErrWrongMachine) && !p.tooWeak(i) {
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
		p.note(*j, "the node is silent")
		p.add(write{verb: openToken, token: j.Token})
		p.wait = soon
		return false
	}
	if abortAsked(s.node) && s.token.State == cancellation.Active {
		p.add(write{verb: cancelToken, token: j.Token, detail: s.node.Annotations[cancellation.AnnotationAbort]})
		p.wait = soon
		return false
	}
	return true
}

func abortAsked(node *corev1.Node) bool {
	_, asked := node.Annotations[cancellation.AnnotationAbort]
	return asked
}

func (p *plan) settle(j *journal, outcome cancellation.Outcome, note string) {
	if j.Token != "" {
		p.add(write{verb: settleToken, token: j.Token, outcome: outcome, detail: note})
		j.Token = ""
		p.note(*j, "the token is settled")
	}
}

// escalate asks the fencer whose turn it is. When all have had theirs it starts
// again, since any may yet be repaired.
func (p *plan) escalate(pol policy, s snapshot, j journal, usable []int) {
	p.add(write{verb: takeLocks})
	turn, begins := pol.turn(s, usable)
	name, r := pol.Fencers[turn].Fencer.Name(), s.readings[turn]
	// A request to a fencer that cannot be read may land just as the network that
	// hid the node comes back. One that reads Stopping may do so for another reason,
	// such as a shutdown that hangs.
	asks := r.err == nil && (begins || r.State != fencing.Stopping || !slices.Contains(j.Asked, name))
	if asks {
		j.Asked = with(j.Asked, name)
		if s.token.State != cancellation.Committed {
			p.add(write{verb: commitToken, token: j.Token, detail: "the node is being powered off"})
		}
	}
	if begins {
		j.Exhausted = j.Exhausted || j.lastTurn(name) >= 0
		j.Attempts = slices.DeleteFunc(slices.Clone(j.Attempts), func(a attempt) bool { return a.Fencer == name })
		j.Attempts = append(j.Attempts, attempt{Fencer: name, Since: s.now})
	}
	p.note(j, "it is the turn of fencer "+name)
	switch {
	case j.Exhausted:
		p.unusable(pol, s)
		p.block(ReasonFencersExhausted, "Repair a fencer, or power the node off yourself and attest that.", "No fencer confirmed the power-off within its time limit.")
	case begins:
		p.wait = soon
	default:
		p.wait = pace(pol.LookAfter/12, 0)
	}
	if asks {
		p.add(write{verb: powerOff, fencer: turn, detail: "through " + name})
	}
	if r.err == nil {
		p.block(ReasonPowerOffPending, "Wait. If it lasts, check the machine and its power source.", "The power-off is not confirmed: %s.", pol.says(turn, r))
	}
}

// turn returns the fencer that is within its time limit, or else begins the turn
// of the one that has waited longest.
func (p policy) turn(s snapshot, usable []int) (fencer int, begins bool) {
	if n := len(s.journal.Attempts); n > 0 {
		last := s.journal.Attempts[n-1]
		if i := p.fencer(last.Fencer); slices.Contains(usable, i) && s.now.Sub(last.Since) < p.Fencers[i].Timeout {
			return i, false
		}
	}
	lastTurn := func(i int) int { return s.journal.lastTurn(p.Fencers[i].Fencer.Name()) }
	return slices.MinFunc(usable, func(a, b int) int { return lastTurn(a) - lastTurn(b) }), true
}

// mayStart reports whether to start a clean node that a fencer was asked to power
// off. Not if a person has taken it over: they may be working on the machine.
func (p policy) mayStart(s snapshot) bool {
	return p.PowerOff && !p.LeaveOff && (p.PowerOn || s.evidence.Strength != fencing.Attested) && p.excluded(s.node) == "" && !abortAsked(s.node)
}

// holdLocks keeps other tools off a node from our first power action until it is
// back. They would take a node that stays off for one to reboot.
func (p *plan) holdLocks(pol policy, s snapshot) {
	if pol.PowerOff && s.node != nil && s.lockDue && (s.holdsLock || len(s.journal.Attempts) > 0) {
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
