package sim

import (
	"cmp"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// pendingLimit is when virt-controller gives up on a target pod.
const pendingLimit = 900 * time.Second

func (w *world) controllerRuns() bool { return !w.stopped[virtController] && !w.stopped[virtAPI] }

func (w *world) stamp() *metav1.Time { return &metav1.Time{Time: w.now} }

// stateOf is nil before the handoff, and once a successor has overwritten it.
func (v *vmi) stateOf(m *migration) *kubevirt.MigrationState {
	if v.state == nil || v.state.MigrationUID != m.uid {
		return nil
	}
	return v.state
}

// editState leaves alone the copy that earlier readers hold.
func (w *world) editState(what string, edit func(*kubevirt.MigrationState)) bool {
	state := *w.vmi.state
	edit(&state)
	w.vmi.state = &state
	return w.wrote(&w.vmi.object, what)
}

// currentPod is the latest launcher on the node that the VMI names.
func (w *world) currentPod(v *vmi) (current *pod) {
	for _, p := range w.pods {
		if p.vmi == v && !p.gone && (v.node == nil || p.node == v.node) {
			current = p
		}
	}
	return current
}

func (w *world) syncMigrations() bool {
	return w.controllerRuns() && slices.ContainsFunc(w.migrations, func(m *migration) bool { return !m.gone && w.syncMigration(m) })
}

// syncMigration goes by the VMI's name, and never looks at a node's health.
func (w *world) syncMigration(m *migration) bool {
	v := w.vmi
	switch {
	case m.decided != nil:
		m.decided()
		m.decided = nil
		return true
	case m.released && m.deleting():
		return w.remove(&m.object)
	case v == nil:
		// Upstream leaves the finalizer here.
		return w.markDeleted(&m.object, "virt-controller")
	case !v.deleting() && w.drive(m, v):
		return true
	case m.released:
		return false
	case m.final():
		if m.released, m.state = true, v.stateOf(m); w.Release == KubeVirt11 {
			m.state = v.state
		}
		return w.wrote(&m.object, "released")
	}
	phase := nextPhase(m, v)
	if phase == m.phase {
		return false
	}
	m.phase = phase
	return w.wrote(&m.object, "%s", phase)
}

// drive makes the writes that the phase calls for. It decides on those that move
// the migration on a step before it makes them, as a reader of a cache does.
func (w *world) drive(m *migration, v *vmi) bool {
	switch state, source := v.stateOf(m), w.currentPod(v); {
	case m.phase == "" || m.phase == kubevirt.PhaseSucceeded:
	case m.phase == kubevirt.PhaseRunning:
		return m.deleting() && state != nil && !state.AbortRequested && !state.Completed &&
			w.editState("abort requested", func(s *kubevirt.MigrationState) { s.AbortRequested = true })
	case m.phase == kubevirt.PhasePreparingTarget || m.phase == kubevirt.PhaseTargetReady || m.phase == kubevirt.PhaseFailed:
		return state != nil && w.closesAlone(m, state) && w.editState("closed", func(s *kubevirt.MigrationState) {
			if s.Start, s.End, s.Failed, s.Completed = cmp.Or(s.Start, w.stamp()), cmp.Or(s.End, w.stamp()), true, true; w.Release >= KubeVirt19 {
				s.FailureReason = "Target pod is down"
			}
			if m.moved {
				w.saw("a failure after the switch")
			}
		})
	case state != nil:
	case m.deleting(), m.target != nil && m.target.phase == pending && w.now.Sub(m.target.created) > pendingLimit:
		return w.deletePod(m.target, "virt-controller")
	case m.target == nil && v.phase == running && source != nil && w.findPod(func(p *pod) bool { return p.vmi == v && p != source && p.active() }) == nil:
		m.decided = func() {
			m.vmi, m.source, m.target = v, source, w.createPod(v, m)
			w.did("%s: creates %s", m.name, m.target.name)
		}
		return true
	case m.phase == kubevirt.PhaseScheduled && m.vmi == v && m.target.active() && !final(v.phase):
		m.decided = func() {
			v.state = &kubevirt.MigrationState{MigrationUID: m.uid, SourceNode: v.node.name, TargetNode: m.target.node.name}
			if w.Release != KubeVirt11 {
				v.state.SourcePod = m.source.name
			}
			w.wrote(&v.object, "handed off to %s", m.name)
		}
		return true
	}
	return false
}

// closesAlone reports whether virt-controller records the failure without a handler.
// Until 1.8.3 it did so only before the ports.
func (w *world) closesAlone(m *migration, state *kubevirt.MigrationState) bool {
	over, down := m.phase == kubevirt.PhaseFailed, !m.target.active()
	switch {
	case state.Failed:
		return false
	case w.Release >= KubeVirt19:
		return over || down && state.Start == nil
	case w.Release >= KubeVirt18 && over:
		return state.End == nil
	}
	return down && state.TargetPorts == nil
}

func nextPhase(m *migration, v *vmi) kubevirt.Phase {
	state := v.stateOf(m)
	handedOff := m.phase == kubevirt.PhasePreparingTarget || m.phase == kubevirt.PhaseTargetReady || m.phase == kubevirt.PhaseRunning
	switch {
	case final(v.phase), state == nil && (m.deleting() || handedOff), m.target != nil && !m.target.active(), m.hotplugDown, state != nil && state.Failed:
		return kubevirt.PhaseFailed
	case m.phase == "":
		return kubevirt.PhasePending
	case m.phase == kubevirt.PhasePending && m.target != nil:
		return kubevirt.PhaseScheduling
	case m.phase == kubevirt.PhaseScheduling && m.target.phase == running:
		return kubevirt.PhaseScheduled
	case m.phase == kubevirt.PhaseScheduled && state != nil:
		return kubevirt.PhasePreparingTarget
	case m.phase == kubevirt.PhasePreparingTarget && state.TargetPorts != nil:
		return kubevirt.PhaseTargetReady
	case m.phase == kubevirt.PhaseTargetReady && state.Start != nil:
		return kubevirt.PhaseRunning
	case m.phase == kubevirt.PhaseRunning && state.Completed:
		return kubevirt.PhaseSucceeded
	}
	return m.phase
}

func (w *world) setPhase(phase string) bool {
	w.vmi.phase = phase
	return w.wrote(&w.vmi.object, "%s", phase)
}

func (w *world) syncVMI() bool {
	v := w.vmi
	if v == nil || !w.controllerRuns() {
		return false
	}
	if v.deleting() && w.deletePod(w.findPod(func(p *pod) bool { return p.vmi == v && !p.gone && !p.deleting() }), "virt-controller") {
		return true
	}
	switch current := w.currentPod(v); {
	case final(v.phase):
		if !v.deleting() || w.findPod(func(p *pod) bool { return p.vmi == v && !p.gone }) != nil {
			return false
		}
		w.vmi = nil
		return w.remove(&v.object)
	case v.phase == pending && !v.deleting():
		w.createPod(v, nil)
		return w.setPhase(scheduling)
	case v.node == nil && !current.active():
		return w.setPhase(failed)
	case v.node == nil && current.phase == running:
		v.node = current.node
		return w.setPhase("Scheduled")
	// KubeVirt 1.1 leaves a vanished launcher to the handler, or to its silence.
	case v.node != nil && (current == nil && w.Release != KubeVirt11 || !current.active() && v.node.notReady):
		return w.setPhase(failed)
	}
	return false
}

// syncVM starts the VM again under the same name, if its run strategy says so.
func (w *world) syncVM() bool {
	switch {
	case !w.Restarts || !w.controllerRuns():
		return false
	case w.vmi == nil:
		w.now = w.now.Add(time.Second)
		w.vmi = &vmi{object: w.create(VM), phase: pending}
		return w.did("%s: a new VMI", VM)
	}
	return final(w.vmi.phase) && w.markDeleted(&w.vmi.object, "the VM's controller")
}
