package leaselock_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/leaselock"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/testsupport/tokencontract"
)

func TestContract(t *testing.T) { tokencontract.Leases(t, tokencontract.Fake) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newLock(fake *cancellationtest.Fake, holder string) *leaselock.Lock {
	return must(leaselock.New(belay.Host{Clock: fake.Clock}, "default", "node-one", leaselock.Options{Holder: holder, Leases: fake.Leases}))
}

func TestLockFormat(t *testing.T) {
	var want coordinationv1.Lease
	if err := yaml.UnmarshalStrict(must(os.ReadFile("testdata/lock.yaml")), &want); err != nil {
		t.Fatal(err)
	}
	fake, ctx := cancellationtest.New(t), context.Background()
	must(newLock(fake, "harvester").TryAcquire(ctx))
	got := must(fake.Leases.Get(ctx, want.Name, metav1.GetOptions{}))
	if !equality.Semantic.DeepEqual([]any{got.Annotations, got.Spec}, []any{want.Annotations, want.Spec}) {
		t.Errorf("wrote %v\nwant %v", got, &want)
	}
}

func TestLockIsFreeASecondAfterItsDuration(t *testing.T) {
	fake, ctx := cancellationtest.New(t), context.Background()
	must(newLock(fake, "first").TryAcquire(ctx))
	fake.Advance(16*time.Second - time.Microsecond)
	if _, err := newLock(fake, "second").TryAcquire(ctx); !errors.As(err, new(*leaselock.HeldError)) {
		t.Fatalf("got %v", err)
	}
	fake.Advance(time.Microsecond)
	must(newLock(fake, "second").TryAcquire(ctx))
}

// passUntil moves the clock, but only while something waits on it.
func passUntil(t *testing.T, clock *clocktesting.FakeClock, holds func() bool) {
	t.Helper()
	for started := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(started) > time.Minute {
			t.Fatal("it did not happen")
		}
		if clock.HasWaiters() {
			clock.Step(time.Second)
		}
	}
}

func TestRunRenewsWhileWorkWindsDown(t *testing.T) {
	fake := cancellationtest.New(t)
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	own := clocktesting.NewFakeClock(fake.Clock.Now()) // Only the lock waits on this one.
	lock := must(leaselock.New(belay.Host{Clock: own}, "default", "node-one", leaselock.Options{Duration: 10 * time.Minute, Leases: fake.Leases}))
	renewed := func() time.Time {
		return must(fake.Leases.Get(context.Background(), "node-one", metav1.GetOptions{})).Spec.RenewTime.Time
	}
	failed := errors.New("the work failed")
	err := lock.Run(ctx, func(held context.Context, _ leaselock.Grant) error {
		stop()
		<-held.Done()
		first := renewed()
		passUntil(t, own, func() bool { return renewed().After(first) })
		return failed
	})
	if !errors.Is(err, failed) {
		t.Errorf("Run gave %v", err)
	}
	must(newLock(fake, "next").TryAcquire(context.Background()))
}

func TestRunGivesUpWhenItCannotRenew(t *testing.T) {
	fake := cancellationtest.New(t)
	err := newLock(fake, "first").Run(context.Background(), func(held context.Context, _ leaselock.Grant) error {
		fake.Disconnect()
		passUntil(t, fake.Clock, func() bool { return held.Err() != nil })
		return context.Cause(held)
	})
	if !errors.Is(err, leaselock.ErrLost) || strings.Count(err.Error(), "could not be renewed") != 1 {
		t.Errorf("Run gave %v", err)
	}
}

// slowLeases takes that long over each write.
type slowLeases struct {
	leases.Client
	clock *clocktesting.FakeClock
	delay time.Duration
	wrote func()
}

func (s slowLeases) Update(ctx context.Context, lease *coordinationv1.Lease, opts metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	defer s.wrote()
	defer s.clock.Step(s.delay)
	return s.Client.Update(ctx, lease, opts)
}

func TestRunEndsWhenEveryReplyIsSlow(t *testing.T) {
	for delay, works := range map[time.Duration]bool{6 * time.Second: true, 10 * time.Second: false} {
		fake, writes := cancellationtest.New(t), 0
		ctx, stop := context.WithCancel(context.Background())
		defer stop()
		slow := slowLeases{Client: fake.Leases, clock: fake.Clock, delay: delay, wrote: func() {
			if writes++; writes == 20 {
				t.Errorf("%s: it renews without end", delay)
				stop()
			}
		}}
		worked := false
		err := must(leaselock.New(belay.Host{Clock: fake.Clock}, "default", "node-one", leaselock.Options{Leases: slow})).Run(ctx, func(context.Context, leaselock.Grant) error {
			worked = true
			if _, err := newLock(fake, "second").TryAcquire(ctx); !errors.As(err, new(*leaselock.HeldError)) {
				t.Errorf("%s: a second holder got %v", delay, err)
			}
			return nil
		})
		if worked != works || works && err != nil || !works && !errors.Is(err, leaselock.ErrLost) {
			t.Fatalf("%s: worked is %t, and Run gave %v", delay, worked, err)
		}
		must(newLock(fake, "next").TryAcquire(ctx))
	}
}

func TestBadLockOptionsAreNamed(t *testing.T) {
	leases := cancellationtest.New(t).Leases
	for _, test := range []struct {
		name     string
		duration time.Duration
		want     string
	}{
		{"Node One", 0, `lock name "Node One"`},
		{"a", 2 * time.Second, "duration 2s is not a whole number of seconds from 3"},
		{"a", 3500 * time.Millisecond, "duration 3.5s"},
		{"a", (1 << 31) * time.Second, "2147483647"},
	} {
		_, err := leaselock.New(belay.Host{}, "default", test.name, leaselock.Options{Duration: test.duration, Leases: leases})
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v, want an error with %q", err, test.want)
		}
	}
}
