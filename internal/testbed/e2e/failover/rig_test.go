package failover_test

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/fencing/redfish"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestMain(m *testing.M) {
	testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt", "longhorn", "harvester"}})
}

const (
	heartbeat     = time.Second
	lookAfter     = 5 * heartbeat / 2
	lockNamespace = "medik8s-leases"
)

// roles are those of a controller that fences through Redfish.
var roles = []string{"failover", "fencer-power"}

// rig is a cell whose machines have BMCs, which have read on. The cell checks after
// every write that no disk has two writers, and that belay deletes no pod whose guest runs.
type rig struct {
	*testbed.Cell
	t   testing.TB
	ctx context.Context
	// victim is the node that the workloads start on.
	victim string
	bmcs   map[string]*bmc.BMC
	// tokens and store are an operator's.
	tokens *cancellation.Manager
	store  *fencing.Store

	kv    *kubevirt.KubeVirt
	lh    *longhorn.Longhorn
	vm    *kubevirt.VM
	disks []longhorn.Disk
	// data is the StatefulSet's claim.
	data testbed.Claim
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	return rigOn(t, testbed.CellOptions{})
}

func rigOn(t testing.TB, opts testbed.CellOptions) *rig {
	opts.Heartbeat = cmp.Or(opts.Heartbeat, heartbeat)
	cell := testbed.NewCell(t, opts)
	r := &rig{Cell: cell, t: t, ctx: cell.Context(), victim: cell.Nodes[0], bmcs: map[string]*bmc.BMC{}}
	operator := belay.Host{Client: cell.Dynamic, Name: "operator"}
	r.tokens = must(cancellation.NewManager(operator, cancellation.Options{Namespace: r.TokenNamespace}))(r)
	r.store = must(fencing.NewStore(operator, fencing.StoreOptions{Namespace: r.EvidenceNamespace}))(r)
	for _, node := range r.Nodes {
		r.bmcs[node] = r.startBMC(node)
	}
	// Every BMC has the same account and certificate.
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "bmc"}, Data: r.bmcs[r.victim].SecretData()}
	must(r.Kube.CoreV1().Secrets(r.EvidenceNamespace).Create(r.ctx, secret, metav1.CreateOptions{}))(r)
	r.Must(longhorn.InstallElsewhere(r.World))
	r.earnBelief(readOnly)
	return r
}

func must[T any](value T, err error) func(*rig) T {
	return func(r *rig) T {
		r.t.Helper()
		r.Must(err)
		return value
	}
}

func (r *rig) startBMC(node string) *bmc.BMC {
	machine := r.Machine(node)
	b := bmc.Start(machine, bmc.Options{UUID: machine.SystemUUID()})
	r.OnClose(b.Close)
	return b
}

// config is what differs between the tests' controllers. By default the one
// fencer is Redfish.
type config struct {
	failover.Options
	store fencing.StoreOptions
}

var (
	readOnly = config{}
	powerOff = config{Options: failover.Options{PowerOff: true, LeaveOff: true}}
	recycle  = config{Options: failover.Options{PowerOff: true}}
)

func (r *rig) redfish(host belay.Host) (fencing.Fencer, error) {
	endpoints := map[string]redfish.BMC{}
	for node, b := range r.bmcs {
		endpoints[node] = redfish.BMC{Endpoint: b.URL(), Secret: types.NamespacedName{Namespace: r.EvidenceNamespace, Name: "bmc"}}
	}
	return redfish.New(host, endpoints, redfish.Options{})
}

// build confines a controller to the cell.
func (r *rig) build(host belay.Host, c config) (*failover.Controller, error) {
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: r.TokenNamespace})
	if err != nil {
		return nil, err
	}
	c.store.Namespace = r.EvidenceNamespace
	store, err := fencing.NewStore(host, c.store)
	if err != nil {
		return nil, err
	}
	if c.Fencers == nil {
		fencer, err := r.redfish(host)
		if err != nil {
			return nil, err
		}
		c.Fencers = []failover.Stage{{Fencer: fencer}}
	}
	c.NodeSelector = strings.TrimSuffix(standin.CellLabel+"="+r.Name+","+c.NodeSelector, ",")
	c.Self = cmp.Or(c.Self, failover.OutsideCluster)
	c.LookAfter, c.UnreadyGrace = cmp.Or(c.LookAfter, lookAfter), cmp.Or(c.UnreadyGrace, lookAfter)
	return failover.New(host, tokens, store, c.Options)
}

// earnBelief has an earlier process read each node's sources while it lives.
func (r *rig) earnBelief(c config) {
	r.t.Helper()
	earlier := must(r.build(belay.Host{Client: r.Dynamic, Name: "earlier"}, c))(r)
	for _, node := range r.Nodes {
		must(earlier.Step(r.ctx, node))(r)
	}
	if !r.HasReadOn(r.victim) {
		r.t.Fatal("no source has read on")
	}
}

// process is one controller, with exactly its roles.
type process struct {
	*failover.Controller
	rig    *rig
	client *testbed.Client
	stop   func()

	mu sync.Mutex
	// events holds the last message of each reason.
	events map[string]string
}

func (r *rig) process(c config, extraRoles ...string) *process {
	p := &process{rig: r, client: r.Client(append(extraRoles, roles...)...), events: map[string]string{}}
	host := p.client.Host()
	host.Events = p
	p.Controller = must(r.build(host, c))(r)
	return p
}

func (r *rig) run(c config, extraRoles ...string) *process {
	return r.process(c, extraRoles...).start()
}

func (p *process) start() *process {
	p.stop = p.rig.background(p.Run)
	return p
}

func (r *rig) background(loop func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(r.ctx)
	var running sync.WaitGroup
	running.Go(func() {
		if err := loop(ctx); err != nil && ctx.Err() == nil {
			r.t.Errorf("Run: %v", err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	r.t.Cleanup(stop)
	return stop
}

func (p *process) Event(object runtime.Object, _, reason, message string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.events[nameOf(object)+" "+reason] = message
}

func nameOf(object runtime.Object) string {
	if reference, ok := object.(*corev1.ObjectReference); ok {
		return reference.Name
	}
	return object.(metav1.Object).GetName()
}

// awaitEvent returns the message of an Event about an object. A blocker leaves
// one under its reason.
func (p *process) awaitEvent(name string, reason belay.Reason) (message string) {
	p.rig.t.Helper()
	p.rig.Eventually(fmt.Sprintf("the Event %s about %s", reason, name), func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if message = p.events[name+" "+string(reason)]; message == "" {
			return fmt.Errorf("there are only %q", p.events)
		}
		return nil
	})
	return message
}

func (p *process) awaitBlocker(reason belay.Reason) string {
	p.rig.t.Helper()
	return p.awaitEvent(p.rig.victim, reason)
}
