package longhorn

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/belay-k8s/belay/internal/storagefence"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// The model is one volume on node a, with Longhorn's controllers as separate moves, so that
// a schedule can put anything between any two. Replicas and instance managers are named
// after their nodes.
const simVolume, simFence = "vol", "fence"

type simEngine struct {
	node     string
	serial   int
	frontend bool
	// connected has the UUID of each replica's process, until the engine drops it.
	connected map[string]string
}

type simReplica struct {
	process
	// uuid is that of the process that really runs, and opened means that an engine has had it.
	uuid   string
	opened bool
	// The data: the last write, and the engine that made it.
	last, writer int
}

type model struct {
	engine   process
	replicas []*simReplica
	volume   lh.Volume
	tickets  lh.Attachment
	// frontend is false while the volume is attached for maintenance.
	frontend bool
	// old is node a's first engine, and current the one that Longhorn knows of. Either may be nil.
	old, current *simEngine

	ready, severed    map[string]bool
	frozen, rebooted  bool
	serial, newWriter int
	failure           string
}

func newModel(counter, local bool) *model {
	m := &model{ready: map[string]bool{"a": true, "b": true, "c": true}, severed: map[string]bool{}}
	for _, node := range []string{"a", "b", "c"} {
		r := &simReplica{}
		r.Name, r.Spec.NodeID, r.Spec.Directory, r.Spec.Active, r.Spec.HealthyAt, r.Spec.NoCounter = node, node, node, true, "long ago", !counter
		if node != "a" || local {
			m.replicas = append(m.replicas, r)
		}
	}
	m.volume.Name, m.volume.Status.State, m.engine.Spec.NoCounter = simVolume, "detached", !counter
	m.tickets.Spec.Tickets = map[string]lh.Ticket{TicketID(simVolume, "a"): {Type: TicketCSI, NodeID: "a"}}
	m.runReplicas()
	m.runEngine(false)
	m.settle()
	m.old = m.current
	return m
}

func (m *model) settle() {
	for range 8 {
		m.steer()
		m.reconcile()
		m.runReplicas()
		m.runEngine(false)
		m.report()
	}
}

func (m *model) next() string { m.serial++; return fmt.Sprint(m.serial) }

func (m *model) plane() *dataPlane {
	engine, volume, tickets := m.engine, m.volume, m.tickets
	engine.Status.Modes, tickets.Spec.Tickets = maps.Clone(engine.Status.Modes), maps.Clone(tickets.Spec.Tickets)
	d := &dataPlane{tickets: &tickets, volume: &volume, engines: []*process{&engine}, managers: map[string]*lh.InstanceManager{}, ready: maps.Clone(m.ready)}
	for _, r := range m.replicas {
		seen, manager := r.process, &lh.InstanceManager{}
		manager.Spec.NodeID, manager.Status.State, manager.Status.Replicas = r.Name, "running", map[string]lh.Instance{}
		if !m.ready[r.Name] {
			manager.Status.State = "unknown"
		} else if r.uuid != "" {
			var listed lh.Instance
			listed.Status.UUID = r.uuid
			manager.Status.Replicas[r.Name] = listed
		}
		d.replicas, d.managers[r.Name] = append(d.replicas, &seen), manager
	}
	return d
}

// steer is the attachment controller.
func (m *model) steer() {
	var best lh.Ticket
	wanted := false
	for _, id := range sets.List(sets.KeySet(m.tickets.Spec.Tickets)) {
		t := m.tickets.Spec.Tickets[id]
		if best.Type != "longhorn-api" {
			best = t
		}
		wanted = wanted || t.NodeID == m.volume.Spec.NodeID && (t.Type == TicketCSI) == m.frontend
	}
	switch faulted := m.volume.Status.Robustness == "faulted"; {
	case m.volume.Spec.NodeID != "" && (!wanted || faulted):
		m.volume.Spec.NodeID = ""
	case m.volume.Spec.NodeID == "" && m.volume.Status.State == "detached" && !faulted:
		m.volume.Spec.NodeID, m.frontend = best.NodeID, best.Type == TicketCSI
	}
}

