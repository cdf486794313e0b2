package sim

import "time"

// eviction is how long pods tolerate an unreachable node.
const eviction = 300 * time.Second

// deletePod is graceful, but a pod that has no node or has stopped goes at once.
func (w *world) deletePod(p *pod, by string) bool {
	if p == nil || !w.markDeleted(&p.object, by) {
		return false
	}
	return p.node != nil && p.active() || w.remove(&p.object)
}

// schedule keeps a target away from its VMI's other launchers.
func (w *world) schedule() bool {
	p := w.findPod(func(p *pod) bool { return p.node == nil && !p.gone })
	if p == nil || w.stopped[scheduler] {
		return false
	}
	for i := range w.nodes {
		n := w.nodes[(w.choice+i)%len(w.nodes)]
		if !n.notReady && !n.tainted && w.findPod(func(other *pod) bool { return other.node == n && other.vmi == p.vmi && other.active() }) == nil {
			p.node = n
			return w.wrote(&p.object, "scheduled to %s", n)
		}
	}
	return false
}

// stop ends a launcher's process, and any guest in it.
func (w *world) stop(p *pod, why string) bool {
	p.running = false
	if p.vmi.guest == p {
		p.vmi.guest = nil
		why += ", and the guest with it"
	}
	return w.did("%s exits: %s", p.name, why)
}

func (w *world) kubelet(n *node) bool {
	if !n.reachable() || n.kubeletHung {
		return false
	}
	mounted := false
	for _, p := range w.pods {
		if p.node != n {
			continue
		}
		mounted = mounted || p.running || p.active()
		switch {
		case p.running && (p.deleting() || p.gone):
			return w.stop(p, "it was deleted")
		case p.running || p.gone:
		case p.active() && !p.started.IsZero():
			p.phase = failed
			return w.wrote(&p.object, "has stopped")
		case p.deleting():
			return w.remove(&p.object)
		case !p.active():
		case !n.inUse:
			n.inUse = true
			return w.wrote(&n.object, "the volume is in use")
		case n.attachment != nil && n.attachment.attached && !n.attachment.deleting() && w.disk.servedOn(n):
			p.phase, p.running, p.started = running, true, w.now
			return w.wrote(&p.object, "runs")
		}
	}
	if n.inUse && !mounted {
		n.inUse = false
		return w.wrote(&n.object, "the volume is unmounted")
	}
	return false
}

// monitorNode is the node lifecycle controller, and virt-handler's heartbeat.
func (w *world) monitorNode(n *node) bool {
	if n.notReady == n.reachable() {
		return w.setReady(n, n.reachable())
	}
	if beat := w.now.Add(n.skew); w.handlerRuns(n) && !w.owesReport(n) && beat.Sub(n.heartbeat).Abs() > time.Minute {
		n.heartbeat = beat
		return w.wrote(&n.object, "heartbeat")
	}
	if n.notReady && w.now.Sub(n.since) > eviction {
		return w.deletePod(w.findPod(func(p *pod) bool { return p.node == n && p.active() && !p.deleting() }), "eviction")
	}
	return false
}

// setReady changes all that follows a Node's readiness.
func (w *world) setReady(n *node, ready bool) bool {
	n.notReady, n.since, n.sinceVersion, n.tainted = !ready, w.now, w.serial+1, false
	n.longhorn.view, n.longhorn.raw, n.manager.view, n.manager.raw = nil, nil, nil, nil
	w.wroteVolume("sees the change on %s", n)
	return w.wrote(&n.object, "Ready is %t", ready)
}

// attachOrDetach waits for an unmount unless the node is out of service.
func (w *world) attachOrDetach(n *node) bool {
	wanted := w.findPod(func(p *pod) bool { return p.node == n && p.active() }) != nil
	switch {
	case w.stopped[attachDetach]:
	case n.lock != nil:
		return w.awaitLock(n, wanted)
	case wanted && n.attachment == nil:
		n.attachment = &attachment{object: w.create(attachmentName(n))}
		return w.did("attachment on %s: created", n)
	case !wanted && n.attachment != nil && (!n.inUse || n.tainted):
		return w.detach(n, "Kubernetes")
	}
	return false
}

func (w *world) detach(n *node, by string) bool {
	return w.markDeleted(&n.attachment.object, by+" from node "+n.name)
}

// failOver is what a failover does to a fenced node, in its order.
func (w *world) failOver(n *node) bool {
	switch p := w.findPod(func(p *pod) bool { return p.node == n && !p.gone }); {
	case !n.failingOver:
	case !n.notReady:
		return w.setReady(n, false)
	case !n.tainted:
		n.tainted = true
		return w.wrote(&n.object, "out of service")
	case p != nil:
		return w.remove(&p.object)
	case n.attachment != nil, w.stopped[longhornWebhook]:
	case n.ticket:
		return w.setTicket(n, false, "the failover")
	case w.disk.node == n && w.disk.next != nil && w.guestOn(w.disk.next) == nil:
		w.disk.node, w.disk.next = nil, nil
		return w.wroteVolume("faulted, as the instance manager on %s is failed", n)
	}
	return false
}
