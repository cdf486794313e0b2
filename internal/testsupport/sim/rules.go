package sim

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
)

func (w *world) violate(format string, args ...any) {
	if w.result.Violation == "" {
		w.result.Violation, w.result.Rule = fmt.Sprintf(format, args...), format
		w.did("VIOLATION: %s", w.result.Violation)
	}
}

func (w *world) saw(what string) { w.result.Seen = append(w.result.Seen, what) }

// checkGuests holds after every change, whoever made it.
func (w *world) checkGuests() {
	guests := 0
	for _, p := range w.pods {
		if p.vmi.guest != p {
			continue
		}
		if guests++; guests > 1 {
			w.violate("two guests write to the disk")
		}
		if p.node.reachable() && !w.disk.servedOn(p.node) {
			w.violate("the guest on %s has lost its disk", p.node)
		}
	}
	for _, m := range w.migrations {
		if m.promised == string(cancellation.Aborted) && (m.moved || m.target.runs()) {
			w.violate("%s was called Aborted, and went on", m.name)
		}
	}
}

// holdsGuest counts a post-copy's source, which has part of the memory.
func (p *pod) holdsGuest() bool {
	t := p.vmi.transfer
	return p.vmi.guest == p || t != nil && t.stage == postCopy && t.source == p && p.running
}

// checkPodDeletion is for a step, which sees to every migration that has had a name.
func (w *world) checkPodDeletion(name string, p *pod, force bool) {
	loses := slices.ContainsFunc(w.migrations, func(m *migration) bool {
		ended := final(p.vmi.phase) && (p.vmi == m.vmi || m.target == nil)
		return m.name == name && (p.migration == m || p == m.source && m.moved || ended)
	})
	switch {
	case p.holdsGuest():
		w.violate("belay deleted %s, which holds the guest", p.name)
	case force && p.active() && (p.node == nil || !p.node.fenced):
		w.violate("belay forced %s without evidence", p.name)
	case !loses && (!force || !w.forged):
		w.violate("belay deleted %s, which is not on the losing side of %s", p.name, name)
	case force:
		w.saw("force-deleted a pod")
	default:
		w.saw("deleted a pod")
	}
}

func (w *world) checkMigrationDeletion(o *object) {
	w.saw("deleted a migration")
	if !slices.ContainsFunc(w.migrations, func(m *migration) bool { return &m.object == o && m.cancelled && !m.final() }) {
		w.violate("belay deleted %s, which is final or was not cancelled", o.name)
	}
}

// checkRelease is for a node's attachment or ticket, removed by a step that began at that version.
func (w *world) checkRelease(beganAt int, n *node, what string) {
	w.saw("removed " + what)
	// A node that falls silent during the step, or after it, is beyond belay's knowledge.
	next := w.disk.currentNext
	n.releasedKnowingly = next != nil && next.notReady && next.sinceVersion <= beganAt
	if p := w.findPod(func(p *pod) bool { return p.node == n && p.running }); p != nil {
		w.violate("belay removed the %s on %s, where %s runs", what, n, p.name)
	}
	if what == "attachment" && !n.fenced {
		w.violate("belay removed the attachment on %s without evidence", n)
	}
}

