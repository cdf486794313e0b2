package evacuation

import (
	"fmt"
	"slices"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// plan is what one step does about a node.
type plan struct {
	// open asks for a drain's token. Nothing else is planned for the drain until
	// there is one.
	open  bool
	adopt []move
	// due are the VMs to make a migration for, if one launcher is all they have.
	due    []*guest
	aborts []abort

	blockers []belay.Blocker
	// outcome is set when the drain is over.
	outcome cancellation.Outcome
	note    string
}

type abort struct {
	move
	why string
}

func decide(s *snapshot) plan {
	var p plan
	for _, g := range s.guests {
		p.withdrawTwins(s, g)
	}
	switch {
	case s.drain.State != "":
		p.follow(s)
	case s.nodeUID != "":
		// A lone Move is no drain.
		p.open = slices.ContainsFunc(s.guests, func(g *guest) bool {
			return len(s.triggers(g)) > 0 || slices.ContainsFunc(s.evacuations(g), func(m move) bool { return !m.ours() && m.stoppable() })
		})
	}
	for _, r := range s.repeats {
		p.block(repeated(s, r))
		p.withdrawRepeat(s, r)
	}
	if len(p.blockers) > 0 && s.drainKeyIsCordon() {
		p.blockers = append(p.blockers, cordonDiagnosis(s))
	}
	return p
}

// withdrawRepeat needs no option where the repeat is our doing.
func (p *plan) withdrawRepeat(s *snapshot, r repeat) {
	if r.stoppable() && (s.opts.AbortRepeats || r.ours() || r.twin) {
		p.aborts = append(p.aborts, abort{r.move, "the VM has already left " + s.node})
	}
}

// withdrawTwins takes back a migration of ours that passed admission at the same
// moment as another. Left alone, the second would move the VM again.
func (p *plan) withdrawTwins(s *snapshot, g *guest) {
	for _, m := range s.evacuations(g) {
		rival := slices.ContainsFunc(g.moves, func(other move) bool { return other.stoppable() && (other.handedOff || !other.ours()) })
		if m.ours() && m.stoppable() && !m.handedOff && rival {
			p.aborts = append(p.aborts, abort{m, "another migration already moves the VM"})
		}
	}
}

// follow plans for a drain that has its token.
func (p *plan) follow(s *snapshot) {
	for _, g := range s.guests {
		evacuations := s.evacuations(g)
		for _, m := range evacuations {
			if m.token.State == cancellation.Active && m.token.Parent == "" && belongs(s, m) && mayAdopt(s) {
				p.adopt = append(p.adopt, m)
			}
		}
		triggers := s.triggers(g)
		if s.cancelled() {
			p.block(undo(s, g, triggers)...)
		}
		switch {
		case len(evacuations) > 0:
			p.block(underWay(g, evacuations[0])...)
		case len(triggers) == 0 || s.cancelled():
		default:
			if blockers := drainBlockers(s, g, triggers); len(blockers) > 0 {
				p.block(blockers...)
			} else {
				p.due = append(p.due, g)
				p.block(routine(g.ref(), "Its migration is being made."))
			}
		}
	}
	for _, child := range s.children {
		if !child.Settled() {
			p.block(child.Blockers...)
			p.block(routine(child.Subject.Ref(), "Its outcome has not been verified yet."))
		}
	}
	if s.withdrawn && s.parent != "" {
		p.block(routine(s.nodeRef(), "Its maintenance is being called off, and Harvester may evict its VMs again."))
	}
	if len(p.blockers) == 0 {
		p.outcome, p.note = outcome(s)
	}
}

// belongs reports whether a migration is the drain's. Once that is cancelled, a
// later migration is not: an old token must not cancel KubeVirt's replacement.
func belongs(s *snapshot, m move) bool {
	// A creation time is rounded down, and the cancel's may be half a second out.
	const doubt = 2 * time.Second
	return !s.cancelled() || m.drain == s.drain.Subject.UID || m.created.Add(doubt).Before(s.drain.Cause.At)
}

// mayAdopt keeps a timer from aborting an upgrade's evacuations, which can make
// Harvester shut their VMs down. A parent passes on its cancel whatever the cause,
// so they get none until someone has asked for this drain's cancel.
func mayAdopt(s *snapshot) bool {
	unasked := []cancellation.CauseKind{cancellation.CauseLapsed, cancellation.CauseDeadline, cancellation.CauseParent}
	return !s.upgrading || s.cancelled() && !slices.Contains(unasked, s.drain.Cause.Kind)
}

// drainBlockers returns why an Active drain makes no migration for a VM that should leave.
func drainBlockers(s *snapshot, g *guest, triggers []trigger) []belay.Blocker {
	has := func(kind string) bool {
		return slices.ContainsFunc(triggers, func(t trigger) bool { return t.Kind == kind })
	}
	if g.strategy == kubevirt.EvictExternal && !s.opts.MoveExternal && !has(byRequest) {
		return []belay.Blocker{external(g)}
	}
	if blockers := vmBlockers(s, g); len(blockers) > 0 {
		return blockers
	}
	switch {
	case s.tried(g):
		return []belay.Blocker{attemptEnded(g, "Migrate the VM by hand, or cancel the drain and start another.")}
	case has(byRequest), g.marked:
	case has(byMaintenanceMode), g.migrates() && s.now.Sub(s.drain.Opened) < s.opts.HeadStart:
		// Harvester stops some VMs instead of moving them, so only its eviction counts.
		return []belay.Blocker{routine(g.ref(), "The maintenance is about to evict it.")}
	}
	return nil
}

// vmBlockers returns why no caller at all may make a migration for the VM.
func vmBlockers(s *snapshot, g *guest) []belay.Blocker {
	if len(g.moves) > 0 {
		return underWay(g, g.moves[0])
	}
	if i := slices.IndexFunc(g.tokens, func(t cancellation.Token) bool { return !t.Settled() }); i >= 0 {
		token := g.tokens[i]
		return append([]belay.Blocker{rollingBack(g, token.Subject.Ref().String()+" has no outcome yet")}, token.Blockers...)
	}
	switch {
	case g.immovable != "":
		return []belay.Blocker{notMigratable(g)}
	case s.leftToKubeVirt(g):
		return []belay.Blocker{routine(g.ref(), "KubeVirt will migrate it when a slot is free.")}
	}
	return nil
}

// outcome is Completed only if no VM that the drain was for remains.
func outcome(s *snapshot) (cancellation.Outcome, string) {
	remain := 0
	for _, g := range s.guests {
		if s.wanted(g) {
			remain++
		}
	}
	switch {
	case remain > 0:
		return cancellation.Aborted, fmt.Sprintf("VMs that remain on the node: %d", remain)
	case s.cancelled():
		return cancellation.Completed, "the VMs left the node in spite of the cancel"
	}
	return cancellation.Completed, ""
}

func (p *plan) block(blockers ...belay.Blocker) { p.blockers = engine.Distinct(p.blockers, blockers) }
