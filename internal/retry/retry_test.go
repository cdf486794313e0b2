package retry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/clock"
	clocktesting "k8s.io/utils/clock/testing"
)

// hurried is a clock on which every pause is over at once.
type hurried struct {
	*clocktesting.FakeClock
	pauses []time.Duration
}

func newHurried() *hurried { return &hurried{FakeClock: clocktesting.NewFakeClock(time.Unix(0, 0))} }

func (h *hurried) NewTimer(d time.Duration) clock.Timer {
	h.pauses = append(h.pauses, d)
	defer h.Step(d)
	return h.FakeClock.NewTimer(d)
}

var unavailable = apierrors.NewServiceUnavailable("starting")

func TestOnlyPassingFailuresAreRetried(t *testing.T) {
	leases := schema.GroupResource{Resource: "leases"}
	for failure, wantTries := range map[error]int{
		unavailable:                         2,
		apierrors.NewTooManyRequests("", 0): 2,
		&net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}:                                    2,
		fmt.Errorf("read: %w", io.ErrUnexpectedEOF):                                            2,
		errors.New("stream error: stream ID 7; INTERNAL_ERROR"):                                2,
		apierrors.NewForbidden(leases, "a", errors.New("no")):                                  1,
		apierrors.NewConflict(leases, "a", errors.New("stale")):                                1,
		apierrors.NewInternalError(errors.New(`admission webhook "guard" denied the request`)): 1,
		errors.New("a bug"): 1,
	} {
		tries := 0
		err := Do(context.Background(), newHurried(), time.Minute, func(context.Context) error {
			if tries++; tries == 1 {
				return failure
			}
			return nil
		})
		if tries != wantTries || (tries == 1) != errors.Is(err, failure) {
			t.Errorf("%v: %d tries gave %v", failure, tries, err)
		}
	}
}

func TestPausesGrowWithJitterInsideTheBudget(t *testing.T) {
	clk := newHurried()
	err := Do(context.Background(), clk, time.Minute, func(context.Context) error { return unavailable })
	if took := clk.Since(time.Unix(0, 0)); !errors.Is(err, unavailable) || took > time.Minute || took < time.Minute-longestPause*3/2 {
		t.Errorf("gave %v after %s", err, took)
	}
	last := clk.pauses[len(clk.pauses)-2:]
	if clk.pauses[0] > firstPause*3/2+1 || last[1] < longestPause/2 || last[0] == last[1] {
		t.Errorf("the pauses were %v", clk.pauses)
	}
}

func TestRetryAfterIsHonoured(t *testing.T) {
	clk := newHurried()
	_ = Do(context.Background(), clk, 10*time.Second, func(context.Context) error {
		return fmt.Errorf("update: %w", apierrors.NewTooManyRequests("", 7))
	})
	if len(clk.pauses) != 1 || clk.pauses[0] <= 7*time.Second {
		t.Errorf("the pauses were %v", clk.pauses)
	}
}

func TestTheCauseAndTheLastFailureAreKept(t *testing.T) {
	cause := errors.New("shutting down")
	ctx, cancel := context.WithCancelCause(context.Background())
	tries := 0
	try := func(context.Context) error {
		tries++
		cancel(cause)
		return unavailable
	}
	if err := Do(ctx, newHurried(), time.Minute, try); !errors.Is(err, cause) || !errors.Is(err, unavailable) {
		t.Errorf("got %v", err)
	}
	if err := Do(ctx, newHurried(), time.Minute, try); !errors.Is(err, cause) || tries != 1 {
		t.Errorf("with a context that had ended, got %v after %d tries in all", err, tries)
	}
}
