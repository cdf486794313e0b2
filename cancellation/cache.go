package cancellation

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
)

// entry is what this process knows of one Lease. A Lease that is created again
// under the same name gets a new entry.
type entry struct {
	leaseUID types.UID
	version  string
	// packed is the Lease as protobuf, a fraction of its size as an object. It
	// lets a write go out without a read.
	packed []byte
	// token is the last record that could be understood, and malformed why the
	// latest cannot be.
	token     Token
	malformed error
	// handEdited means that the verdict was edited by hand, and held that the Lease
	// has our finalizer.
	handEdited, held bool
	// confirmed is when, on the local clock, the last successful Resolve or other
	// write began.
	confirmed time.Time
	// deleted is when the Lease's deletion was asked for, even if it is malformed.
	deleted  time.Time
	upkeep   upkeepState
	contexts []*Context
	// changed, if anyone waits, is closed at the next change.
	changed chan struct{}
	gone    bool
}

// cache holds every token while Run runs. The watch feeds it, and so do the
// replies to this manager's own requests, whichever comes first.
type cache struct {
	manager *Manager

	mu        sync.RWMutex
	run       *run
	entries   map[types.UID]*entry
	bySubject index[belay.Ref]
	byParent  index[types.UID]
	// watched is the version up to which the watch has reported everything.
	watched string
	// synced means that the watch is sound; failure is why it is not.
	synced  bool
	failure error
	// syncChanged is closed and replaced when either changes.
	syncChanged chan struct{}
	subscribers []*subscriber
	// effects are calls into the host's code, put off until the lock is free.
	effects []func()
}

func newCache(m *Manager) *cache { return &cache{manager: m, syncChanged: make(chan struct{})} }

// unlock ends a change, and then has its effects.
func (c *cache) unlock() {
	effects := c.effects
	c.effects = nil
	c.mu.Unlock()
	for _, effect := range effects {
		effect()
	}
}

// compareVersions orders the resourceVersions of Leases, which are decimals.
func compareVersions(a, b string) int {
	return cmp.Or(cmp.Compare(len(a), len(b)), strings.Compare(a, b))
}

// guess returns the token's entry and a copy of its Lease, if they are known.
func (c *cache) guess(uid types.UID) (*entry, *coordinationv1.Lease) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	e, lease := c.entries[uid], &coordinationv1.Lease{}
	if e == nil || lease.Unmarshal(e.packed) != nil {
		return e, nil
	}
	return e, lease
}

// learn takes in the reply to a request that began at the local time asked.
func (c *cache) learn(uid types.UID, lease *coordinationv1.Lease, token Token, malformed error, asked time.Time) {
	c.mu.Lock()
	defer c.unlock()
	if c.run == nil {
		return
	}
	// A reply that the watch has overtaken could bring back a deleted token.
	if compareVersions(lease.ResourceVersion, c.watched) > 0 {
		c.put(uid, lease, token.clone(), malformed)
	}
	if e := c.entries[uid]; e != nil && e.leaseUID == lease.UID && asked.After(e.confirmed) {
		e.confirmed = asked
	}
}

// resetTimers has the token's timers set afresh.
func (c *cache) resetTimers(uid types.UID) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.entries[uid] != nil {
		c.run.timers.Enqueue(uid)
	}
}

// missing takes in a reply that there is no Lease, where known was its entry
// before the request.
func (c *cache) missing(uid types.UID, known *entry) {
	c.mu.Lock()
	defer c.unlock()
	if known != nil && c.entries[uid] == known {
		c.remove(uid)
	}
}