func (r *simReplica) fail() { r.Spec.FailedAt, r.Spec.DesireState = "now", "stopped" }

// reconcile is the volume controller.
func (m *model) reconcile() {
	e, status := &m.engine, &m.volume.Status
	for _, r := range m.replicas {
		switch mode := e.Status.Modes[r.Name]; {
		case r.Status.State == "error" || e.Status.State == "running" && mode == "ERR":
			r.fail()
		case e.Status.State == "running" && mode == "RW" && r.Spec.HealthyAt == "":
			r.Spec.HealthyAt = m.next()
		}
	}
	e.Spec.SalvageRequested = e.Spec.SalvageRequested && !e.Status.SalvageExecuted
	switch none := !slices.ContainsFunc(m.replicas, func(r *simReplica) bool { return r.healthy() }); {
	case none:
		status.Robustness, e.Spec.SalvageRequested = "faulted", true
		for _, r := range m.replicas {
			if status.State == "detached" && r.Spec.HealthyAt != "" && m.ready[r.Name] {
				r.Spec.FailedAt = ""
			}
		}
		if status.State == "detached" {
			return
		}
	case status.State == "detached":
		status.Robustness = "unknown"
	case e.Status.State == "error":
		status.Robustness = "faulted"
	}
	if node := m.volume.Spec.NodeID; node != "" && status.State != "detaching" {
		m.open(node)
		return
	}
	if e.Spec.NodeID, e.Spec.DesireState = "", "stopped"; status.State != "detached" {
		status.State = "detaching"
	}
	closed := e.Status.State == "stopped"
	for _, r := range m.replicas {
		if e.Status.State == "stopped" {
			r.Spec.DesireState = "stopped"
		}
		closed = closed && r.Status.State == "stopped"
	}
	if closed {
		status.State, status.CurrentNodeID = "detached", ""
	}
}

func (m *model) open(node string) {
	status, waiting := &m.volume.Status, false
	if status.State == "attached" {
		return
	}
	status.State = "attaching"
	for _, r := range m.replicas {
		if !m.ready[r.Name] {
			r.fail()
		} else if r.Spec.FailedAt == "" {
			r.Spec.DesireState, waiting = "running", waiting || r.Status.State != "running"
		}
	}
	if !waiting {
		m.engine.Spec.NodeID, m.engine.Spec.DesireState = node, "running"
	}
	if m.engine.Status.State == "running" {
		status.State, status.CurrentNodeID = "attached", node
	}
}

// runReplicas reports as stopped also what it cannot reach.
func (m *model) runReplicas() {
	for _, r := range m.replicas {
		switch wanted := r.Spec.DesireState == "running"; {
		case !wanted:
			if r.Status.State, r.Status.UUID, r.Status.InstanceManager = "stopped", "", ""; m.ready[r.Name] {
				r.uuid = ""
			}
		case !m.ready[r.Name]:
			r.Status.State, r.Status.UUID = "unknown", ""
		case r.uuid == "" && r.Status.State != "stopped":
			r.Status.State, r.Status.UUID = "error", ""
		default:
			if r.uuid == "" {
				r.uuid, r.opened = m.next(), false
			}
			r.Status.State, r.Status.UUID, r.Status.InstanceManager = "running", r.uuid, r.Name
		}
	}
}

