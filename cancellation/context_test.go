package cancellation_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
)

func causeOf(ctx context.Context, t *testing.T) (cause cancellation.Cause) {
	t.Helper()
	select {
	case <-ctx.Done():
	case <-time.After(time.Minute):
	}
	if !errors.As(context.Cause(ctx), &cause) {
		t.Fatalf("the context has %v", context.Cause(ctx))
	}
	return cause
}

func TestContextsCostNoGoroutines(t *testing.T) {
	const tokens = 200
	fake := cancellationtest.New(t)
	parent, stop := context.WithCancel(context.Background())
	defer stop()
	before := runtime.NumGoroutine()
	derived := map[types.UID]context.Context{}
	for i := range tokens {
		uid := fake.Open(types.UID(fmt.Sprint(i))).Subject.UID
		ctx, cancel := context.WithTimeout(must(fake.Manager.Join(parent, uid, compute)), time.Hour)
		defer cancel()
		derived[uid] = ctx
	}
	// The manager's own workers may still have been starting.
	if more := runtime.NumGoroutine() - before; more > tokens/10 {
		t.Errorf("%d tokens cost %d goroutines", tokens, more)
	}
	for uid, ctx := range derived {
		if fake.Cancel(uid, ""); ctx.Err() == nil {
			t.Fatalf("the context derived from %s did not end with the cancel", uid)
		}
	}
}

func TestCutOffContextEndsLocally(t *testing.T) {
	for name, test := range map[string]struct {
		spec cancellation.Spec
		want cancellation.CauseKind
	}{
		"window":        {cancellation.Spec{Window: time.Minute}, "OutOfTouch"},
		"health-tested": {cancellation.Spec{Window: time.Minute, HealthTested: true}, "OutOfTouch"},
		"hard deadline": {cancellation.Spec{Timeout: time.Minute}, cancellation.CauseDeadline},
	} {
		t.Run(name, func(t *testing.T) {
			fake, ctx := cancellationtest.New(t), context.Background()
			test.spec.Subject = migration
			must(fake.Manager.Open(ctx, test.spec))
			joined := must(fake.Manager.Join(ctx, migration.UID, compute))
			fake.Disconnect()
			fake.Advance(time.Minute + time.Second)
			if cause := causeOf(joined, t); cause.Kind != test.want || !cause.Local || cause.At.Before(fake.Clock.Now()) {
				t.Errorf("the cause is %+v", cause)
			}
			fake.Reconnect()
			if token := must(fake.Manager.Resolve(ctx, migration.UID)); (token.State == cancellation.Active) != test.spec.HealthTested {
				t.Errorf("afterwards the token is %s", token.State)
			}
		})
	}
}

func TestDeadlineIsTheEarlierOfTheTokensAndTheParents(t *testing.T) {
	fake := cancellationtest.New(t)
	must(fake.Manager.Open(context.Background(), cancellation.Spec{Subject: migration, Timeout: 10 * time.Hour}))
	for outer, want := range map[time.Duration]time.Duration{time.Hour: time.Hour, 20 * time.Hour: 10 * time.Hour} {
		parent, cancel := context.WithTimeout(context.Background(), outer)
		defer cancel()
		if deadline, ok := must(fake.Manager.Join(parent, migration.UID, compute)).Deadline(); !ok || time.Until(deadline).Round(time.Hour) != want {
			t.Errorf("under a parent with %s, the deadline is in %s", outer, time.Until(deadline))
		}
	}
}

func TestCleanupOutlivesTheCancel(t *testing.T) {
	type key struct{}
	fake := cancellationtest.New(t)
	joined := must(fake.Manager.Join(context.WithValue(context.Background(), key{}, "kept"), fake.Open("a").Subject.UID, compute))
	fake.Cancel("a", "")
	cleanup, done := joined.Cleanup(time.Hour)
	if _, bounded := cleanup.Deadline(); cleanup.Err() != nil || !bounded || cleanup.Value(key{}) != "kept" {
		t.Errorf("the cleanup's context has %v, bounded %t, value %v", cleanup.Err(), bounded, cleanup.Value(key{}))
	}
	if done(); errors.As(context.Cause(cleanup), new(cancellation.Cause)) {
		t.Errorf("the cleanup's context took on the token's cause: %v", context.Cause(cleanup))
	}
}
