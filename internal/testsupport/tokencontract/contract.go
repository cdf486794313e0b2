// Package tokencontract is the behaviour of tokens and locks as one test suite,
// which runs against both cancellationtest and a real API server.
package tokencontract

import (
	"context"
	"errors"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/leases"
)

// World is an empty namespace for one test.
type World struct {
	Namespace string
	// Leases plays a person with kubectl.
	Leases leases.Client
	// Host and Client are what belay is given. Client may be nil.
	Host   belay.Host
	Client leases.Client
	// Pass lets some time go by on a fake clock. It is nil where time passes by
	// itself.
	Pass func(time.Duration)
}

// Tokens runs the cases of package cancellation.
func Tokens(t *testing.T, newWorld func(*testing.T) World) {
	run(t, newWorld, verdictCases, recordCases, contextCases, familyCases, collectionCases)
}

// Leases runs the cases of package lease.
func Leases(t *testing.T, newWorld func(*testing.T) World) { run(t, newWorld, storeCases, lockCases) }

// Fake returns a world in memory. The fake's own manager keeps out of it: the
// suite's tokens have another prefix.
func Fake(t *testing.T) World {
	fake := cancellationtest.New(t)
	return World{Namespace: "default", Leases: fake.Leases, Client: fake.Leases, Host: belay.Host{Clock: fake.Clock}, Pass: fake.Clock.Step}
}

// run runs every case, in parallel, each in a world of its own.
func run(t *testing.T, newWorld func(*testing.T) World, groups ...map[string]func(*scene)) {
	for _, group := range groups {
		for name, test := range group {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				ctx, cancel := context.WithCancel(context.Background())
				defer cancel()
				test(&scene{T: t, World: newWorld(t), ctx: ctx})
			})
		}
	}
}

const (
	patience = time.Minute
	// key is spelt out, as it is by a person with kubectl.
	key = "cancellation.harvesterhci.io/"
)

type scene struct {
	*testing.T
	World
	ctx context.Context
}

// cli returns a manager that does not run.
func (s *scene) cli(name string, opts cancellation.Options) *cancellation.Manager {
	s.Helper()
	host := s.Host
	host.Name, opts.Namespace, opts.NamePrefix = name, s.Namespace, leaseName("")
	opts.Leases, opts.Patience = s.Client, patience
	m, err := cancellation.NewManager(host, opts)
	s.must(err)
	return m
}

// process returns a manager that runs until the test ends.
func (s *scene) process(name string, opts cancellation.Options) *cancellation.Manager {
	s.Helper()
	m := s.cli(name, opts)
	s.run(m)
	return m
}

func (s *scene) run(m *cancellation.Manager) (stop func()) {
	s.Helper()
	ctx, cancel := context.WithCancel(s.ctx)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if err := m.Run(ctx); err != nil {
			s.Errorf("Run: %v", err)
		}
	}()
	stop = func() {
		cancel()
		<-stopped
	}
	s.Cleanup(stop)
	s.must(m.WaitForSync(ctx))
	return stop
}

var defaults cancellation.Options

func spec(uid types.UID) cancellation.Spec {
	return cancellation.Spec{Subject: cancellation.Subject{APIVersion: "batch/v1", Kind: "Job", Namespace: "default", Name: "job-" + string(uid), UID: uid}}
}

func (s *scene) open(m *cancellation.Manager, uid types.UID, adjust ...func(*cancellation.Spec)) cancellation.Token {
	s.Helper()
	wanted := spec(uid)
	for _, f := range adjust {
		f(&wanted)
	}
	return s.ok(m.Open(s.ctx, wanted))
}

func healthTested(spec *cancellation.Spec) { spec.HealthTested = true }

func window(d time.Duration) func(*cancellation.Spec) {
	return func(spec *cancellation.Spec) { spec.Window = d }
}

func timeout(d time.Duration) func(*cancellation.Spec) {
	return func(spec *cancellation.Spec) { spec.Timeout = d }
}

func childOf(parent types.UID) func(*cancellation.Spec) {
	return func(spec *cancellation.Spec) { spec.Parent = parent }
}

func (s *scene) join(m *cancellation.Manager, uid types.UID, name string, stage int) *cancellation.Context {
	s.Helper()
	joined, err := m.Join(s.ctx, uid, cancellation.Participant{Name: name, Stage: stage})
	s.must(err)
	return joined
}