// checkOutcome asks only for what stays true once it is, since the cluster moves
// on between a step's reads and its write.
func (w *world) checkOutcome(m *migration, token *coordinationv1.Lease) {
	outcome := token.Annotations[keyOutcome]
	w.saw(outcome)
	if !w.forged {
		w.checkLocks(m)
	}
	if w.forged {
		return
	}
	m.promised = outcome
	var losers []*pod
	switch cancellation.Outcome(outcome) {
	case cancellation.Aborted:
		losers = []*pod{m.target}
		if m.moved {
			w.violate("%s was called Aborted, and had moved the guest", m.name)
		}
	case cancellation.Migrated:
		losers = []*pod{m.source}
		if !m.moved {
			w.violate("%s was called Migrated, and never moved the guest", m.name)
		}
	case "Superseded":
		losers = []*pod{m.target}
		if !slices.ContainsFunc(w.migrations, func(other *migration) bool { return other != m && other.moved }) {
			w.violate("%s was called Superseded, and no other migration has moved the guest", m.name)
		}
	default:
		losers = []*pod{m.target}
		// Nothing says where a VMI was that went before the token first saw it.
		if !m.vmi.gone || token.Annotations[factSource] != "" {
			losers = append(losers, m.source)
		}
		if !final(m.vmi.phase) || w.findPod(func(p *pod) bool { return p.vmi == m.vmi && p.running }) != nil {
			w.violate("%s was called %s, and its VMI or a launcher runs", m.name, outcome)
		}
	}
	// A successor takes the disk over.
	followed := w.pods[len(w.pods)-1] != m.target || w.vmi != nil && w.vmi != m.vmi
	for _, p := range losers {
		switch {
		case p.runs():
			w.violate("%s was called %s, and %s runs", m.name, outcome, p.name)
		case p != nil && p.node != nil && !followed && (p.node.attachment != nil || p.node.ticket || w.disk.servedOn(p.node)):
			w.violate("%s was called %s, and the disk is still on %s", m.name, outcome, p.node)
		}
	}
}

func blockersOf(token *coordinationv1.Lease) (blockers []belay.Blocker) {
	// What does not parse names nothing, which the caller reports.
	_ = json.Unmarshal([]byte(token.Annotations[keyBlockers]), &blockers)
	return blockers
}

// checkEnd wants every token that is not settled to say what it truly waits for.
func (w *world) checkEnd() {
	for _, m := range w.migrations {
		token := w.tokens.of(m)
		switch {
		case w.result.Violation != "", w.forged, token != nil && token.Annotations[keyOutcome] != "":
		case token == nil:
			if !m.gone && !m.final() || m.target.active() && !m.moved && m.promised == "" {
				w.violate("%s is unfinished, and has no token", m.name)
			}
		case token.Annotations[keyState] == string(cancellation.Active):
			if w.saw("queued"); m.gone || m.target != nil {
				w.violate("the token of %s is still Active", m.name)
			}
		default:
			blockers := blockersOf(token)
			i := slices.IndexFunc(blockers, func(b belay.Blocker) bool { return w.isCause(m, b) })
			if i < 0 {
				w.violate("the token of %s names no true cause: %v", m.name, blockers)
				for _, b := range blockers {
					w.result.Rule += " " + string(b.Reason)
				}
				return
			}
			w.saw(string(blockers[i].Reason))
		}
	}
}

// isCause reports whether a blocker names something that is true, and that only a
// person or a failover can cure. Symptoms do not count.
func (w *world) isCause(m *migration, b belay.Blocker) bool {
	n, v := w.nodeNamed(b.Object.Name), w.vmi
	down := func(n *node) bool { return n != nil && !n.reachable() && !n.failingOver }
	switch b.Reason {
	case belay.ReasonFencingRequired:
		return down(n) && !n.fenced
	case "SourceSilent":
		return down(n) && m.source.node == n
	case "MigrationFinalizer":
		return !m.gone && v == nil
	case belay.ReasonPodRunning:
		p := w.findPod(func(p *pod) bool { return p.name == b.Object.Name })
		strandedByAnother := p.active() && p.migration != nil && p.migration != m && p != m.source && down(p.node)
		unlinked := p.active() && p.node.fenced && down(p.node) && m.gone && !m.target.active() && strings.Contains(b.Remedy, "--failover")
		return strandedByAnother || unlinked || p.active() && final(p.vmi.phase) && !p.vmi.deleting()
	case "GuestUnlocated", "LonghornNotServing":
		return down(n) || n == nil && v != nil && down(v.node)
	case "OutOfServiceTaintMissing":
		return n.fenced && !n.tainted && n.attachment != nil
	case "LonghornTicketRemains":
		// Only one that an earlier migration left counts: this one's are belay's to remove.
		return slices.ContainsFunc(w.nodes, func(n *node) bool {
			left := n.ticket && (down(n) || n.attachment == nil) && strings.Contains(b.Message, attachmentName(n))
			return left && (m.target == nil || n != m.target.node) && (m.source == nil || n != m.source.node)
		})
	}
	return false
}
