package cancellation

import (
	"context"
	"errors"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
)

// deletionPoll is how often, at first, a deleted Lease that waits for its outcome is
// checked for holding up its namespace.
const deletionPoll = 5 * time.Second

func lastAttended(t Token) time.Time {
	return latest(latest(t.Opened, t.Renewed), latest(t.decided(), t.attended))
}

// collectAt is when collection should first look at the token.
func (m *Manager) collectAt(t Token) time.Time {
	switch {
	case !t.Deleted.IsZero():
		return time.Time{}
	case t.Settled():
		return latest(t.SettledAt, t.decided()).Add(m.opts.Retention)
	}
	return lastAttended(t).Add(m.opts.AbandonAfter)
}

// collect removes a token, just read, whose time has come. It returns the time
// before which there is no point in trying again.
func (m *Manager) collect(ctx context.Context, t Token) (notBefore time.Time, err error) {
	now, _ := m.store.Estimate()
	switch {
	case now.Before(m.collectAt(t)):
		return time.Time{}, nil
	case !t.Deleted.IsZero():
		if !t.Settled() || t.owned() {
			ends := m.graceEnds(t)
			if t.Settled() && t.resource != "" && !now.Before(ends) && !m.abandoned(ctx, t) {
				ends = now.Add(min(time.Hour, m.opts.AbandonAfter))
			}
			if notBefore, ok := m.inGrace(ctx, t.Deleted, ends); ok {
				return notBefore, nil
			}
		}
		return now.Add(recheck), m.free(ctx, t)
	case (!t.Settled() || t.resource != "") && !m.abandoned(ctx, t):
		return now.Add(min(time.Hour, m.opts.AbandonAfter)), nil
	}
	return now.Add(recheck), m.discard(ctx, t, now)
}

// graceEnds is when a deleted Lease stops waiting for its outcome. If a cancelled one
// went while its operation ran, the owner would open a new token and carry on.
func (m *Manager) graceEnds(t Token) time.Time {
	if t.Settled() { // Until it goes, Own does not run the operation again.
		return t.SettledAt.Add(m.opts.Retention)
	}
	if t.State == Cancelled || t.owned() {
		return latest(t.Deleted, lastAttended(t)).Add(m.opts.AbandonAfter)
	}
	return t.Deleted.Add(m.opts.DeletionGrace)
}

// inGrace reports whether a Lease deleted at that time may still wait for its
// outcome, and if so when to ask again. None waits in a namespace that is going.
func (m *Manager) inGrace(ctx context.Context, deleted, ends time.Time) (time.Time, bool) {
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	now, _ := m.store.Estimate()
	left, poll := ends.Sub(now), min(max(deletionPoll, now.Sub(deleted)/10), time.Minute)
	return now.Add(min(poll, left)), left > 0 && !namespaceTerminating(m.store.ReadClock(ctx))
}

// freeMalformed lets go of a deleted Lease that cannot be understood, and so cannot
// be settled. One in another format gets its grace: a newer release may settle it.
func (m *Manager) freeMalformed(ctx context.Context, name string) (notBefore time.Time, err error) {
	_, err = m.store.Edit(ctx, name, nil, func(ctx context.Context, lease *coordinationv1.Lease) (*coordinationv1.Lease, error) {
		now, _ := m.store.Estimate()
		if notBefore = now.Add(recheck); lease == nil || lease.DeletionTimestamp == nil {
			return nil, nil
		}
		_, malformed := decode(lease, m.opts.NamePrefix)
		waiting := false
		if lease.Annotations[keyVersion] != formatVersion {
			notBefore, waiting = m.inGrace(ctx, deletedAt(lease), deletedAt(lease).Add(m.opts.DeletionGrace))
		}
		return withoutFinalizer(lease, malformed != nil && !waiting), nil
	})
	return notBefore, err
}

// abandoned reports whether an unattended token's operation is over, rather than
// its owner away.
func (m *Manager) abandoned(ctx context.Context, t Token) bool {
	if !t.HealthTested && t.State != Committed {
		return t.State == Cancelled // An active one is still inside its window.
	}
	gone, err := m.subjectGone(ctx, t.Subject, t.resource)
	if err != nil {
		m.client.Logger(ctx).Error(err, "Keeping a token, as its subject may exist", "lease", t.Lease.String())
	}
	return gone
}

func (m *Manager) subjectGone(ctx context.Context, s Subject, resource string) (bool, error) {
	if m.client.Client == nil || s.APIVersion == "" {
		return false, errors.New("looking for it takes belay.Host.Client and the subject's apiVersion")
	}
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	uid, _ := leases.SplitUID(s.UID)
	found, err := resourceOf(s, resource).Get(ctx, m.client, s.Namespace, s.Name)
	if resource != "" && errors.Is(err, kube.ErrNotServed) {
		return true, nil // Own did read it there, so its CRD has gone.
	}
	return err == nil && (found == nil || found.UID != uid), err
}

// discard deletes the token, unless someone has come back to it since it was seen.
// It drops the finalizer first, or the deletion would read as a request to cancel.
func (m *Manager) discard(ctx context.Context, seen Token, now time.Time) error {
	var due bool
	stored, err := m.store.Edit(ctx, seen.Lease.Name, nil, func(_ context.Context, lease *coordinationv1.Lease) (*coordinationv1.Lease, error) {
		if due = false; lease == nil {
			return nil, nil
		}
		t, err := decode(lease, m.opts.NamePrefix)
		due = err == nil && t.leaseUID == seen.leaseUID && !now.Before(m.collectAt(t))
		return withoutFinalizer(lease, due), err
	})
	if err != nil || !due {
		return err
	}
	if err := m.store.Delete(ctx, stored); err != nil {
		if kube.IsStale(err) {
			return nil
		}
		return err
	}
	if !seen.Settled() {
		m.announce(ctx, seen, corev1.EventTypeWarning, "TokenAbandoned", "Collected "+seen.Lease.String()+", which nobody settled.")
	}
	return nil
}

// withoutFinalizer returns the Lease to store, or nil if there is no need.
func withoutFinalizer(lease *coordinationv1.Lease, wanted bool) *coordinationv1.Lease {
	if !wanted || !slices.Contains(lease.Finalizers, finalizerUnsettled) {
		return nil
	}
	(&record{lease: lease}).dropFinalizer()
	return lease
}
