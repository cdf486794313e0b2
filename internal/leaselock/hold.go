package leaselock

import (
	"context"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/retry"
)

// Run holds the lock for as long as work runs.
func (l *Lock) Run(ctx context.Context, work func(ctx context.Context, grant Grant) error) error {
	select {
	case l.running <- struct{}{}:
		defer func() { <-l.running }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	// Renewal outlives ctx: the lock must hold while work winds down.
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	var tasks wait.Group
	defer tasks.Wait()
	defer stop()

	changes := lockChanges{signal: make(chan struct{}, 1), holder: l.opts.Holder}
	tasks.Start(func() {
		l.store.Watch(background, leases.WatchOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", l.name).String()}, changes)
	})
	grant, asked, err := l.acquire(ctx, changes.signal)
	if err != nil {
		return err
	}
	held, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	var lost error
	tasks.Start(func() {
		if lost = l.keep(background, grant, asked, changes.signal); lost != nil {
			lose(lost)
		}
	})
	err = work(held, grant)
	stop()
	tasks.Wait()
	if lost != nil {
		if errors.Is(err, lost) {
			return err
		}
		return errors.Join(lost, err)
	}
	return errors.Join(err, l.end(ctx, grant))
}

// end releases the tenure, even if ctx has ended.
func (l *Lock) end(ctx context.Context, grant Grant) error {
	ctx, cancel := kube.Fresh(context.WithoutCancel(ctx))
	defer cancel()
	return l.release(ctx, func(lease *coordinationv1.Lease) bool { return l.check(lease, grant) == nil })
}

// maxSlowReplies is how many slow replies acquire takes before it stops hoping for a quick one.
const maxSlowReplies = 3

// acquire also returns when, on the local clock, the winning request began.
func (l *Lock) acquire(ctx context.Context, changed <-chan struct{}) (Grant, time.Time, error) {
	for slow := 0; ; {
		asked := l.clock.Now()
		grant, err := l.TryAcquire(ctx)
		var held *HeldError
		switch took := l.clock.Since(asked); {
		case err == nil && took < l.opts.Duration/3:
			return grant, asked, nil
		case err == nil && slow+1 < maxSlowReplies:
			slow++
			continue // The reply was slow, so little of the tenure is sure. Renew it.
		case err == nil && took < l.opts.Duration*2/3:
			return grant, asked, nil // The work gets what is left: keep counts from asked.
		case err == nil:
			why := fmt.Sprintf("renewing it took %s, too long for a duration of %s", took.Round(time.Millisecond), l.opts.Duration)
			return Grant{}, asked, errors.Join(l.lost(why), l.end(ctx, grant))
		case !errors.As(err, &held) && !errors.Is(err, ErrLost) && !retry.Transient(err):
			return Grant{}, asked, err
		}
		if !l.pause(ctx, changed, l.opts.Duration/4) {
			return Grant{}, asked, fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}

// keep renews the tenure until ctx ends, or returns why it was lost.
func (l *Lock) keep(ctx context.Context, grant Grant, renewed time.Time, changed <-chan struct{}) error {
	clk := l.clock
	var failure error
	for {
		left := l.opts.Duration*2/3 - clk.Since(renewed)
		if left <= 0 {
			return l.lost(fmt.Sprintf("it could not be renewed in time (last failure: %v)", failure))
		}
		if !l.pause(ctx, changed, min(left, l.opts.Duration/6)) {
			return nil
		}
		asked := clk.Now()
		if failure = l.renew(ctx, grant, l.opts.Duration*2/3-asked.Sub(renewed)); failure == nil {
			renewed = asked
		} else if errors.Is(failure, ErrLost) {
			return failure
		}
	}
}

func (l *Lock) renew(ctx context.Context, grant Grant, within time.Duration) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer l.clock.AfterFunc(within, func() { cancel(context.DeadlineExceeded) }).Stop()
	_, err := l.store.Edit(ctx, l.name, nil, func(ctx context.Context, lease *coordinationv1.Lease) (*coordinationv1.Lease, error) {
		if err := l.check(lease, grant); err != nil {
			return nil, err
		}
		now, err := l.store.Now(ctx)
		return l.extend(lease, now), err
	})
	return err
}

// check returns nil if the Lease still shows the tenure.
func (l *Lock) check(lease *coordinationv1.Lease, grant Grant) error {
	switch {
	case lease == nil:
		return l.lost("it was deleted")
	case holderOf(lease) != l.opts.Holder || epochOf(lease) != grant.Epoch:
		return l.lost(fmt.Sprintf("it was taken by %q", holderOf(lease)))
	}
	return nil
}

func (l *Lock) lost(why string) error {
	return lostError(fmt.Sprintf("%s: %v: %s", l.ref(), ErrLost, why))
}

type lostError string

func (e lostError) Error() string { return string(e) }
func (lostError) Unwrap() []error { return []error{ErrLost, context.Canceled} }

// pause waits for a change or for the time, and reports false if ctx ended first.
func (l *Lock) pause(ctx context.Context, changed <-chan struct{}, longest time.Duration) bool {
	timer := l.clock.NewTimer(longest)
	defer timer.Stop()
	select {
	case <-ctx.Done():
	case <-changed:
	case <-timer.C():
	}
	return ctx.Err() == nil
}

// lockChanges signals whatever is not this holder's own write. It only says when
// to look: without a watch, the next renewal finds the same.
type lockChanges struct {
	signal chan struct{}
	holder string
}

func (c lockChanges) Listed([]coordinationv1.Lease, string) { c.notify() }
func (c lockChanges) Deleted(*coordinationv1.Lease)         { c.notify() }
func (lockChanges) Failed(error)                            {}

func (c lockChanges) Changed(lease *coordinationv1.Lease) {
	if holderOf(lease) != c.holder {
		c.notify()
	}
}

func (c lockChanges) notify() {
	select {
	case c.signal <- struct{}{}:
	default:
	}
}