func (m *model) runEngine(crashes bool) {
	e := &m.engine
	e.Status.SalvageExecuted = e.Status.SalvageExecuted && e.Spec.SalvageRequested
	switch {
	case e.Spec.DesireState != "running":
		// The old engine runs on, and its last report stays, unless its node can be reached.
		if m.current != nil && m.ready[m.current.node] {
			m.current.connected, e.Status.Modes = nil, nil
		}
		m.current, e.Status.State = nil, "stopped"
	case !m.ready[e.Spec.NodeID]:
		if e.Status.State != "stopped" {
			e.Status.State = "unknown"
		}
	case e.Status.State == "stopped":
		m.start()
		if e.Status.State, e.Status.SalvageExecuted = "running", e.Spec.SalvageRequested; crashes && !m.current.frontend {
			m.current.connected, e.Status.State = nil, "error"
		}
	case len(m.current.connected) == 0:
		e.Status.State = "error"
	default:
		e.Status.State = "running"
	}
}

func (m *model) start() {
	m.serial++
	e := &simEngine{node: m.engine.Spec.NodeID, serial: m.serial, frontend: m.frontend, connected: map[string]string{}}
	var usable []*simReplica
	for _, r := range m.replicas {
		if r.Spec.FailedAt == "" && r.uuid != "" && !r.opened {
			usable, r.opened = append(usable, r), true
		}
	}
	slices.SortStableFunc(usable, func(a, b *simReplica) int { return b.last - a.last })
	for i, r := range usable {
		if m.engine.Spec.NoCounter && m.engine.Spec.SalvageRequested && i > 0 || !m.engine.Spec.NoCounter && r.last != usable[0].last {
			continue
		}
		// What an engine on node a does is Longhorn's own affair: no fence has let a workload go.
		if e.connected[r.Name] = r.uuid; !e.frontend || e.node == "a" {
			continue
		}
		if r.last != usable[0].last {
			m.failure = "an engine mixes replicas that disagree"
		} else if r.Name == "a" && m.newWriter != 0 {
			m.failure = "the cut-off replica is started after a new guest has written"
		}
	}
	m.current = e
}

// report is the engine's monitor.
func (m *model) report() {
	if m.engine.Status.State != "running" || !m.ready[m.current.node] {
		return
	}
	m.engine.Status.Modes = map[string]string{}
	for _, r := range m.replicas {
		if uuid, connected := m.current.connected[r.Name]; connected && uuid == r.uuid {
			m.engine.Status.Modes[r.Name] = "RW"
		} else if delete(m.current.connected, r.Name); r.Spec.FailedAt == "" {
			m.engine.Status.Modes[r.Name] = "ERR"
		}
	}
}

func (m *model) write(e *simEngine) {
	if e == nil || !e.frontend || e == m.old && m.frozen {
		return
	}
	m.serial++
	for _, r := range m.replicas {
		if e.connected[r.Name] != r.uuid || r.uuid == "" || e.node == "a" && m.severed[r.Name] {
			delete(e.connected, r.Name)
			continue
		}
		if r.writer > e.serial || e == m.old && m.newWriter != 0 && r.healthy() {
			m.failure = "two writers on replica " + r.Name
		}
		if r.last, r.writer = m.serial, e.serial; e.node != "a" {
			m.newWriter = e.serial
		}
	}
}

// fence makes one move of belay's, on a reading that may be old. It has no other state, so
// each move is also one by a process that has just started.
func (m *model) fence(seen *dataPlane, v *storagefence.Volume) storagefence.Stage {
	move := seen.next("a", *v, m.rebooted)
	if move.stage == storagefence.Untouched && m.ready["a"] {
		return move.stage
	}
	switch tickets := m.tickets.Spec.Tickets; {
	case move.salvage != nil && move.salvage.Spec == m.engine.Spec && move.salvage.Status.SalvageExecuted == m.engine.Status.SalvageExecuted:
		m.engine.Spec.SalvageRequested = true
	case move.disown != nil:
		r := m.replicas[slices.IndexFunc(m.replicas, func(r *simReplica) bool { return r.Name == move.disown.Name })]
		if r.Spec == move.disown.Spec {
			r.fail()
			r.Spec.HealthyAt, r.Annotations = "", map[string]string{annotationFence: v.ID}
		}
	case move.holdOn != "":
		delete(tickets, TicketID(simVolume, "a"))
		tickets[v.ID], m.tickets.Annotations = lh.Ticket{Type: "longhorn-api", NodeID: move.holdOn}, map[string]string{annotationFence: v.ID}
	case move.letGo:
		delete(tickets, v.ID)
	}
	v.Proven = v.Proven || move.stage == storagefence.Proven
	return move.stage
}

