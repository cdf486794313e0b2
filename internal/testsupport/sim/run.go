package sim

import (
	"slices"
	"strconv"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
)

// Result is how a run went.
type Result struct {
	// Violation is the first rule that was broken, or "". Rule is the same without
	// its particulars.
	Violation, Rule string
	// Seen names the outcomes, lasting blockers and destructive writes that there were.
	Seen []string
	// Steps is how many the program took.
	Steps int
	// Trace has a line for each change. Only Replay keeps it.
	Trace []string
}

// Run plays the schedule, ends its faults, and checks what the tokens then say.
func Run(s Schedule, program Program) Result { return run(s, program, false) }

// Replay is Run with a trace.
func Replay(s Schedule, program Program) Result { return run(s, program, true) }

func run(s Schedule, program Program, tracing bool) Result {
	w := newWorld(s.Setup)
	w.events, w.program, w.processes, w.tracing = s.Events, program, make([]*process, s.Setup.Processes), tracing
	w.play(len(w.events))
	w.did("the faults stop")
	w.heal()
	w.checkEnd()
	w.checkBarLifted()
	w.checkHoldsReleased()
	return w.result
}

// play makes the next events happen. One may be a step, within which it is called again.
func (w *world) play(events int) {
	for ; events > 0 && len(w.events) > 0 && w.result.Violation == ""; events-- {
		e := w.events[0]
		w.events, w.choice = w.events[1:], int(e.B)
		switch {
		case e.Kind == Move:
			for i := range int(e.C) {
				if !w.move(int(e.A) * (i + 1)) {
					break
				}
			}
		case e.Kind == Wait:
			w.wait(time.Duration([]int{1, 3, 12, 40, 120, 400}[e.A%6]) * time.Second)
		case e.Kind == TogglePolicy:
			w.togglePolicy(e)
		case e.Kind == Lag:
			w.lag(e)
		case e.Kind == HandOff:
			w.handOff()
		case e.Kind == Migrate:
			w.migrate(e.A%2 == 0)
		case e.Kind >= PowerOff && e.Kind <= Recover:
			w.disturbMachines(e)
		case len(w.migrations) > 0:
			// Most events concern the latest migration.
			w.disturbMigration(e, w.migrations[max(0, len(w.migrations)-1-max(0, int(e.A%8)-4))])
		}
		w.checkGuests()
	}
}

func (w *world) wait(d time.Duration) {
	w.now = w.now.Add(d)
	w.did("%s pass", d)
}

const mostMigrations = 4

// migrate is refused, as by virt-api, while another is unfinished.
func (w *world) migrate(reuseName bool) {
	name := "m"
	for _, m := range w.migrations {
		if !m.gone && !m.final() {
			return
		}
		reuseName = reuseName && (m.gone || m.name != name)
	}
	if w.vmi == nil || w.vmi.phase != running || w.stopped[virtAPI] || len(w.migrations) == mostMigrations {
		return
	}
	if !reuseName {
		name += strconv.Itoa(len(w.migrations))
	}
	m := &migration{object: w.create(name), vmi: w.vmi}
	w.migrations = append(w.migrations, m)
	w.did("%s (%s): created", name, m.uid)
}

func (w *world) disturbMigration(e Event, m *migration) {
	t := w.liveTransfer()
	switch e.Kind {
	case Annotate:
		if !m.gone && m.annotations == nil && !w.stopped[virtAPI] {
			m.annotations = map[string]string{cancellation.AnnotationAbort: "please"}
			w.wrote(&m.object, "annotated")
		}
	case DeleteMigration:
		w.markDeleted(&m.object, "hand")
	case BackdateToken:
		w.tokens.edit(m, func(l *coordinationv1.Lease) { l.Spec.AcquireTime = &metav1.MicroTime{Time: m.created.Add(-time.Hour)} })
	case DeleteToken:
		w.tokens.edit(m, func(l *coordinationv1.Lease) { l.DeletionTimestamp = w.stamp() })
	case StripToken:
		w.tokens.edit(m, func(l *coordinationv1.Lease) { l.DeletionTimestamp, l.Finalizers = w.stamp(), nil })
	case SwapFacts:
		w.tokens.edit(m, func(l *coordinationv1.Lease) {
			l.Annotations[factSource], l.Annotations[factTarget], w.forged = l.Annotations[factTarget], l.Annotations[factSource], true
		})
	case StripMigration:
		if !m.gone && m.deleting() && m.decided == nil && !w.stopped[virtAPI] {
			w.did("%s: its finalizer is stripped", m.name)
			w.remove(&m.object)
		}
	case StripAttachment:
		for _, n := range w.nodes {
			if n.attachment != nil && n.attachment.deleting() {
				n.attachment = nil
				w.did("attachment on %s: its finalizer is stripped", n)
			}
		}
	case PostCopy:
		if t != nil && t.stage == copying && !t.aborting && w.flows(t) && t.source.running && w.mayArriveIn(t.target) {
			w.switchOver(t, postCopy)
		}
	case BreakCopy:
		if t != nil {
			w.breakTransfer("the connection broke")
		}
	case CrashGuest:
		if w.vmi != nil && w.vmi.guest != nil {
			w.stop(w.vmi.guest, "it crashed")
		}
	case DeleteVMI:
		if w.vmi != nil {
			w.markDeleted(&w.vmi.object, "hand")
		}
	case EvictHotplugPod:
		if m.target.runs() && !m.final() {
			m.hotplugDown = w.did("%s: its target's hotplug pod is evicted", m.name)
		}
	case DeleteTarget:
		w.deletePod(m.target, "hand")
	default:
		w.look(int(e.A/8)%len(w.processes), m, e)
	}
}

