package sim

import (
	"slices"
	"strconv"
)

// disk is a Longhorn volume. Its tickets are with their nodes.
type disk struct {
	object
	tickets object
	// annotations are the tickets'.
	annotations map[string]string
	// node and next are spec.nodeID and spec.migrationNodeID; the other two are the status'.
	node, next, current, currentNext *node
	engines                          []*engine
}

// engine comes with one replica, which shares its fate.
type engine struct {
	object
	replica object
	node    *node
	active  bool
	// The truth.
	running bool
}

func (w *world) createEngine(n *node, active bool) *engine {
	suffix := strconv.Itoa(w.serial)
	return &engine{object: w.create("engine-" + suffix), replica: w.create("replica-" + suffix), node: n, active: active}
}

func (d *disk) engine(match func(*engine) bool) *engine {
	if i := slices.IndexFunc(d.engines, match); i >= 0 {
		return d.engines[i]
	}
	return nil
}

// servedOn is the truth.
func (d *disk) servedOn(n *node) bool {
	return d.engine(func(e *engine) bool { return e.node == n && e.running }) != nil
}

// availableOn is what Longhorn believes.
func (d *disk) availableOn(n *node) bool {
	return !n.notReady && d.engine(func(e *engine) bool { return e.node == n && (e.running || n.off) && !e.deleting() }) != nil
}

func (d *disk) migrating() bool { return d.next != nil || d.currentNext != nil }

// wroteVolume stands for any change to the volume, its engines or its replicas.
func (w *world) wroteVolume(what string, with ...any) bool {
	for _, e := range w.disk.engines {
		e.view, e.raw, e.replica.view, e.replica.raw = nil, nil, nil, nil
	}
	return w.wrote(&w.disk.object, what, with...)
}

func (w *world) setTicket(n *node, present bool, by string) bool {
	n.ticket, n.satisfied, n.releasedKnowingly = present, n.satisfied && !present, n.releasedKnowingly && !present
	return w.wrote(&w.disk.tickets, "ticket of %s set to %t by %s", n, present, by)
}

func (w *world) ticketed() (nodes []*node) {
	for _, n := range w.nodes {
		if n.ticket {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// publish is the CSI attacher. It writes no ticket for a node that the volume is
// still migrating to, and the webhook refuses a third, or a second while detached.
func (w *world) publish(n *node) bool {
	a, d := n.attachment, &w.disk
	switch {
	case a == nil || w.stopped[attacher] || w.stopped[longhornWebhook]:
	case a.deleting() && n.ticket:
		return w.setTicket(n, false, "the attacher")
	case a.deleting():
		n.attachment = nil
		return w.did("attachment on %s: gone", n)
	case a.attached || n.notReady:
	case !n.ticket:
		others := len(w.ticketed())
		return d.next != n && (others == 0 || others == 1 && d.current != nil) && w.setTicket(n, true, "the attacher")
	case n.satisfied && d.availableOn(n):
		a.attached = true
		return w.wrote(&a.object, "attached to %s", n)
	}
	return false
}

func (w *world) longhornRuns() bool {
	return !w.stopped[longhornControllers] && !w.stopped[longhornWebhook]
}

// steer is the attachment controller. It tries a confirmation before a rollback,
// which is why losing both tickets at once commits.
func (w *world) steer() bool {
	d := &w.disk
	if !w.longhornRuns() {
		return false
	}
	home, next := d.node, d.next
	switch tickets := w.ticketed(); {
	case home == nil:
		if next = nil; len(tickets) == 1 && d.current == nil && !d.migrating() && d.engine(func(e *engine) bool { return e.node != nil }) == nil {
			home = tickets[0]
		}
	case !d.migrating() && !home.ticket:
		home = nil
	case !d.migrating():
		if i := slices.IndexFunc(tickets, func(n *node) bool { return n != d.node && !n.notReady }); i >= 0 && d.current == home {
			next = tickets[i]
		}
	case !home.ticket && d.currentNext != nil && d.currentNext.notReady:
		// With the target not Ready, Longhorn detaches from under any guest there.
		// That is its own hazard, unless belay set it off knowingly.
		if p := w.guestOn(d.currentNext); p != nil && !home.releasedKnowingly {
			w.stop(p, "Longhorn takes its disk")
		}
		home, next = nil, nil
	case !home.ticket && next != nil && next == d.currentNext && d.availableOn(next):
		home, next = next, nil
	case next != nil && !next.ticket:
		next = nil
	}
	if home == d.node && next == d.next {
		return false
	}
	d.node, d.next = home, next
	return w.wroteVolume("nodeID %q, migrationNodeID %q", home, next)
}

func (w *world) answerTickets() bool {
	d, changed := &w.disk, false
	if !w.longhornRuns() {
		return false
	}
	for _, n := range w.nodes {
		satisfied := n.ticket && (n == d.current && d.node != nil || n == d.currentNext && d.availableOn(n))
		changed = changed || n.answered != n.ticket || n.satisfied != satisfied
		n.answered, n.satisfied = n.ticket, satisfied
	}
	return changed && w.wrote(&d.tickets, "tickets answered")
}

// syncVolume is the volume controller.
func (w *world) syncVolume() bool {
	d := &w.disk
	if !w.longhornRuns() {
		return false
	}
	main := d.engine(func(e *engine) bool { return e.active && !e.deleting() })
	second := d.engine(func(e *engine) bool { return !e.active && !e.deleting() })
	switch {
	case d.next != nil:
		return w.prepareTarget(second)
	case second != nil && second.node == d.node:
		main.active, second.active, d.current = false, true, d.node
		return w.markDeleted(&main.object, "the confirmation") && w.wroteVolume("switched to %s", d.node)
	case second != nil:
		return w.markDeleted(&second.object, "the rollback") && w.wroteVolume("rolled back")
	case d.currentNext != nil:
		d.currentNext = nil
		return w.wroteVolume("the migration is over")
	case main.node != nil && main.node != d.node:
		if !main.node.reachable() && !main.node.notReady {
			return false
		}
		main.node, main.running, d.current = nil, false, nil
		return w.wroteVolume("detached")
	case main.node != d.node:
		main.node = d.node
		return w.wroteVolume("attaching to %s", d.node)
	case main.running && d.current == nil:
		d.current = d.node
		return w.wroteVolume("attached to %s", d.node)
	}
	return false
}

// prepareTarget does nothing while the source is down.
func (w *world) prepareTarget(second *engine) bool {
	switch d := &w.disk; {
	case d.current == nil || d.current.notReady:
	case second != nil && second.node != d.next:
		return w.markDeleted(&second.object, "a change of target") && w.wroteVolume("starts again")
	case len(d.engines) == 1:
		d.engines = append(d.engines, w.createEngine(d.next, false))
		return w.wroteVolume("a second engine, on %s", d.next)
	case d.currentNext == nil:
		d.currentNext = d.next
		return w.wroteVolume("migrating to %s", d.next)
	}
	return false
}

// syncEngines lets a deleted engine on a dead node go only once that is noticed.
func (w *world) syncEngines() bool {
	for i, e := range w.disk.engines {
		switch {
		case e.node == nil || !w.longhornRuns():
		case e.deleting() && (e.node.reachable() || e.node.notReady):
			w.disk.engines = slices.Delete(w.disk.engines, i, i+1)
			return w.wroteVolume("the engine on %s has gone", e.node)
		case !e.deleting() && !e.running && e.node.reachable():
			e.running = true
			return w.wroteVolume("the engine on %s runs", e.node)
		}
	}
	return false
}