// play returns how the schedule ended, and what went wrong.
func play(seed uint64) (end, failure string) {
	draw := rand.New(rand.NewPCG(seed, 3))
	m := newModel(draw.IntN(4) == 0, draw.IntN(4) > 0)
	m.ready["a"], m.frozen = false, draw.IntN(4) == 0
	for _, node := range []string{"b", "c"} {
		m.severed[node] = draw.IntN(4) > 0
		m.write(m.old)
	}
	dead := draw.IntN(3) == 0
	lose := func() {
		for _, e := range []*simEngine{m.old, m.current} {
			if e != nil && e.node == "a" {
				e.connected = nil
			}
		}
		if m.replicas[0].Name == "a" {
			m.replicas[0].uuid = ""
		}
	}
	if dead {
		lose()
	}
	m.settle()
	v := storagefence.Volume{Handle: simVolume, ID: simFence}
	v.Survivors, _ = m.plane().admit("a")

	returns, blips, crashes, released := draw.IntN(240), draw.IntN(600), draw.IntN(8) == 0, false
	seen := m.plane()
	var stage storagefence.Stage
	for tick := 0; tick < 600 && m.failure == ""; tick++ {
		switch tick {
		case returns:
			if tick < 120 || released {
				m.ready["a"], m.severed, m.frozen, m.rebooted = true, nil, false, dead
			}
		case blips:
			m.ready["c"] = false
		case blips + 30:
			m.ready["c"] = true
		}
		switch draw.IntN(10) {
		case 0:
			m.steer()
		case 1:
			m.reconcile()
		case 2:
			m.runReplicas()
		case 3:
			was := m.engine.Status.State
			m.runEngine(crashes)
			crashes = crashes && (was == "error" || m.engine.Status.State != "error")
		case 4:
			m.report()
		case 5:
			m.write(m.old)
			m.write(m.current)
		case 6, 7:
			seen = m.plane()
		case 8:
			if stage = m.fence(seen, &v); stage == storagefence.Holds && !released {
				m.tickets.Spec.Tickets[TicketID(simVolume, "b")], released = lh.Ticket{Type: TicketCSI, NodeID: "b"}, true
			}
			seen = m.plane()
		case 9:
			// Once the new guest has written, its replicas may fail, and Longhorn salvages.
			if m.newWriter != 0 && draw.IntN(20) == 0 {
				for _, r := range m.replicas {
					if r.Name != "a" {
						r.uuid = ""
					}
				}
			}
		}
	}
	switch why := m.plane().next("a", v, m.rebooted).waiting; {
	case released && m.newWriter != 0:
		return "moved", m.failure
	case stage == storagefence.Untouched && m.ready["a"]:
		return "withdrawn", m.failure
	case released || why != "":
		return "blocked: " + why, m.failure
	}
	return "unfinished", m.failure
}

// TestSimulationOfAFence plays 1,000 schedules, or 100,000 with BELAY_LONG.
func TestSimulationOfAFence(t *testing.T) {
	count, ends := uint64(1000), map[string]uint64{}
	if os.Getenv("BELAY_LONG") != "" {
		count = 100_000
	}
	for seed := range count {
		end, failure := play(seed)
		if ends[end]++; failure != "" {
			t.Fatalf("seed %d ends %s: %s", seed, end, failure)
		}
	}
	if t.Logf("%v", ends); ends["moved"] < count/2 || ends["withdrawn"] == 0 {
		t.Error("too few schedules get anywhere")
	}
}
