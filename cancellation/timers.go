package cancellation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
)

// recheck is how long upkeep waits for the watch to catch up with the server.
const recheck = time.Second

// upkeepState is how the requests about one version of a token are going.
type upkeepState struct {
	// queued means that upkeep is under way, and began is when. A failure clears
	// began: the upkeep has had its chance.
	queued bool
	began  time.Time
	// notBefore is the time before which collection is not tried again.
	notBefore time.Time
}

// schedule finds out whether anything is due, and how long until the next thing is.
type schedule struct {
	now  time.Time
	next time.Duration
}

func (a *schedule) reached(at time.Time) bool {
	left := at.Sub(a.now)
	if left > 0 && (a.next == 0 || left < a.next) {
		a.next = left
	}
	return left <= 0
}

// tick hands on any upkeep that is due, and ends the contexts whose time has come.
func (c *cache) tick(_ context.Context, uid types.UID) (belay.Progress, error) {
	c.mu.Lock()
	defer c.unlock()
	e := c.entries[uid]
	if e == nil {
		return belay.Progress{Done: true}, nil
	}
	now, _ := c.manager.store.Estimate()
	a := &schedule{now: now}
	if c.upkeepDue(e, a) && !e.upkeep.queued {
		e.upkeep.queued, e.upkeep.began = true, now
		if e.token.Settled() {
			c.run.collections.Enqueue(uid)
		} else {
			c.run.upkeepQueue.Enqueue(uid)
		}
	}
	if len(e.contexts) > 0 {
		c.endOverdue(e, a)
	}
	return belay.Progress{RequeueAfter: a.next}, nil
}

func (c *cache) upkeepDue(e *entry, a *schedule) bool {
	t := e.token
	if e.malformed != nil {
		return e.held && !e.deleted.IsZero() && a.reached(e.upkeep.notBefore)
	}
	if t.State == Active {
		due := c.requested(e)
		if !t.Deadline.IsZero() && a.reached(t.Deadline) {
			due = true
		}
		if !t.HealthTested && a.reached(t.expires()) {
			due = true
		}
		// The owner may only be away. Reading the token shows that no cancel has been
		// missed, and keeps its contexts going for another window.
		if t.HealthTested && len(e.contexts) > 0 && a.reached(latest(t.expires(), c.confirmedAt(e, a).Add(t.Window/2))) {
			due = true
		}
		if due {
			return true
		}
	}
	if e.handEdited {
		return true
	}
	if !e.deleted.IsZero() && !e.held {
		return false // It waits for someone else's finalizer.
	}
	return a.reached(latest(c.manager.collectAt(t), e.upkeep.notBefore))
}

func (c *cache) confirmedAt(e *entry, a *schedule) time.Time {
	return a.now.Add(-c.manager.client.Clock.Since(e.confirmed))
}

// endOverdue ends the contexts that can wait for a verdict no longer.
func (c *cache) endOverdue(e *entry, a *schedule) {
	m, t := c.manager, e.token
	// A process that was paused gets to ask the server before it gives up.
	outwaited := func(due time.Time) bool { return a.reached(latest(due, e.upkeep.began).Add(m.opts.Patience)) }
	switch {
	case t.State == Committed:
		// Contexts derived from one with a deadline rely on it to end then.
		if !t.Deadline.IsZero() && a.reached(t.Deadline) {
			cause := m.localCause(CauseDeadline, t.deadlineCause().Reason)
			e.contexts = slices.DeleteFunc(e.contexts, func(joined *Context) bool {
				if !joined.deadline.IsZero() {
					joined.end(cause.Unwrap(), cause)
				}
				return !joined.deadline.IsZero()
			})
		}
	case !t.Deadline.IsZero() && outwaited(t.Deadline):
		c.endContexts(e, m.localCause(CauseDeadline, t.deadlineCause().Reason))
	default:
		inTouchUntil := t.expires()
		if t.HealthTested {
			inTouchUntil = latest(inTouchUntil, c.confirmedAt(e, a).Add(t.Window))
		}
		if outwaited(inTouchUntil) {
			c.endContexts(e, m.localCause(causeOutOfTouch, fmt.Sprintf("saw no renewal of %s for %s, and could record nothing", t.Lease, t.Window)))
		}
	}
}

// upkeep brings one token up to date, and collects it if its time has come.
func (m *Manager) upkeep(ctx context.Context, uid types.UID) (belay.Progress, error) {
	var notBefore time.Time
	token, err := m.Resolve(ctx, uid)
	seen := m.cache.version(uid)
	var malformed *invalidError
	switch {
	case err == nil:
		notBefore, err = m.collect(ctx, token)
	case errors.As(err, &malformed) && !malformed.full:
		notBefore, err = m.freeMalformed(ctx, malformed.Object.Name)
	case errors.Is(err, ErrNotFound):
		err = nil
	}

	c := m.cache
	c.mu.Lock()
	defer c.unlock()
	e := c.entries[uid]
	if e == nil {
		return belay.Progress{Done: true}, nil
	}
	defer c.run.timers.Enqueue(uid)
	switch {
	case err != nil:
		e.upkeep.began = time.Time{}
		return belay.Progress{}, err
	case e.version != seen:
		// It changed meanwhile, and the timers start again.
	case e.malformed == nil && e.token.State != token.State:
		return belay.Progress{RequeueAfter: recheck}, nil
	default:
		e.upkeep = upkeepState{notBefore: notBefore}
	}
	return belay.Progress{Done: true}, nil
}

func (c *cache) version(uid types.UID) string {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if e := c.entries[uid]; e != nil {
		return e.version
	}
	return ""
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
