package leases

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/retry"
)

const (
	// rereadAfter is how long a reading serves, unless its reply was so slow
	// that it leaves more doubt than maxDoubt.
	rereadAfter = 10 * time.Minute
	rereadSoon  = 2 * time.Second
	maxDoubt    = 1250 * time.Millisecond
	// KeepTime takes up to sharpenings readings to bring the doubt down to sharp.
	targetError = 200 * time.Millisecond
	maxSamples  = 4
	// driftRatio: two clocks are taken to drift by at most one part in this.
	driftRatio = 5000
)

// clusterTime brackets the API server's clock: at the local instant at, it read
// between earliest and latest.
type clusterTime struct {
	mu               sync.Mutex
	at, nextReading  time.Time
	earliest, latest time.Time
}

// Now returns the API server's time, to about half a second. The first call asks
// the server, with a dry-run create; later ones add the time that has passed on
// the local monotonic clock, and ask again every ten minutes. After one reading
// it never fails.
func (s *Store) Now(ctx context.Context) (time.Time, error) {
	if _, known := s.Estimate(); !known {
		if err := s.retry(ctx, s.ReadClock); err != nil {
			return time.Time{}, err
		}
		// A first reply is often slow: it waits for a connection, or a rate limit.
		for i := 0; i < 2 && s.time.doubt() > maxDoubt; i++ {
			s.tryReadClock(ctx)
		}
	} else if s.time.claimReading(s.host.Clock.Now()) {
		s.tryReadClock(ctx)
	}
	now, _ := s.Estimate()
	return now, nil
}

// Estimate is Now without any request. It reports false before the first reading.
func (s *Store) Estimate() (time.Time, bool) { return s.time.estimate(s.host.Clock.Now()) }

// ReadClock asks the server for its time, once, and so sharpens Now. It fails as
// creating a Lease would: without the right to, or if the namespace is missing or
// being deleted.
func (s *Store) ReadClock(ctx context.Context) error {
	probe := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, GenerateName: "belay-clock-"}}
	sent := s.host.Clock.Now()
	reply, err := s.client.Create(ctx, probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}, FieldManager: s.host.Name})
	if err == nil && reply.CreationTimestamp.IsZero() {
		err = errors.New("the reply has no creationTimestamp")
	}
	if err != nil {
		return fmt.Errorf("read the cluster's clock with a dry run: %w", s.fail("create", "", err))
	}
	s.time.record(sent, s.host.Clock.Now(), reply.CreationTimestamp.Time)
	return nil
}

// KeepTime holds Estimate to about a tenth of a second until ctx ends. A reading
// has whole seconds only, so it takes a few at a time, each when the second should
// be turning: whichever side of the turn one falls on, it halves the doubt.
func (s *Store) KeepTime(ctx context.Context) {
	for {
		for range maxSamples {
			now, known := s.Estimate()
			if known && s.time.doubt() <= targetError {
				break
			}
			if !retry.Sleep(ctx, s.host.Clock, untilNextSecond(now)) {
				return
			}
			s.tryReadClock(ctx)
		}
		if !retry.Sleep(ctx, s.host.Clock, rereadAfter-time.Minute) {
			return
		}
		s.tryReadClock(ctx)
	}
}

func untilNextSecond(now time.Time) time.Duration {
	return now.Truncate(time.Second).Add(time.Second).Sub(now)
}

// tryReadClock gives up quickly and quietly: the last reading still serves.
func (s *Store) tryReadClock(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = s.ReadClock(ctx)
}

func (c *clusterTime) doubt() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.latest.Sub(c.earliest)
}

func (c *clusterTime) estimate(local time.Time) (time.Time, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.earliest.IsZero() {
		return time.Time{}, false
	}
	// A Lease holds microseconds, so a time survives being stored.
	return c.earliest.Add(c.latest.Sub(c.earliest)/2 + local.Sub(c.at)).UTC().Truncate(time.Microsecond), true
}

// claimReading reports whether a reading is due, to one caller at a time.
func (c *clusterTime) claimReading(local time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if local.Before(c.nextReading) {
		return false
	}
	c.nextReading = local.Add(rereadSoon)
	return true
}

// record takes in a stamp, which the server cut to whole seconds at some moment
// between sent and received. It narrows the bracket, or replaces one that it
// contradicts: a clock was set, or this machine slept.
func (c *clusterTime) record(sent, received, stamp time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	earliest, latest := stamp, stamp.Add(time.Second+received.Sub(sent))
	if !c.earliest.IsZero() {
		passed := received.Sub(c.at)
		drift := passed.Abs() / driftRatio
		low, high := c.earliest.Add(passed-drift), c.latest.Add(passed+drift)
		if low.Before(latest) && high.After(earliest) {
			if low.After(earliest) {
				earliest = low
			}
			if high.Before(latest) {
				latest = high
			}
		}
	}
	c.at, c.earliest, c.latest = received, earliest, latest
	c.nextReading = received.Add(rereadAfter)
	if latest.Sub(earliest) > maxDoubt {
		c.nextReading = received.Add(rereadSoon)
	}
}
