package volume_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// vmFixture adds KubeVirt and a teardown controller that is not yet running.
type vmFixture struct {
	*fixture
	kv       *kubevirt.KubeVirt
	teardown *teardown.Controller
	events   *recorder
	key      types.NamespacedName
	vm       *kubevirt.VM
	// hold is the VM's.
	hold string
}

func newVMFixture(t *testing.T, opts teardown.Options) *vmFixture {
	return withKubeVirt(newFixture(t, twoNodes), opts)
}

func withKubeVirt(base *fixture, opts teardown.Options) *vmFixture {
	f := &vmFixture{fixture: base, events: &recorder{}}
	f.key = types.NamespacedName{Namespace: f.Namespace, Name: "vm1"}
	var err error
	f.kv, err = kubevirt.Start(f.World, kubevirt.Options{Heartbeat: time.Minute})
	f.Must(err)
	f.teardown = f.controller(opts)
	return f
}

func (f *vmFixture) controller(opts teardown.Options) *teardown.Controller {
	host := f.client.Host()
	host.Events = f.events
	opts.Evidence = f.evidence(host)
	controller, err := f.newTeardown(host, opts)
	f.Must(err)
	return controller
}

// newTeardown returns a controller for the cell, on short timers.
func (f *fixture) newTeardown(host belay.Host, opts teardown.Options) (*teardown.Controller, error) {
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: f.TokenNamespace})
	if err != nil {
		return nil, err
	}
	opts.Namespace = f.Namespace
	opts.Grace, opts.Interval = brief, 250*time.Millisecond
	return teardown.New(host, tokens, opts)
}

func (f *vmFixture) disks(names ...string) []string {
	for _, name := range names {
		f.CreateClaim(testbed.Claim{Name: name, Shared: true})
	}
	return names
}

// startVM returns once the VM runs and is held.
func (f *vmFixture) startVM(opts kubevirt.VMOptions) {
	f.createVM(opts)
	f.untilDone("the holds", f.step)
}

func (f *vmFixture) createVM(opts kubevirt.VMOptions) {
	var err error
	f.vm, err = f.kv.CreateVM(f.ctx, opts)
	f.Must(err)
	f.hold = finalizer.Hold("vm." + string(f.find(vms, f.Namespace, "vm1").UID))
}

func (f *vmFixture) step() (belay.Progress, error) { return f.teardown.Step(f.ctx, f.key) }

func (f *vmFixture) claimNamed(name string) finalizer.Object {
	return f.find(standin.Claims, f.Namespace, name)
}

// run keeps a loop running until the test ends.
func (f *vmFixture) run(loop func(context.Context) error) {
	done := make(chan error, 1)
	go func() { done <- loop(f.ctx) }()
	f.t.Cleanup(func() {
		if err := <-done; err != nil {
			f.t.Errorf("a loop failed: %v", err)
		}
	})
}

// open opens a token for a made-up operation on a VM.
func (f *vmFixture) open(kind, namespace, vm string) types.UID {
	uid := types.UID(f.Unique(fmt.Sprintf("%x", time.Now().UnixNano())))
	_, err := f.tokens().Open(f.ctx, cancellation.Spec{
		Subject: cancellation.Subject{Kind: kind, Namespace: namespace, Name: "operation", UID: uid},
		Facts:   map[string]string{"vm": vm},
	})
	f.Must(err)
	return uid
}

func (f *vmFixture) token(uid types.UID) cancellation.Token {
	token, err := f.tokens().Get(f.ctx, uid)
	f.Must(err)
	return token
}

// assertNothingForced checks that teardown wrote only finalizers, Events and tokens.
func (f *vmFixture) assertNothingForced() {
	for _, w := range f.Writes() {
		if !strings.Contains(w.Client, "teardown") {
			continue
		}
		finalizers := w.Is("patch", vms) || w.Is("patch", vmims) || w.Is("patch", standin.Claims)
		if !finalizers && !w.Is("update", standin.Leases) && w.Verb != "create" {
			f.t.Errorf("teardown wrote: %v", w)
		}
	}
}
