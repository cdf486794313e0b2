package cancellation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/loop"
	"github.com/belay-k8s/belay/internal/retry"
	"github.com/belay-k8s/belay/lease"
)

const (
	choreWorkers = 8
	// recheck is how soon a token is looked at again while it waits for a chore.
	recheck = time.Second
)

// run is the state of one call to Run. Its two loops are apart so that a request
// that hangs cannot keep a context from ending.
type run struct {
	ctx context.Context
	// timers look at the cache, and never make a request.
	timers *loop.Loop[types.UID]
	// chores make the requests that timers find to be due.
	chores *loop.Loop[types.UID]
}

// Run follows the tokens through one watch, records pending requests as they fall
// due, and collects tokens that are finished with, until ctx ends. It outlasts any
// failure, which it logs and WaitForSync reports. Run it in every replica, leader
// or not. When it returns, every Context has ended.
func (m *Manager) Run(ctx context.Context) error {
	r := m.cache.start(func() *run {
		return &run{ctx: ctx, timers: loop.New[types.UID](m.client), chores: loop.New[types.UID](m.client)}
	})
	if r == nil {
		return errors.New("the token manager is already running")
	}
	defer m.cache.stop(ctx)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Add(2)
	go func() {
		defer tasks.Done()
		r.timers.Run(ctx, 1, m.cache.tick)
	}()
	go func() {
		defer tasks.Done()
		r.chores.Run(ctx, choreWorkers, m.chore)
	}()
	if m.awaitClock(ctx) {
		m.store.Watch(ctx, lease.WatchOptions{LabelSelector: tokenSelector, Timeout: m.opts.WatchTimeout}, m.cache)
	}
	return nil
}

// awaitClock reads cluster time, without which no timer can be set. In a namespace
// that is being deleted it cannot be read, and there are finalizers to drop.
func (m *Manager) awaitClock(ctx context.Context) bool {
	for pauses := retry.NewBackoff(m.client.Clock); ; {
		_, err := m.store.Now(ctx)
		if err == nil || namespaceTerminating(err) {
			return true
		}
		if ctx.Err() == nil {
			m.cache.Failed(err)
		}
		if !retry.Sleep(ctx, m.client.Clock, pauses.Next(err)) {
			return false
		}
	}
}

// agenda finds out whether anything is due, and how long until the next thing is.
type agenda struct {
	now  time.Time
	next time.Duration
}

func (a *agenda) reached(at time.Time) bool {
	left := at.Sub(a.now)
	if left > 0 && (a.next == 0 || left < a.next) {
		a.next = left
	}
	return left <= 0
}

// tick ends the token's contexts if their time has come, and hands on any chore.
func (c *cache) tick(_ context.Context, uid types.UID) (belay.Progress, error) {
	c.mu.Lock()
	defer c.unlock()
	e := c.entries[uid]
	if e == nil {
		return belay.Progress{Done: true}, nil
	}
	now, _ := c.manager.store.Estimate()
	a := &agenda{now: now}
	look := c.watchOver(e, a)
	if e.malformed == nil && (c.choreDue(e, a) || look) && !e.queued {
		e.queued = true
		c.run.chores.Enqueue(uid)
	}
	return belay.Progress{RequeueAfter: a.next}, nil
}

// watchOver ends the contexts that can wait for a verdict no longer. It reports
// whether the token must be read to show that this process is still in touch.
func (c *cache) watchOver(e *entry, a *agenda) (look bool) {
	if len(e.contexts) == 0 {
		return false
	}
	m, t := c.manager, e.token
	if !t.Deadline.IsZero() {
		// A context that reports a deadline must end at it, verdict or no verdict.
		ends := t.Deadline
		if t.State == Active {
			ends = ends.Add(m.opts.Patience)
		}
		if a.reached(ends) {
			cause := m.localCause(CauseDeadline, t.deadlineCause().Reason)
			e.contexts = slices.DeleteFunc(e.contexts, func(joined *Context) bool {
				if t.State == Committed && joined.deadline.IsZero() {
					return false
				}
				joined.end(cause.Unwrap(), cause)
				return true
			})
		}
	}
	if t.State != Active {
		return false
	}
	inTouchUntil := t.Expires()
	if t.HealthTested {
		// The owner may only be away. Reading the token shows that no cancel has
		// been missed, and serves for another window.
		confirmed := a.now.Add(-m.client.Clock.Since(e.confirmed))
		inTouchUntil = latest(inTouchUntil, confirmed.Add(t.Window))
		look = a.reached(latest(t.Expires(), confirmed.Add(t.Window/2)))
	}
	if a.reached(inTouchUntil.Add(m.opts.Patience)) {
		c.endContexts(e, m.localCause(CauseOutOfTouch, fmt.Sprintf("saw no renewal of %s for %s, and could record nothing", t.Lease, t.Window)))
	}
	return look
}

func (c *cache) choreDue(e *entry, a *agenda) bool {
	t := e.token
	if t.State == Active {
		if !t.HealthTested {
			a.reached(t.Expires())
		}
		if !t.Deadline.IsZero() {
			a.reached(t.Deadline)
		}
		if c.requested(e) {
			return true
		}
	}
	if e.untidy {
		return true
	}
	if !t.Deleted.IsZero() && !e.held {
		return false // It waits for someone else's finalizer.
	}
	return a.reached(latest(c.manager.collectAt(t), e.spared))
}

// chore brings one token up to date, and collects it if its time has come.
func (m *Manager) chore(ctx context.Context, uid types.UID) (belay.Progress, error) {
	var spared time.Time
	token, err := m.Resolve(ctx, uid)
	if err == nil {
		spared, err = m.collect(ctx, token)
	}
	if err != nil && !unusable(err) {
		return belay.Progress{}, err
	}
	c := m.cache
	c.mu.Lock()
	defer c.unlock()
	if e := c.entries[uid]; e != nil {
		e.queued = false
		if e.token.Deleted.Equal(token.Deleted) && e.token.Settled() == token.Settled() {
			e.spared = spared
		}
		if e.malformed == nil && (err != nil || c.requested(e)) {
			// The cache is behind the server. Give the watch time, rather than spin.
			e.queued = true
			return belay.Progress{RequeueAfter: recheck}, nil
		}
		c.run.timers.Enqueue(uid)
	}
	return belay.Progress{Done: true}, nil
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
