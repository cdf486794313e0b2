package failover

import (
	"context"
	"maps"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/networkfence"
	"github.com/belay-k8s/belay/internal/storagefence"
)

func (c *Controller) networkFence() networkfence.Fencer {
	return networkfence.Fencer{Client: c.client, Namespace: c.policy.store.Namespace, Classes: c.policy.NetworkFenceClasses}
}

// readFence finds a fence that has begun even if the options no longer ask for one. It
// reads after the Node, whose taint comes after the fence and goes after it. A fence that
// cannot be decoded holds up no power action.
func (c *Controller) readFence(ctx context.Context, s *snapshot) {
	if c.policy.fencesStorage() || hasStorageTaint(s.node) {
		st := &s.storage
		st.fence, st.stored, st.err = storagefence.Read(ctx, c.client, c.policy.store.Namespace, s.name)
		st.mayBeEmptied = st.err != nil && st.stored == nil && hasStorageTaint(s.node)
	}
}

// observeStorage reads what tending the node's fence needs.
func (c *Controller) observeStorage(ctx context.Context, s *snapshot) {
	st := &s.storage
	if ctx = kube.Live(ctx); st.fence != nil {
		if st.err = c.readFenceSteps(ctx, s); st.err != nil {
			st.mayBeEmptied = s.emptied()
			st.fence, st.steps = nil, nil
		}
	}
	c.memory.placeStorage(c.policy, s)
	if s.phase(c.policy) == phaseFence && !s.journal.Verified && s.emptied() {
		var err error
		if s.placement, err = c.readPlacement(ctx, s.name, s.journal.Workloads); err != nil {
			// What was read of it would show nothing missing.
			s.placement, st.err = nil, err
		}
	}
}

func (c *Controller) readFenceSteps(ctx context.Context, s *snapshot) (err error) {
	st, ended := &s.storage, s.storage.fence.Ended(s.node)
	var open []storagefence.Volume
	for _, w := range st.fence.Workloads {
		if ended || !w.Released {
			open = append(open, w.Volumes...)
		}
	}
	steps, err := c.nextSteps(ctx, s.name, open, ended)
	if err != nil {
		return err
	}
	st.steps = make([][]storagefence.Step, len(st.fence.Workloads))
	for i, w := range st.fence.Workloads {
		if ended || !w.Released {
			st.steps[i], steps = steps[:len(w.Volumes)], steps[len(w.Volumes):]
		}
	}
	if len(open) == 0 && (s.phase(c.policy) != phaseFence || s.journal.Verified) {
		return nil
	}
	if st.users, err = c.readDiskUsers(ctx, s.name); err != nil {
		return err
	}
	attachments, err := kube.Attachments.List(ctx, c.client, "", kube.OnNode(s.name))
	st.attached = map[string]bool{}
	for _, a := range attachments {
		st.attached[a.Name] = true
	}
	return err
}

// nextSteps asks each volume's driver, and keeps the volumes' order.
func (c *Controller) nextSteps(ctx context.Context, node string, volumes []storagefence.Volume, ended bool) ([]storagefence.Step, error) {
	steps := make([]storagefence.Step, len(volumes))
	ask := func(driver storagefence.Driver, network bool) error {
		var own []storagefence.Volume
		var at []int
		for i, v := range volumes {
			if (v.Class != "") == network {
				own, at = append(own, v), append(at, i)
			}
		}
		if len(own) == 0 {
			return nil
		}
		found, err := driver.Next(ctx, node, own, ended)
		for i, step := range found {
			steps[at[i]] = step
		}
		return err
	}
	return steps, kube.Together(
		func() error { return ask(longhorn.Fencer{Backend: c.longhorn}, false) },
		func() error { return ask(c.networkFence(), true) },
	)
}

// readOffers asks the drivers about the volumes that are not fenced, once the guards agree.
func (c *Controller) readOffers(ctx context.Context, s *snapshot) {
	st, pol := &s.storage, c.policy.forLease(s.lateAfter)
	if st.err != nil || s.journal.Verified || !pol.storageTurn(*s) || len(pol.storageGuards(*s)) > 0 {
		return
	}
	if st.fence == nil {
		if st.users, st.err = c.readDiskUsers(ctx, s.name); st.err != nil {
			return
		}
	}
	var pvs []*corev1.PersistentVolume
	for _, group := range st.unfenced() {
		for _, u := range group {
			for _, d := range u.disks {
				if d.key() != "" {
					pvs = append(pvs, d.pv)
				}
			}
		}
	}
	var drivers []storagefence.Driver
	if len(c.policy.NetworkFenceClasses) > 0 && len(pvs) > 0 {
		drivers = append(drivers, c.networkFence())
	}
	if c.policy.FenceLonghorn {
		drivers = append(drivers, longhorn.Fencer{Backend: c.longhorn})
	}
	st.offers = map[string]storagefence.Offer{}
	for _, driver := range drivers {
		// A backend that cannot be read holds up no other's volumes.
		offers, err := driver.Admit(ctx, s.node, s.outage, pvs)
		if maps.Copy(st.offers, offers); err != nil {
			st.unread = append(st.unread, storageUnreadable(s.ref(), err))
		}
	}
}

// placeStorage adds to a snapshot that has its fence's steps what this process remembers.
func (m *memory) placeStorage(p policy, s *snapshot) {
	m.edit(s.name, func(r *nodeState) {
		s.storage.lapsedFor = m.held(&r.lapsed, s.storage.lapsed(p, *s))
		s.storage.copyDue = m.copyDue(p, *r) && s.alive(p) && kube.NodeReady(s.node) && s.storage.stored == nil
	})
}

func (m *memory) copyDue(p policy, r nodeState) bool {
	return len(p.NetworkFenceClasses) > 0 && !p.DryRun && !m.clock.Now().Before(r.nextCopy)
}

// copied plans the next copy of a node's addresses. The interval grows from the boot on,
// since a sidecar starts after its node, and is asked for its addresses later still.
func (m *memory) copied(p policy, node string) {
	m.edit(node, func(r *nodeState) {
		r.nextCopy = m.clock.Now().Add(min(max(p.LookAfter, m.clock.Since(r.booted)), checkPeriod))
	})
}
