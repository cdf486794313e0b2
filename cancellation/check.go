package cancellation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/retry"
)

// Check returns the token's state from memory, with no request and no allocation.
// A verdict is final. Active and Absent can be a moment old, or as old as a stalled
// watch, so call Commit or Resolve before a step that cannot be undone.
//
// It returns Unknown until Run has synced and while its watch is failing, for a
// malformed token, and while a request to cancel waits to be recorded. Ask again
// soon: Subscribe does not say when Unknown has passed.
func (m *Manager) Check(uid types.UID) State {
	c := m.cache
	c.mu.RLock()
	defer c.mu.RUnlock()
	switch e := c.entries[uid]; {
	case e != nil && (e.token.State == Cancelled || e.token.State == Committed):
		return e.token.State
	case !c.synced:
		return Unknown
	case e == nil:
		return Absent
	case e.malformed != nil || c.requested(e):
		return Unknown
	}
	return Active
}

// requested reports whether the token is active and has a request to cancel.
func (c *cache) requested(e *entry) bool {
	if e.token.State != Active {
		return false
	}
	if parent := c.entries[e.token.Parent]; parent != nil && parent.malformed == nil && parent.token.State == Cancelled {
		return true
	}
	now, _ := c.manager.store.Estimate()
	return e.token.pending(now) != ""
}

type subscriber struct {
	// mu is held for reading during a call, so that removal can wait for it.
	mu      sync.RWMutex
	changed func(Token)
}

func (s *subscriber) tell(token Token) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.changed != nil {
		s.changed(token.clone())
	}
}

// Subscribe calls changed for every token that is not settled, at once or when Run
// has synced, and then whenever a token changes or vanishes. It only says when to
// look: calls may overlap and come out of order. The callback should enqueue the
// subject and return; it must not block, make requests or unsubscribe.
//
// After unsubscribe returns, there are no more calls.
func (m *Manager) Subscribe(changed func(Token)) (unsubscribe func()) {
	c, s := m.cache, &subscriber{changed: changed}
	c.mu.Lock()
	defer c.unlock()
	c.subscribers = append(c.subscribers, s)
	for _, e := range c.entries {
		if token := e.token; token.State != "" && !token.Settled() {
			c.later(func() { s.tell(token) })
		}
	}
	return func() {
		c.mu.Lock()
		c.subscribers = slices.DeleteFunc(c.subscribers, func(other *subscriber) bool { return other == s })
		c.mu.Unlock()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.changed = nil
	}
}

func (c *cache) tellSubscribers(token Token) {
	if c.watched == "" && token.Settled() {
		return // The first list replays only what is unfinished.
	}
	for _, s := range c.subscribers {
		c.later(func() { s.tell(token) })
	}
}

var errNotRunning = errors.New("the token manager is not running: call its Run method")

// WaitForSync returns once Run has read every token. It fails at once if Run
// cannot for a reason that will not pass, such as missing RBAC.
func (m *Manager) WaitForSync(ctx context.Context) error {
	for c := m.cache; ; {
		c.mu.RLock()
		running, synced, failure, changed := c.run != nil, c.synced, c.failure, c.syncChanged
		c.mu.RUnlock()
		if synced {
			return nil
		}
		if retry.Refused(failure) {
			return failure
		}
		select {
		case <-changed:
		case <-ctx.Done():
			if !running {
				failure = errNotRunning
			}
			return fmt.Errorf("wait for the tokens in namespace %s: %w", m.opts.Namespace, errors.Join(context.Cause(ctx), failure))
		}
	}
}
