package cancellation

import (
	"context"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
)

func (c *cache) setSynced(synced bool, failure error) {
	c.synced, c.failure = synced, failure
	close(c.syncChanged)
	c.syncChanged = make(chan struct{})
}

// see takes in a Lease from the watch. One that is known, as the echo of this
// manager's own write is, need not be decoded.
func (c *cache) see(uid types.UID, lease *coordinationv1.Lease) {
	if e := c.entries[uid]; e == nil || e.version != lease.ResourceVersion {
		token, malformed := decode(lease, c.manager.opts.NamePrefix)
		c.put(uid, lease, token, malformed)
	}
}

// Listed implements leases.Observer.
func (c *cache) Listed(leases []coordinationv1.Lease, version string) {
	c.mu.Lock()
	defer c.unlock()
	if compareVersions(version, c.watched) < 0 {
		// etcd was restored from a backup, so no version that we hold counts.
		for _, e := range c.entries {
			e.version = ""
		}
	}
	listed := make(map[types.UID]bool, len(leases))
	for i := range leases {
		if uid, ours := c.manager.subjectUID(leases[i].Name); ours {
			listed[uid] = true
			c.see(uid, &leases[i])
		}
	}
	for uid, e := range c.entries {
		if !listed[uid] && compareVersions(e.version, version) <= 0 {
			c.remove(uid)
		}
	}
	c.watched = version
	c.setSynced(true, nil)
}

// Changed implements leases.Observer.
func (c *cache) Changed(lease *coordinationv1.Lease) {
	uid, ours := c.manager.subjectUID(lease.Name)
	if !ours {
		return
	}
	c.mu.Lock()
	defer c.unlock()
	c.watched = lease.ResourceVersion
	c.see(uid, lease)
}

// Deleted implements leases.Observer.
func (c *cache) Deleted(lease *coordinationv1.Lease) {
	uid, _ := c.manager.subjectUID(lease.Name)
	c.mu.Lock()
	defer c.unlock()
	c.watched = lease.ResourceVersion
	if e := c.entries[uid]; e != nil && e.leaseUID == lease.UID && compareVersions(e.version, lease.ResourceVersion) <= 0 {
		c.remove(uid)
		if e.held && e.deleted.IsZero() {
			// Its finalizer would have held it, so it has only lost its label.
			c.run.upkeepQueue.Enqueue(uid)
		}
	}
}

// Failed implements leases.Observer.
func (c *cache) Failed(err error) {
	c.mu.Lock()
	defer c.unlock()
	if ctx := c.run.ctx; c.failure == nil || c.failure.Error() != err.Error() {
		c.later(func() { c.manager.client.Logger(ctx).Error(err, "Cannot follow the tokens; trying again") })
	}
	c.setSynced(false, err)
}

// start begins a run, unless there is one.
func (c *cache) start(begin func() *run) *run {
	c.mu.Lock()
	defer c.unlock()
	if c.run != nil {
		return nil
	}
	c.run, c.watched = begin(), ""
	c.entries, c.bySubject, c.byParent = map[types.UID]*entry{}, index[belay.Ref]{}, index[types.UID]{}
	c.setSynced(false, nil)
	return c.run
}

// stop ends every context, as nothing would tell it of a cancel any more. It reports
// whether any Lease has our finalizer.
func (c *cache) stop(why context.Context) (held bool) {
	c.mu.Lock()
	defer c.unlock()
	cause := c.manager.localCause(causeOutOfTouch, "the manager stopped: "+context.Cause(why).Error())
	for _, e := range c.entries {
		c.endContexts(e, cause)
		e.gone, held = true, held || e.held
		c.tellContexts(e)
	}
	c.run, c.entries, c.bySubject, c.byParent = nil, nil, nil, nil
	c.setSynced(false, nil)
	return held
}
