package token_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
)

// skewed is the real clock, set wrong, with no monotonic reading to fall back on.
type skewed struct {
	clock.RealClock
	by time.Duration
}

func (c skewed) Now() time.Time                  { return time.Now().Round(0).Add(c.by) }
func (c skewed) Since(t time.Time) time.Duration { return c.Now().Sub(t) }

// The API server runs on this machine, so the test's own clock is the true one.
func TestF20ClocksTenMinutesApart(t *testing.T) {
	const life, tolerance = 6 * time.Second, 2 * time.Second
	c := newCell(t)
	client := c.Client("tokens")
	process := func(skew time.Duration) *cancellation.Manager {
		host := client.Host()
		host.Clock = skewed{by: skew}
		return c.running(host, cancellation.Options{})
	}
	fast, slow := process(10*time.Minute), process(-10*time.Minute)

	type span struct{ from, to time.Time }
	opened := map[types.UID]span{}
	for name, opener := range map[types.UID]*cancellation.Manager{"fast": fast, "slow": slow} {
		for uid, spec := range map[types.UID]cancellation.Spec{name + "-window": {Window: life}, name + "-deadline": {Timeout: life}} {
			spec.Subject = subject(uid)
			from := time.Now()
			c.ok(opener.Open(c.Context(), spec))
			opened[uid] = span{from, time.Now()}
		}
	}
	c.ok(slow.Open(c.Context(), cancellation.Spec{Subject: subject("renewed")}))

	var fired sync.WaitGroup
	listen := func(who string, m *cancellation.Manager) {
		for uid, at := range opened {
			joined := c.join(m, uid, "", 0)
			due := span{at.from.Add(life), at.to.Add(life)}
			if now := time.Now(); now.After(due.to) {
				due.to = now
			}
			if deadline, ok := joined.Deadline(); ok && deadline.Sub(due.from).Abs() > tolerance+at.to.Sub(at.from) {
				t.Errorf("%s: the deadline of %s is off by %s", who, uid, deadline.Sub(due.from))
			}
			fired.Go(func() {
				select {
				case <-joined.Done():
				case <-time.After(testbed.Patience):
				}
				now := time.Now()
				t.Logf("%s: %s fired %s after it was due", who, uid, now.Sub(due.from).Round(time.Millisecond))
				// A busy machine can only make it late, and by far less than the skew.
				if due.from.Sub(now) > tolerance || now.Sub(due.to) > testbed.Patience/2 {
					t.Errorf("%s: %s fired %s after it was due: %v", who, uid, now.Sub(due.from), context.Cause(joined))
				}
			})
		}
	}
	listen("fast", fast)
	listen("slow", slow)
	live := []*cancellation.Context{c.join(fast, "renewed", "fast", 0), c.join(slow, "renewed", "slow", 0)}
	c.Until("half the window to pass", func() bool { return time.Since(opened["fast-window"].from) > life/2 })
	listen("late and fast", process(10*time.Minute))
	listen("late and slow", process(-10*time.Minute))
	fired.Wait()

	for _, m := range []*cancellation.Manager{slow, fast} {
		before := time.Now()
		if renewed := c.ok(m.Renew(c.Context(), "renewed")).Renewed; before.Sub(renewed) > tolerance || time.Until(renewed) > tolerance {
			t.Errorf("a renewal at %s was stamped %s", before, renewed)
		}
	}
	c.ok(slow.Cancel(c.Context(), "renewed", cancellation.CauseRequested, ""))
	for _, joined := range live {
		if cause := c.awaitEnd(joined); cause.Kind != cancellation.CauseRequested {
			t.Errorf("the renewed token ended with %v", cause)
		}
	}
}
