package cancellation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/telemetry"
)

// joinTimeout bounds Join's wait for Run, so that forgetting Run is an error.
const joinTimeout = 30 * time.Second

// Context is one participant's view of a token: a context.Context that ends when
// the token is cancelled, in whichever process. Neither it nor a context derived
// from it costs a goroutine.
//
// Err is context.DeadlineExceeded for the hard deadline, and otherwise
// context.Canceled. context.Cause gives a [Cause], unless the Context ended through
// Leave or the context given to Join. Undo work only for a Cause that is not Local.
//
// A commit does not end it, but a deadline that it reports always does.
type Context struct {
	inner       context.Context
	end         func(err, cause error)
	manager     *Manager
	entry       *entry
	participant Participant
	// deadline is the hard deadline on the real local clock, or zero.
	deadline time.Time
	// callID is set for a call to Do or Own on an owned token.
	callID string
}

// CancellationContext is another name for Context.
type CancellationContext = Context //nolint:revive // Users know it by this name.

// Join enrols the participant and returns its Context, which has the values of ctx
// and also ends with it. For a cancelled token it has ended already. Joining again
// under the same name, as after a crash, carries on. The zero Participant only
// listens: nobody waits for it.
//
// Join needs Run, and waits for it to sync. Call Leave when done. Later stages wait
// until the participant calls ReportStopped, even if its work succeeded. Do sees to both.
func (m *Manager) Join(ctx context.Context, uid types.UID, participant Participant) (*Context, error) {
	join, err := m.prepareJoin(ctx, uid, participant)
	if err != nil {
		return nil, err
	}
	token, err := m.write(ctx, uid, edit{apply: join})
	if err != nil {
		return nil, err
	}
	return m.joined(ctx, token, participant, ""), nil
}

// prepareJoin returns the edit that enrols the participant, once Run has synced.
func (m *Manager) prepareJoin(ctx context.Context, uid types.UID, participant Participant) (func(*record) error, error) {
	if _, err := m.leaseName(uid); err != nil {
		return nil, err
	}
	if err := validateName("participant", participant.Name); err != nil && participant != (Participant{}) {
		return nil, fmt.Errorf("join %s: %w", m.leaseRef(uid), err)
	}
	ctx, cancel := context.WithTimeout(ctx, joinTimeout)
	defer cancel()
	return func(r *record) error {
		if participant.Name == "" || r.token.Settled() {
			return nil
		}
		// Whoever joins an active token is at work again.
		if err := r.register(participant, r.token.State != Active && r.token.stopped(participant.Name)); err != nil {
			return err
		}
		if slices.ContainsFunc(r.token.Participants, func(known Report) bool {
			return known.Name == participant.Name && slices.ContainsFunc(known.Blockers, leftByDo)
		}) {
			return r.setBlockers(Report{Participant: participant})
		}
		return nil
	}, m.WaitForSync(ctx)
}

func (m *Manager) joined(ctx context.Context, token Token, participant Participant, call string) *Context {
	if i := slices.IndexFunc(token.Participants, func(r Report) bool { return r.Name == participant.Name }); i >= 0 {
		participant = token.Participants[i].Participant
	}
	joined := &Context{manager: m, participant: participant}
	if token.calls[participant.Name] == call {
		joined.callID = call
	}
	// A context must end at a deadline that it reports. Owned work that is committed by then
	// has to finish, so it hears of the deadline only as a cancel.
	if now, ok := m.store.Estimate(); ok && !token.Deadline.IsZero() && !token.owned() {
		joined.deadline = time.Now().Add(token.Deadline.Sub(now))
	}
	m.cache.attach(ctx, joined, token)
	return joined
}

// attach ties the context to its parent and to the token's entry.
func (c *cache) attach(parent context.Context, joined *Context, token Token) {
	inner, end := newEndable(parent)
	c.mu.Lock()
	defer c.unlock()
	e := c.entries[token.Subject.UID]
	if e == nil || e.leaseUID != token.leaseUID {
		e = &entry{token: token, gone: true}
	}
	detach := context.AfterFunc(parent, func() { joined.leave(parent.Err(), context.Cause(parent)) })
	joined.inner, joined.entry = inner, e
	joined.end = func(err, cause error) {
		detach()
		end(err, cause)
	}
	e.contexts = append(e.contexts, joined)
	c.tellContexts(e)
	if !e.gone {
		c.run.timers.Enqueue(token.Subject.UID)
	}
}

// Deadline returns the hard deadline that the token had at Join, on the local
// clock, or that of the context given to Join if it is earlier. It never changes,
// and the window is no part of it.
func (c *Context) Deadline() (time.Time, bool) {
	if outer, ok := c.inner.Deadline(); ok && (c.deadline.IsZero() || outer.Before(c.deadline)) {
		return outer, true
	}
	return c.deadline, !c.deadline.IsZero()
}