func (w *world) disturbMachines(e Event) {
	n := w.nodes[int(e.A)%len(w.nodes)]
	// One node always stays, for Longhorn and the control plane.
	mayFail := !n.reachable() || !slices.ContainsFunc(w.nodes, func(other *node) bool { return !other.reachable() }) ||
		e.B%4 == 0 && slices.ContainsFunc(w.nodes, func(other *node) bool { return other != n && other.reachable() })
	switch e.Kind {
	case PowerOff:
		if mayFail {
			w.powerOff(n)
		}
	case CutOff:
		if mayFail && !n.off {
			n.cutOff = w.did("%s is cut off", n)
		}
	case Fence, FailOver:
		if !n.reachable() {
			w.fence(n, e.Kind == FailOver)
		}
	case Return:
		w.bringBack(n)
	case SkewNode:
		n.skew = time.Duration(int(e.B)-12) * time.Minute
		w.did("the clock of %s is off by %s", n, n.skew)
	case Toggle:
		c := component(e.A) % components
		w.stopped[c] = !w.stopped[c]
		w.did("%s: stopped is %t", componentNames[c], w.stopped[c])
	case ToggleHandler:
		n.handlerDown = !n.handlerDown
		w.did("virt-handler on %s: stopped is %t", n, n.handlerDown)
	case ToggleKubelet:
		n.kubeletHung = !n.kubeletHung
		w.did("kubelet on %s: hung is %t", n, n.kubeletHung)
	default:
		w.restartComponents()
	}
}

func (w *world) restartComponents() {
	w.stopped = [components]bool{}
	for _, n := range w.nodes {
		n.handlerDown, n.kubeletHung = false, false
	}
	w.did("every component runs")
}

func (w *world) powerOff(n *node) {
	if n.off {
		return
	}
	n.off = w.did("%s is off", n)
	for _, p := range w.pods {
		if p.node == n && p.running {
			w.stop(p, "its node is off")
		}
	}
	for _, e := range w.disk.engines {
		e.running = e.running && e.node != n
	}
}

func (w *world) fence(n *node, failOver bool) {
	w.powerOff(n)
	n.fenced, n.failingOver = true, n.failingOver || failOver
	w.did("%s is fenced (with a failover: %t)", n, n.failingOver)
}

// bringBack voids any evidence. A boot outlasts a step.
func (w *world) bringBack(n *node) {
	if n.reachable() {
		return
	}
	if n.off {
		w.wait(time.Minute)
	}
	n.off, n.cutOff, n.fenced, n.failingOver = false, false, false, false
	w.wroteVolume("sees %s again", n)
	w.did("%s is back", n)
}

// heal ends the faults, and then runs the cluster and the processes until nothing
// changes however long they wait.
func (w *world) heal() {
	w.restartComponents()
	clear(w.mirror)
	for _, n := range w.nodes {
		switch {
		case n.reachable(), w.Ending == StaysDown:
		case w.Ending == Returns:
			w.bringBack(n)
		default:
			w.fence(n, w.Ending == IsFailedOver)
		}
	}
	const mostRounds, mostMoves = 100, 1000
	waits := []time.Duration{time.Minute, 6 * time.Minute, 16 * time.Minute}
	for round, idle := 0, 0; w.result.Violation == ""; round++ {
		changes := w.changes()
		for moves := 0; w.move(w.serial); moves++ {
			if w.choice++; moves > mostMoves {
				w.violate("the model does not come to rest")
				return
			}
		}
		for _, m := range w.migrations {
			for index := range w.processes {
				w.look(index, m, Event{Kind: Step})
			}
		}
		switch {
		case round > mostRounds:
			w.violate("the program does not come to rest")
		case w.changes() != changes:
			idle = 0
		case idle == len(waits):
			return
		default:
			w.wait(waits[idle])
			idle++
		}
	}
}

// changes grows with every change but a heartbeat's or a renewal's.
func (w *world) changes() int {
	sum := w.disk.version + w.disk.tickets.version + len(w.result.Seen)
	for _, p := range w.pods {
		sum += p.version
	}
	for _, m := range w.migrations {
		sum += m.version
	}
	if w.vmi != nil {
		sum += w.vmi.version
	}
	return sum
}
