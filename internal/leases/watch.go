package leases

import (
	"context"
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay/internal/retry"
)

const defaultWatchTimeout = 30 * time.Second

// WatchOptions say which Leases to follow.
type WatchOptions struct {
	LabelSelector, FieldSelector string
	// Timeout is how long one watch request lasts before the next resumes it.
	// One that the server has not ended a quarter later, and at least two
	// seconds, has stalled. The default is 30 seconds.
	Timeout time.Duration
}

// Observer hears what a watch sees, one call at a time.
type Observer interface {
	// Listed gives every Lease as of a resourceVersion, at the start and after
	// each failure. A Lease that is not among them is gone.
	Listed(leases []coordinationv1.Lease, resourceVersion string)
	// Changed gives a Lease that was created or changed.
	Changed(lease *coordinationv1.Lease)
	// Deleted gives the last state of a Lease that is gone.
	Deleted(lease *coordinationv1.Lease)
	// Failed says that changes may go unseen until the next Listed.
	Failed(err error)
}

var (
	errStalled = errors.New("the watch stalled")
	errClosed  = errors.New("the watch closed at once")
)

// Watch follows the Leases until ctx ends, and keeps no copy of them. When the
// watch fails, expires or stalls it lists again, so the latest state always
// arrives, though states in between may not. It runs on the real clock, as the
// server's timeout does.
func (s *Store) Watch(ctx context.Context, opts WatchOptions, observer Observer) {
	if opts.Timeout <= 0 {
		opts.Timeout = defaultWatchTimeout
	}
	clk := clock.RealClock{}
	for pauses := retry.NewBackoff(clk); ; {
		started := clk.Now()
		err := s.listAndWatch(ctx, opts, observer)
		if ctx.Err() != nil {
			return
		}
		observer.Failed(err)
		if clk.Since(started) > opts.Timeout {
			pauses.Reset()
		}
		if !retry.Sleep(ctx, clk, pauses.Next(err)) {
			return
		}
	}
}

func (s *Store) listAndWatch(ctx context.Context, opts WatchOptions, observer Observer) error {
	request := metav1.ListOptions{LabelSelector: opts.LabelSelector, FieldSelector: opts.FieldSelector}
	leases, version, err := s.list(ctx, request)
	if err != nil {
		return err
	}
	observer.Listed(leases, version)
	seconds := int64((opts.Timeout + time.Second - 1) / time.Second)
	request.ResourceVersion, request.AllowWatchBookmarks, request.TimeoutSeconds = version, true, &seconds
	for err == nil {
		err = s.follow(ctx, &request, observer)
	}
	return s.fail("watch", "", err)
}

// follow reads one watch request to its end, advancing the request's version.
func (s *Store) follow(ctx context.Context, request *metav1.ListOptions, observer Observer) error {
	started, from := time.Now(), request.ResourceVersion
	timeout := time.Duration(*request.TimeoutSeconds) * time.Second
	ctx, cancel := context.WithTimeoutCause(ctx, timeout+max(timeout/4, 2*time.Second), errStalled)
	defer cancel()
	events, err := s.client.Watch(ctx, *request)
	if err != nil {
		return err
	}
	defer events.Stop()
	for {
		var event watch.Event
		var open bool
		select {
		case <-ctx.Done():
		case event, open = <-events.ResultChan():
		}
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case !open && request.ResourceVersion == from && time.Since(started) < time.Second/2:
			return errClosed
		case !open:
			return nil
		}
		lease, err := eventLease(event)
		if err != nil {
			return err
		}
		request.ResourceVersion = lease.ResourceVersion
		switch event.Type {
		case watch.Added, watch.Modified:
			observer.Changed(lease)
		case watch.Deleted:
			observer.Deleted(lease)
		}
	}
}