func (s *scene) cancel(m *cancellation.Manager, uid types.UID) cancellation.Token {
	s.Helper()
	return s.ok(m.Cancel(s.ctx, uid, cancellation.CauseRequested, "maintenance"))
}

func (s *scene) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *scene) ok(token cancellation.Token, err error) cancellation.Token {
	s.Helper()
	s.must(err)
	return token
}

func (s *scene) want(holds bool, format string, args ...any) {
	s.Helper()
	if !holds {
		s.Errorf(format, args...)
	}
}

func (s *scene) wantCause(token cancellation.Token, kind cancellation.CauseKind) {
	s.Helper()
	s.want(token.State == cancellation.Cancelled && token.Cause.Kind == kind, "the token is %s with %+v, want it cancelled as %s", token.State, token.Cause, kind)
}

func (s *scene) wantState(token cancellation.Token, state cancellation.State) {
	s.Helper()
	s.want(token.State == state, "the token is %s with %+v, want %s", token.State, token.Cause, state)
}

// await waits for something that needs no time to pass.
func (s *scene) await(what string, holds func() bool) {
	s.Helper()
	for started := time.Now(); !holds(); time.Sleep(min(time.Millisecond+time.Since(started)/10, 200*time.Millisecond)) {
		if time.Since(started) > patience {
			s.Fatalf("waited %s for %s", patience, what)
		}
	}
}

// inTime waits for something that does.
func (s *scene) inTime(what string, holds func() bool) {
	s.Helper()
	s.await(what, func() bool {
		if holds() {
			return true
		}
		if s.Pass != nil {
			s.Pass(500 * time.Millisecond)
		}
		return false
	})
}

// ended waits for the context to end with a Cause.
func (s *scene) ended(ctx context.Context, kind cancellation.CauseKind) cancellation.Cause {
	s.Helper()
	s.await("the context to end", func() bool { return ctx.Err() != nil })
	var cause cancellation.Cause
	s.want(errors.As(context.Cause(ctx), &cause) && cause.Kind == kind, "the context ended with %v, want %s", context.Cause(ctx), kind)
	return cause
}

func (s *scene) wantEnd(ctx context.Context, kind cancellation.CauseKind) {
	s.Helper()
	_ = s.ended(ctx, kind)
}

func leaseName(uid types.UID) string { return "contract-" + string(uid) }

// lease returns nil if there is none.
func (s *scene) lease(name string) *coordinationv1.Lease {
	s.Helper()
	found, err := s.Leases.Get(s.ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	s.must(err)
	return found
}

func (s *scene) editLease(name string, change func(*coordinationv1.Lease)) {
	s.Helper()
	for {
		found := s.lease(name)
		change(found)
		if _, err := s.Leases.Update(s.ctx, found, metav1.UpdateOptions{}); !apierrors.IsConflict(err) {
			s.must(err)
			return
		}
	}
}

func (s *scene) edit(uid types.UID, change func(*coordinationv1.Lease)) {
	s.Helper()
	s.editLease(leaseName(uid), change)
}

func (s *scene) annotate(uid types.UID, name, value string) {
	s.Helper()
	s.edit(uid, func(l *coordinationv1.Lease) { l.Annotations[key+name] = value })
}

func (s *scene) delete(uid types.UID) {
	s.Helper()
	s.must(s.Leases.Delete(s.ctx, leaseName(uid), metav1.DeleteOptions{}))
}

// destroy removes the Lease in a way that leaves no room for a verdict.
func (s *scene) destroy(uid types.UID) {
	s.Helper()
	s.edit(uid, func(l *coordinationv1.Lease) { l.Finalizers = nil })
	s.delete(uid)
}

// age makes the token read as if all that it records had happened d earlier.
func (s *scene) age(uid types.UID, d time.Duration) {
	s.Helper()
	s.edit(uid, func(l *coordinationv1.Lease) {
		for name, text := range l.Annotations {
			if at, err := time.Parse(time.RFC3339, text); err == nil {
				l.Annotations[name] = at.Add(-d).Format(time.RFC3339Nano)
			}
		}
		l.Spec.AcquireTime.Time, l.Spec.RenewTime.Time = l.Spec.AcquireTime.Add(-d), l.Spec.RenewTime.Add(-d)
	})
}

func (s *scene) now(m *cancellation.Manager) time.Time {
	s.Helper()
	now, err := m.Now(s.ctx)
	s.must(err)
	return now
}
