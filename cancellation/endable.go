package cancellation

import (
	"context"
	"sync/atomic"
	"time"
)

// newEndable returns a standard context with the parent's values and deadline, and
// a function that ends it with any Err and any cause. Calls to end must not overlap.
//
// Package context ends with DeadlineExceeded only on the real clock, and a wrapper
// that overrides Err does not reach derived contexts. But a standard context takes
// both from a parent that ends, so this one is given a parent that we control.
func newEndable(parent context.Context) (ctx context.Context, end func(err, cause error)) {
	t := &trigger{parent: parent, done: make(chan struct{})}
	t.values, t.setCause = context.WithCancelCause(context.WithoutCancel(parent))
	ctx, t.release = context.WithCancel(t)
	return ctx, t.fire
}

// trigger is the parent of exactly one standard context.
type trigger struct {
	parent context.Context
	// values is where context.Cause finds the cause.
	values   context.Context
	setCause context.CancelCauseFunc
	done     chan struct{}
	err      atomic.Pointer[error]
	// propagate ends the child, and release frees it.
	propagate, release func()
}

func (t *trigger) Deadline() (time.Time, bool) { return t.parent.Deadline() }
func (t *trigger) Done() <-chan struct{}       { return t.done }
func (t *trigger) Value(key any) any           { return t.values.Value(key) }

func (t *trigger) Err() error {
	if err := t.err.Load(); err != nil {
		return *err
	}
	return nil
}

// AfterFunc is how package context attaches the child without a goroutine.
func (t *trigger) AfterFunc(propagate func()) (stop func() bool) {
	t.propagate = propagate
	return func() bool { return false }
}

func (t *trigger) fire(err, cause error) {
	if t.Err() != nil {
		return
	}
	t.setCause(cause)
	t.err.Store(&err)
	close(t.done)
	t.propagate()
	t.release()
}
