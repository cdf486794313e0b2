package sim

import (
	"time"

	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

const (
	// progressLimit is when a launcher gives up a copy that does not flow.
	progressLimit = 150 * time.Second
	// launcherLimit is how long one waits for a guest.
	launcherLimit = 280 * time.Second
	// exitLimit is how long one stays after its guest has left.
	exitLimit = 45 * time.Second
)

// stage is how far QEMU has really got, whatever the handlers have reported.
type stage int

const (
	copying stage = iota
	postCopy
	switched
	// broken covers every way in which a copy ends without success.
	broken
)

type transfer struct {
	*migration
	stage    stage
	aborting bool
	began    time.Time
	left     time.Time
}

func (w *world) handlerRuns(n *node) bool { return n != nil && n.reachable() && !n.handlerDown }

func (w *world) handlerWrites(n *node) bool { return w.handlerRuns(n) && !w.stopped[virtAPI] }

// handedOff returns the migration in the VMI's state, or nil.
func (w *world) handedOff() *migration {
	for _, m := range w.migrations {
		if w.vmi != nil && w.vmi.stateOf(m) != nil {
			return m
		}
	}
	return nil
}

// mayArriveIn is true also of a pod that has been deleted, until its kubelet acts.
func (w *world) mayArriveIn(p *pod) bool {
	d := &w.disk
	return p.runs() && d.servedOn(p.node) && d.availableOn(p.node) && (d.node == p.node || d.next == p.node)
}

// tendGuest boots the guest, and reports its end.
func (w *world) tendGuest() bool {
	v := w.vmi
	if v == nil || !w.handlerWrites(v.node) {
		return false
	}
	switch current := w.currentPod(v); {
	case final(v.phase):
		return current.runs() && w.stop(current, "its VMI has ended")
	case v.phase == running:
		return v.guest == nil && w.setPhase(failed)
	case !current.runs():
		return w.setPhase(failed)
	case w.mayArriveIn(current) && !current.deleting():
		v.guest = current
		return w.setPhase(running)
	}
	return false
}

// tendSource starts the copy before it says so, and is the one to report a failure.
func (w *world) tendSource() bool {
	m, v := w.handedOff(), w.vmi
	if m == nil || v.state.TargetPorts == nil || v.state.Failed || v.state.End != nil || final(v.phase) || !w.handlerRuns(m.source.node) {
		return false
	}
	t, state := v.transfer, v.state
	switch {
	case t == nil || t.migration != m:
		if v.guest != m.source {
			return false
		}
		v.transfer = &transfer{migration: m, began: w.now}
		return w.did("%s: the copy begins", m.name)
	case t.stage == copying && state.AbortRequested && !t.aborting:
		t.aborting = true
		return w.did("%s: the launcher is told to abort", m.name)
	case w.stopped[virtAPI]:
	case state.Start == nil:
		return w.editState("started", func(s *kubevirt.MigrationState) { s.Mode, s.Start = "PreCopy", w.stamp() })
	case t.stage == postCopy && !state.PostCopy():
		return w.editState("post-copy", func(s *kubevirt.MigrationState) { s.Mode = "PostCopy" })
	case t.stage == switched && w.Release == KubeVirt11:
		return w.editState("completed", func(s *kubevirt.MigrationState) { s.End, s.Completed = w.stamp(), true })
	case t.stage == broken:
		return w.editState("failed", func(s *kubevirt.MigrationState) {
			if s.End, s.Failed, s.Completed = w.stamp(), true, w.Release == KubeVirt11 || w.Release >= KubeVirt19; w.Release != KubeVirt11 {
				s.FailureReason = "Live migration failed"
			}
		})
	}
	return false
}

// tendTarget publishes the ports, reports the guest's arrival, and cleans up.
func (w *world) tendTarget() bool {
	m, v := w.handedOff(), w.vmi
	if m == nil || !m.target.running || !w.handlerWrites(m.target.node) {
		return false
	}
	t, state, arrived := v.transfer, v.state, v.node == m.target.node
	switch {
	case state.Failed:
		return !arrived && w.stop(m.target, "the migration failed")
	case final(v.phase):
	case state.TargetPorts == nil:
		return !w.bars(m) && w.editState("ports", func(s *kubevirt.MigrationState) { s.TargetPorts = map[string]int{"40001": 0} })
	case t == nil || t.migration != m || t.stage != switched || state.Start == nil:
	case !arrived && (w.Release != KubeVirt11 || state.Completed):
		v.node = m.target.node
		return w.editState("arrived", func(s *kubevirt.MigrationState) { s.End, s.TargetDomainReady = w.stamp(), w.stamp() })
	case arrived && !state.Completed:
		return w.editState("completed", func(s *kubevirt.MigrationState) { s.Completed = true })
	}
	return false
}

// liveTransfer returns the copy that is under way, or nil.
func (w *world) liveTransfer() *transfer {
	if w.vmi == nil || w.vmi.transfer == nil || w.vmi.transfer.stage > postCopy {
		return nil
	}
	return w.vmi.transfer
}

func (w *world) flows(t *transfer) bool {
	return w.handlerRuns(t.source.node) && w.handlerRuns(t.target.node)
}

// transfer is QEMU, which needs no API server. An abort can lose its race.
func (w *world) transfer() bool {
	t := w.liveTransfer()
	switch {
	case t == nil:
		return false
	case !t.source.running, !t.target.running && (t.stage == postCopy || t.target.node.reachable()):
		return w.breakTransfer("a side has stopped")
	case t.stage == copying && t.aborting && (w.choice%4 != 0 || w.stopped[network] || !w.flows(t) || !w.mayArriveIn(t.target)):
		return w.breakTransfer("it was aborted")
	case w.stopped[network]:
		return false
	case w.flows(t) && t.stage == postCopy:
		t.stage = switched
		return w.did("%s: the last page has arrived", t.name)
	case w.flows(t) && w.mayArriveIn(t.target):
		return w.switchOver(t, switched)
	}
	return t.stage == copying && w.now.Sub(t.began) > progressLimit && w.breakTransfer("it made no progress")
}

func (w *world) switchOver(t *transfer, to stage) bool {
	t.stage, t.moved, t.left, w.vmi.guest = to, true, w.now, t.target
	if t.target.doomed {
		w.violate("the guest arrived in %s, which belay had deleted", t.target.name)
	}
	return w.did("%s: the guest runs on %s (post-copy: %t)", t.name, t.target.node, to == postCopy)
}

// breakTransfer kills a guest whose memory is on both sides.
func (w *world) breakTransfer(why string) bool {
	t := w.liveTransfer()
	if t.stage == postCopy && t.target.running {
		w.stop(t.target, "its memory is lost")
	}
	t.stage = broken
	return w.did("%s: the copy ends, as %s", t.name, why)
}

// exitLaunchers ends those that have handed their guest over, or never got one.
func (w *world) exitLaunchers() bool {
	for _, p := range w.pods {
		v, t := p.vmi, p.vmi.transfer
		switch {
		case !p.running || v.guest == p:
		case t != nil && t.source == p && t.moved:
			if t.stage == broken || t.stage == switched && (final(v.phase) || v.node != p.node || w.now.Sub(t.left) > exitLimit) {
				return w.stop(p, "the guest has left")
			}
		case t != nil && t.target == p && t.stage == copying:
		case w.now.Sub(p.started) > launcherLimit:
			return w.stop(p, "it has no guest")
		}
	}
	return false
}

// owesReport reports whether the node's guest has left in a migration that was closed as
// failed, and its launcher there still shows as running.
func (w *world) owesReport(n *node) bool {
	v := w.vmi
	return v != nil && v.phase == running && v.node == n && v.guest != w.currentPod(v) && w.currentPod(v).active() && v.state != nil && v.state.Failed
}
