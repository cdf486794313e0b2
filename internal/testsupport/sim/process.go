package sim

import (
	"context"
	"io"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/leases"
)

// Environment is all that one process of the code under test is given.
type Environment struct {
	Setup Setup
	// Index is its place among the Setup's processes.
	Index int
	// Host has a clock that may be minutes off, and Caches that are never stale.
	Host     belay.Host
	Leases   leases.Client
	Evidence fencing.Reader
}

// Look is a call to look at one migration.
type Look struct {
	Name string
	UID  types.UID
	// ViaVMI means that only the VMI's state names it.
	ViaVMI bool
	// Abort is a caller's request.
	Abort bool
}

// Program starts a process, and returns the function that takes one step.
type Program func(Environment) func(context.Context, Look) error

// freshness is the time that a step is given.
const freshness = 10 * time.Second

// process is one controller, from its start to its death.
type process struct {
	w    *world
	name string
	skew time.Duration
	step func(context.Context, Look) error
	dead bool

	// The step that is under way. Its subject is nil between steps.
	subject *migration
	event   Event
	began   time.Time
	// beganAt is the cluster's version then.
	beganAt, requests, writes int
	// probed means that its last probe found the bar's policy in force, and misled that it has gone since.
	probed, misled bool
	ctx            context.Context
	end            context.CancelFunc
}

var cached = []string{
	nodes, pods, attachments, claims, persistentVolumes, vms, vmis, migrations, volumes, tickets, engines, replicas, longhornNodes,
}

func (w *world) start(program Program, index int) *process {
	p := &process{w: w, name: "belay-" + string(rune('0'+index)), skew: w.Skew * time.Duration(1-index)}
	host := belay.Host{Name: p.name, Client: client{p}, Clock: localClock{p: p}, Caches: make(map[schema.GroupResource]belay.Cache, len(cached))}
	for _, resource := range cached {
		host.Caches[schema.ParseGroupResource(resource)] = cache{p, resource}
	}
	p.step = program(Environment{Setup: w.Setup, Index: index, Host: host, Leases: leaseClient{p: p}, Evidence: p})
	return p
}

// look has a process take a step, if anything would lead it to that migration.
func (w *world) look(index int, m *migration, event Event) {
	token := w.tokens.of(m)
	named := token != nil || !m.gone || m.target != nil && !m.target.gone
	if token != nil && token.Annotations[keyOutcome] != "" || !named && w.handedOff() != m {
		return
	}
	if p := w.processes[index]; p == nil || p.dead {
		w.processes[index] = w.start(w.program, index)
	}
	p := w.processes[index]
	if p.subject != nil {
		return
	}
	p.subject, p.event, p.began, p.beganAt, p.requests, p.writes = m, event, w.now, w.serial, 0, 0
	p.probed = false
	p.ctx, p.end = context.WithCancel(context.Background())
	defer p.end()
	w.did("%s looks at %s (%s)", p.name, m.name, m.uid)
	name := m.name
	if token != nil {
		name = *token.Spec.HolderIdentity
	}
	err := p.step(p.ctx, Look{Name: name, UID: m.uid, ViaVMI: !named, Abort: named && event.Kind == Abort})
	if err != nil {
		w.did("%s: %v", p.name, err)
	}
	w.result.Steps++
	p.subject = nil
	w.landLateWrite()
}

// request lets the schedule run ahead of one request, as the step's event says.
func (p *process) request() error {
	p.requests++
	switch e := p.event; {
	case e.Kind == StepStalling && p.requests == int(e.B):
		p.w.did("%s stalls before request %d", p.name, e.B)
		p.w.play(int(e.C))
	case e.Kind == StepSlowly && p.requests >= int(e.B) && p.requests < int(e.B+e.C):
		p.w.play(1)
	}
	return p.alive()
}

func (p *process) alive() error {
	if p.dead || p.w.now.Sub(p.began) > freshness {
		p.end()
	}
	return p.ctx.Err()
}

func (p *process) write(apply func() error) error {
	p.writes++
	strikes := func(kind Kind) bool { return p.event.Kind == kind && p.writes == 1+int(p.event.B)%4 }
	if err := p.request(); err != nil {
		return err
	}
	if strikes(StepDying) && p.event.C%2 == 0 {
		p.dead = p.w.did("%s dies before a write", p.name)
		return p.alive()
	}
	err := apply()
	if strikes(StepDying) {
		p.dead = p.w.did("%s dies after a write", p.name)
		return p.alive()
	}
	if strikes(StepLosingReply) {
		p.w.did("%s loses the reply", p.name)
		return io.ErrUnexpectedEOF
	}
	return err
}

// destructiveWrite is a write that only a read of other objects justifies, so that
// all that happens while it is on its way is a gap that no precondition closes.
func (p *process) destructiveWrite(apply func() error) error {
	w := p.w
	if p.event.Kind == StepWritingLate {
		w.did("a write of %s is delayed", p.name)
		w.play(int(p.event.C))
	}
	return p.write(apply)
}

// Evidence implements fencing.Reader.
func (p *process) Evidence(_ context.Context, name string) (*fencing.Evidence, error) {
	if err := p.request(); err != nil {
		return nil, err
	}
	if n := p.w.nodeNamed(name); n == nil || !n.fenced {
		return nil, nil
	}
	return &fencing.Evidence{Node: name, Strength: fencing.Observed, State: fencing.Off, Time: p.w.now}, nil
}

func (w *world) nodeNamed(name string) *node {
	for _, n := range w.nodes {
		if n.name == name {
			return n
		}
	}
	return nil
}

// localClock follows the model's. A pause before a retry takes none of its time.
type localClock struct {
	clock.RealClock
	p *process
}

func (c localClock) Now() time.Time                     { return c.p.w.now.Add(c.p.skew) }
func (c localClock) Since(t time.Time) time.Duration    { return c.Now().Sub(t) }
func (c localClock) NewTimer(time.Duration) clock.Timer { return c.RealClock.NewTimer(0) }
