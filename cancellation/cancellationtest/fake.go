// Package cancellationtest runs real token managers on an in-memory API server
// with a fake clock, so that a reconciler can be unit-tested in a few lines.
//
// It is no API server. It has Leases only, with conflicts, preconditions,
// finalizers, selectors, dry runs and watches, and no RBAC, admission, validation
// or namespaces. One contract suite runs against both it and the real one.
package cancellationtest

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/leases"
)

// T is the part of testing.TB that a Fake uses.
type T interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
}

// Fake is a cluster that holds tokens. A manager sees its own writes before the
// call returns, and another's a moment later, or by the end of Advance.
type Fake struct {
	// Manager is running and in sync. Hand it to the code under test.
	Manager *cancellation.Manager
	// Clock is the cluster's and every manager's. Move it with Advance.
	Clock *clocktesting.FakeClock
	// Leases reaches the Leases directly, as kubectl would.
	Leases leases.Client

	t      T
	server *server

	mu       sync.Mutex
	managers []*cancellation.Manager
}

// New returns a cluster that ends with the test. Its clock starts at the
// beginning of 2030, UTC.
func New(t T) *Fake {
	t.Helper()
	clock := clocktesting.NewFakeClock(time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC))
	server := newServer(clock)
	f := &Fake{Clock: clock, Leases: server, t: t, server: server}
	f.Manager = f.NewManager(belay.Host{}, cancellation.Options{})
	return f
}

// NewManager returns another running manager, which plays another process. The
// host's clock and the options' client are the fake's.
func (f *Fake) NewManager(host belay.Host, opts cancellation.Options) *cancellation.Manager {
	f.t.Helper()
	host.Clock, opts.Leases = f.Clock, f.Leases
	manager, err := cancellation.NewManager(host, opts)
	f.must(err)
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan error, 1)
	go func() { stopped <- manager.Run(ctx) }()
	f.t.Cleanup(func() {
		stop()
		f.must(<-stopped)
	})
	f.must(manager.WaitForSync(ctx))
	f.mu.Lock()
	defer f.mu.Unlock()
	f.managers = append(f.managers, manager)
	return manager
}

// Open opens a token with the default window for the subject with that UID, which
// is also its name. For anything more, call Manager.Open.
func (f *Fake) Open(uid types.UID) cancellation.Token {
	f.t.Helper()
	token, err := f.Manager.Open(context.Background(), cancellation.Spec{
		Subject: cancellation.Subject{Kind: "Operation", Name: string(uid), UID: uid},
	})
	f.must(err)
	return token
}

// Cancel cancels the token. Contexts joined through Manager have ended on return.
func (f *Fake) Cancel(uid types.UID, reason string) {
	f.t.Helper()
	_, err := f.Manager.Cancel(context.Background(), uid, cancellation.CauseRequested, reason)
	f.must(err)
}

// Advance moves the clock. On return, every lapse, deadline and other request that
// is due has been recorded, and every manager knows. Collection, and endings that
// are local, follow a moment later.
func (f *Fake) Advance(d time.Duration) {
	f.Clock.Step(d)
	uids := f.server.subjects()
	for _, manager := range f.running() {
		for _, uid := range uids {
			// A token that is gone, malformed or out of reach has nothing to record.
			_, _ = manager.Resolve(context.Background(), uid)
		}
	}
}

// Disconnect makes every request fail, and returns once Check answers Unknown.
func (f *Fake) Disconnect() {
	f.server.setDown(true)
	for _, manager := range f.running() {
		for manager.Check("") != cancellation.Unknown {
			time.Sleep(time.Millisecond)
		}
	}
}

// Reconnect undoes Disconnect, and returns once every manager is in sync.
func (f *Fake) Reconnect() {
	f.t.Helper()
	f.server.setDown(false)
	for _, manager := range f.running() {
		f.must(manager.WaitForSync(context.Background()))
	}
}

func (f *Fake) running() []*cancellation.Manager {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.managers
}

func (f *Fake) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatalf("cancellationtest: %v", err)
	}
}