// Done implements context.Context.
func (c *Context) Done() <-chan struct{} { return c.inner.Done() }

// Err implements context.Context.
func (c *Context) Err() error { return c.inner.Err() }

// Value implements context.Context.
func (c *Context) Value(key any) any { return c.inner.Value(key) }

// Token returns the latest snapshot that this process has, with no request. Of a
// Lease that has gone, it may lack the last changes, such as the outcome.
func (c *Context) Token() Token {
	c.manager.cache.mu.RLock()
	defer c.manager.cache.mu.RUnlock()
	return c.entry.token.clone()
}

// Cancel cancels the token for everyone, as CauseRequested. It works after the
// Context has ended too.
func (c *Context) Cancel(reason string) error {
	_, err := c.manager.Cancel(context.WithoutCancel(c), c.Token().Subject.UID, CauseRequested, reason)
	return err
}

// Leave ends this Context and frees what it holds. It neither cancels the token nor
// reports, so later stages still wait for the participant.
func (c *Context) Leave() { c.leave(context.Canceled, context.Canceled) }

func (c *Context) leave(err, cause error) {
	cache := c.manager.cache
	cache.mu.Lock()
	defer cache.unlock()
	c.entry.contexts = slices.DeleteFunc(c.entry.contexts, func(other *Context) bool { return other == c })
	c.end(err, cause)
}

// Cleanup returns a context for undoing the work. It has this one's values, is in
// the trace of the cancel, and ends only at the timeout or through its own cancel.
func (c *Context) Cleanup(timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, span := c.manager.span(context.WithoutCancel(c), "belay.cleanup", c.Token(), telemetry.Participant.String(c.participant.Name))
	ctx, cancel := context.WithTimeout(ctx, timeout)
	return ctx, func() {
		cancel()
		span.End()
	}
}

// WaitForTurn returns when every participant of an earlier stage has reported that
// it has stopped, or the token is settled. If ctx ends or the token vanishes first,
// the error names who is late. Give it a context from Cleanup.
func (c *Context) WaitForTurn(ctx context.Context) error {
	return c.await(ctx, "stop", func(t Token) []Report { return t.late(c.participant.Stage) }, nil)
}

var errWindowPassed = errors.New("a window has passed")

// await returns when nobody is awaited any more, or the token is settled.
func (c *Context) await(ctx context.Context, to string, awaited func(Token) []Report, limit <-chan time.Time) error {
	for cache := c.manager.cache; ; {
		cache.mu.Lock()
		if c.entry.changed == nil {
			c.entry.changed = make(chan struct{})
		}
		token, gone, changed := c.entry.token, c.entry.gone, c.entry.changed
		cache.mu.Unlock()

		var names []string
		for _, report := range awaited(token) {
			names = append(names, report.Name)
		}
		if len(names) == 0 || token.Settled() {
			return nil
		}
		why := errors.New("the token is gone, or its manager has stopped")
		if !gone {
			select {
			case <-changed:
				continue
			case <-limit:
				why = errWindowPassed
			case <-ctx.Done():
				why = context.Cause(ctx)
			}
		}
		return fmt.Errorf("%s: still waiting for %s to %s: %w", token.Lease, strings.Join(names, ", "), to, why)
	}
}

// ReportStopped says that this participant has stopped and cleaned up, and clears
// its blockers. Give it a context from Cleanup. If the token has gone the error is
// ErrNotFound, even if the subject has another by now.
func (c *Context) ReportStopped(ctx context.Context) error {
	if c.participant.Name == "" {
		return nil
	}
	_, err := c.manager.write(ctx, c.Token().Subject.UID, c.reporting(Report{Stopped: true}))
	return err
}

func (c *Context) reporting(report Report) edit {
	report.Participant = c.participant
	return c.onThisToken(func(r *record) error {
		if report.Name == "" {
			return nil
		}
		return r.apply(Change{Report: &report})
	})
}

// onThisToken keeps an edit from a later token of the same subject.
func (c *Context) onThisToken(apply func(*record) error) edit {
	joined := c.Token()
	return edit{apply: func(r *record) error {
		if r.token.leaseUID != joined.leaseUID {
			return c.manager.notFound(joined.Subject.UID)
		}
		if c.replaced(r.token) {
			return errReplaced
		}
		return apply(r)
	}}
}

var errReplaced = errors.New("a later call to Do or Own has taken this part over: run only one for each name, as under leader election")

func (c *Context) replaced(t Token) bool {
	return c.callID != "" && t.calls[c.participant.Name] != c.callID
}