func (c *cache) put(uid types.UID, lease *coordinationv1.Lease, token Token, malformed error) {
	e := c.entries[uid]
	if e != nil && compareVersions(lease.ResourceVersion, e.version) <= 0 {
		return
	}
	if e != nil && e.leaseUID != lease.UID {
		c.remove(uid)
		e = nil
	}
	if e == nil {
		e = &entry{leaseUID: lease.UID}
		c.entries[uid] = e
	}
	ctx, before, wasMalformed := c.run.ctx, e.token, e.malformed
	e.version, e.packed, e.malformed = lease.ResourceVersion, pack(lease), malformed
	e.held = slices.Contains(lease.Finalizers, finalizerUnsettled)
	e.deleted, e.upkeep = deletedAt(lease), upkeepState{}
	defer c.run.timers.Enqueue(uid)
	if malformed != nil {
		if wasMalformed == nil || wasMalformed.Error() != malformed.Error() {
			c.later(func() {
				c.manager.client.Logger(ctx).Error(malformed, "Leaving a token alone")
				c.manager.warn(ctx, before.Subject, malformed)
			})
		}
		return
	}
	e.token = token
	e.handEdited = handEdited(lease, token)
	c.tellContexts(e)
	c.bySubject.move(uid, before.Subject.Ref(), token.Subject.Ref())
	c.byParent.move(uid, before.Parent, token.Parent)
	c.tellSubscribers(token)
	if token.State == Cancelled && before.State != Cancelled {
		for child := range c.byParent[uid] {
			c.run.timers.Enqueue(child)
		}
		if before.State == Active {
			c.later(func() { c.manager.heard(ctx, token) })
		}
	}
}

func pack(lease *coordinationv1.Lease) []byte {
	lean := *lease
	lean.ManagedFields = nil
	packed, _ := lean.Marshal() // If it fails, so does guess, and the write reads first.
	return packed
}

func (c *cache) remove(uid types.UID) {
	e := c.entries[uid]
	delete(c.entries, uid)
	c.bySubject.move(uid, e.token.Subject.Ref(), belay.Ref{})
	c.byParent.move(uid, e.token.Parent, "")
	e.gone = true
	c.tellContexts(e)
	if e.token.State != "" {
		c.tellSubscribers(e.token)
	}
}

func (c *cache) later(effect func()) { c.effects = append(c.effects, effect) }

// tellContexts ends the entry's contexts if its state calls for that, and wakes
// those that wait for a stage.
func (c *cache) tellContexts(e *entry) {
	if e.changed != nil {
		close(e.changed)
		e.changed = nil
	}
	e.contexts = slices.DeleteFunc(e.contexts, func(joined *Context) bool {
		if joined.replaced(e.token) {
			joined.end(context.Canceled, c.manager.localCause(causeOutOfTouch, errReplaced.Error()))
		}
		return joined.replaced(e.token)
	})
	switch t := e.token; {
	case t.State == Cancelled:
		c.endContexts(e, t.Cause)
	case t.State == Committed && (e.gone || t.Settled()):
		c.endContexts(e, c.manager.localCause(causeFinished, t.Commit.Reason))
	case e.gone:
		c.endContexts(e, c.manager.localCause(causeVerdictUnknown, t.Lease.String()+" vanished"))
	}
}

// endContexts ends them under the lock, so that whoever can see a verdict finds
// them done. Ending a standard context runs none of the host's code.
func (c *cache) endContexts(e *entry, cause Cause) {
	for _, joined := range e.contexts {
		joined.end(cause.Unwrap(), cause)
	}
	e.contexts = nil
}

func (m *Manager) localCause(kind CauseKind, reason string) Cause {
	now, _ := m.store.Estimate()
	return Cause{Kind: kind, Reason: reason, At: now, Local: true}
}

func (c *cache) find(subject belay.Ref) (tokens []Token, synced bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for uid := range c.bySubject[subject] {
		tokens = append(tokens, c.entries[uid].token.clone())
	}
	return tokens, c.synced
}

func (c *cache) all() (tokens []Token, malformed []error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, e := range c.entries {
		if e.malformed != nil {
			malformed = append(malformed, e.malformed)
		} else {
			tokens = append(tokens, e.token.clone())
		}
	}
	return tokens, malformed
}

// index finds tokens by a key. The zero key is not indexed.
type index[K comparable] map[K]map[types.UID]struct{}

func (x index[K]) move(uid types.UID, from, to K) {
	var none K
	if from == to {
		return
	}
	if delete(x[from], uid); len(x[from]) == 0 {
		delete(x, from)
	}
	if to != none {
		if x[to] == nil {
			x[to] = map[types.UID]struct{}{}
		}
		x[to][uid] = struct{}{}
	}
}
