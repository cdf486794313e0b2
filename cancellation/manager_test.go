package cancellation_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
)

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got the error %v, want one with %q", err, part)
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	leases := cancellationtest.New(t).Leases
	for want, opts := range map[string]cancellation.Options{
		"Host.Client is nil":   {},
		`namespace "Upper"`:    {Leases: leases, Namespace: "Upper"},
		`name prefix "a b"`:    {Leases: leases, NamePrefix: "a b"},
		"duration is negative": {Leases: leases, Retention: -time.Second},
	} {
		_, err := cancellation.NewManager(belay.Host{}, opts)
		wantError(t, err, want)
	}
}

func TestMisuseIsNamed(t *testing.T) {
	fake, ctx := cancellationtest.New(t), context.Background()
	m := fake.Manager
	fake.Open("a")
	wantError(t, m.Run(ctx), "already running")
	_, err := m.Cancel(ctx, "a", "OutOfTouch", "")
	wantError(t, err, `"OutOfTouch" is not a way to cancel`)
	_, err = m.Settle(ctx, "a", "all done", "")
	wantError(t, err, `outcome "all done"`)
	_, err = m.Join(ctx, "a", cancellation.Participant{Stage: 1})
	wantError(t, err, `participant ""`)
	_, err = m.Update(ctx, "a", cancellation.Change{Facts: map[string]string{"raw": "\xff"}})
	wantError(t, err, `fact "raw" is not UTF-8`)
	_, err = m.Open(ctx, cancellation.Spec{Subject: cancellation.Subject{UID: "b"}})
	wantError(t, err, "needs a kind and a name")
	if state := m.Check("a"); state != cancellation.Active {
		t.Errorf("the token is %s", state)
	}

	idle := must(cancellation.NewManager(belay.Host{}, cancellation.Options{Leases: fake.Leases}))
	ended, cancel := context.WithCancel(ctx)
	cancel()
	_, err = idle.Join(ended, "a", compute)
	wantError(t, err, "call its Run method")
}
