package evacuation_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/maintenance"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	harvester "github.com/belay-k8s/belay/internal/testbed/standin/maintenance"
)

var (
	maintenanceRoles = append([]string{"maintenance"}, roles...)
	// evictOnce has Harvester's drain run, and evict nothing a second time.
	evictOnce = harvester.Options{Retry: time.Hour}
)

// maintained is a rig with Harvester's maintenance mode.
type maintained struct {
	*rig
	harvester *harvester.Harvester
	// Both run no loop. For patient, Harvester's drain is never quiet for long enough, and
	// for hasty at once, so that no test depends on the machine's speed.
	patient, hasty *operation.Controller
	client         *testbed.Client
}

func (r *rig) withHarvester(opts harvester.Options) *maintained {
	r.Must(r.kv.ServeSubresources(r.ctx))
	m := &maintained{rig: r, harvester: must(harvester.Start(r.World, opts))(r), client: r.Client(maintenanceRoles...)}
	m.patient = m.controller(m.client.Host(), maintenance.Options{Quiet: time.Hour})
	m.hasty = m.controller(m.client.Host(), maintenance.Options{Quiet: time.Nanosecond})
	return m
}

func newMaintained(t *testing.T, opts harvester.Options) *maintained {
	return newRig(t, kubevirt.Options{}).withHarvester(opts)
}

func (m *maintained) scoped(opts maintenance.Options) maintenance.Options {
	opts.NodeSelector, opts.Namespace, opts.KubeVirtNamespace = standin.CellLabel+"="+m.Name, m.Namespace, m.TokenNamespace
	return opts
}

func (m *maintained) controller(host belay.Host, opts maintenance.Options) *operation.Controller {
	tokens := must(cancellation.NewManager(host, cancellation.Options{Namespace: m.TokenNamespace}))(m.rig)
	return must(maintenance.New(host, tokens, m.scoped(opts)))(m.rig)
}

// serveMaintenance is one life of a controller.
func (m *maintained) serveMaintenance(ctx context.Context, host belay.Host, opts maintenance.Options) error {
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: m.TokenNamespace})
	if err != nil {
		return err
	}
	controller, err := maintenance.New(host, tokens, m.scoped(opts))
	if err != nil {
		return err
	}
	return crash.RunAll(ctx, tokens.Run, controller.Run)
}

func (m *maintained) runMaintenance(opts maintenance.Options) (stop func()) {
	host := m.Host(maintenanceRoles...)
	return m.background(func(ctx context.Context) error { return m.serveMaintenance(ctx, host, opts) })
}

func stopping(strategy, runStrategy string) kubevirt.VMOptions {
	return kubevirt.VMOptions{Labels: map[string]string{harvester.Strategy: strategy}, RunStrategy: runStrategy}
}

func (m *maintained) key() types.NamespacedName { return types.NamespacedName{Name: m.node} }

func (m *maintained) enable(force bool) { m.Must(m.harvester.Enable(m.ctx, m.node, force)) }

func (m *maintained) getNode() *corev1.Node {
	return must(m.Kube.CoreV1().Nodes().Get(m.ctx, m.node, metav1.GetOptions{}))(m.rig)
}

func (m *maintained) awaitAt(point harvester.Point) {
	m.t.Helper()
	m.Until("Harvester to reach "+string(point), func() bool { return m.harvester.At(point) })
}

func (m *maintained) awaitStopped(vms ...*kubevirt.VM) {
	m.t.Helper()
	for _, vm := range vms {
		m.Until(vm.Name+" to stop", func() bool { return vm.VMI() == nil })
	}
}

// token returns the latest maintenance's.
func (m *maintained) token() (token cancellation.Token) {
	m.t.Helper()
	m.Until("a maintenance's token", func() bool {
		for _, each := range must(m.user.tokens.Find(m.ctx, belay.Ref{Kind: "Node", Name: m.node}))(m.rig) {
			token = each
		}
		return token.State != ""
	})
	return token
}

// stepUntil takes the plugin's part.
func (m *maintained) stepUntil(c *operation.Controller, what string, holds func(belay.Progress) bool) {
	m.t.Helper()
	m.Eventually(what, func() error {
		progress, err := c.Step(m.ctx, m.key())
		if err == nil && !holds(progress) {
			err = fmt.Errorf("it waits for %v", progress.Blockers)
		}
		return err
	})
}

// abort returns once the request is withdrawn.
func (m *maintained) abort() {
	m.t.Helper()
	must(m.patient.Abort(m.ctx, m.key(), "wrong node"))(m.rig)
	m.stepUntil(m.patient, "the withdrawal", func(belay.Progress) bool { return !m.entering() })
}

func (m *maintained) entering() bool {
	notes := m.getNode().Annotations
	return notes[harvester.Requested] != "" || notes[harvester.Status] == "running"
}

// finish lets Harvester's drain time out, and carries the abort on to its outcome.
func (m *maintained) finish() cancellation.Token {
	m.t.Helper()
	m.Until("Harvester's drain to end", func() bool { m.harvester.TimeOut(); return !m.harvester.Draining() })
	m.stepUntil(m.hasty, "the outcome", func(p belay.Progress) bool { return p.Done })
	return m.awaitOutcome(m.token().Subject.UID, cancellation.Aborted)
}

// expectUndone checks, with no wait, that nothing is left of the maintenance or its abort.
func (m *maintained) expectUndone(cordoned bool, running ...*kubevirt.VM) {
	m.t.Helper()
	node := m.getNode()
	left := func(object metav1.Object) {
		for key := range object.GetAnnotations() {
			if slices.Contains([]string{harvester.Requested, harvester.Forced, harvester.Status, harvester.StoppedFor}, key) ||
				strings.HasPrefix(key, "cancellation.harvesterhci.io/") && key != cancellation.AnnotationAbort {
				m.t.Errorf("%s still has %s", object.GetName(), key)
			}
		}
	}
	if left(node); node.Spec.Unschedulable != cordoned {
		m.t.Errorf("the node is cordoned: %t", node.Spec.Unschedulable)
	}
	for _, vm := range running {
		left(must(m.Dynamic.Resource(kubevirt.VMs).Namespace(vm.Namespace).Get(m.ctx, vm.Name, metav1.GetOptions{}))(m.rig))
		vmi := must(m.Dynamic.Resource(kubevirt.VMIs).Namespace(vm.Namespace).Get(m.ctx, vm.Name, metav1.GetOptions{}))(m.rig)
		if _, runs := m.Truth.Guest(string(vmi.GetUID())); !runs || vmi.Object["status"].(map[string]any)["evacuationNodeName"] != nil {
			m.t.Errorf("want it running and unmarked: %s", vm)
		}
	}
	for _, token := range must(m.user.tokens.List(m.ctx))(m.rig) {
		if !token.Settled() && (token.Parent != "" || token.State == cancellation.Cancelled) {
			m.t.Errorf("%s has no outcome: %v", token.Subject.Ref(), token.Blockers)
		}
	}
}

func (m *maintained) expectNote(token cancellation.Token, want string) {
	m.t.Helper()
	if got := strings.ReplaceAll(token.Note, m.Namespace+"/", ""); got != want {
		m.t.Errorf("the note is %q, want %q", got, want)
	}
}
