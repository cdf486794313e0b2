// Package leaselock is the lock of package lease, with the calls that let a step hold it.
package leaselock

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/clock"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
)

const (
	annotationEpoch     = "cancellation.harvesterhci.io/epoch"
	defaultLockDuration = 15 * time.Second
	// clockDoubt is how far two readers of cluster time may disagree. A lock's
	// times are written this much early, because medik8s takes a Lease renewed in
	// its future to be free. Another's are read twice this much late: once to
	// undo that, and once for the doubt.
	clockDoubt = time.Second
	// minLockDuration: the last third of a tenure, in which its holder has already
	// stopped, must cover the time written early.
	minLockDuration = 3 * clockDoubt
)

// Lock is an exclusive lock on one Lease.
type Lock struct {
	store     *leases.Store
	clock     clock.WithTickerAndDelayedExecution
	namespace string
	name      string
	opts      Options
	// running is full during a Run. The Lease cannot tell two calls apart.
	running chan struct{}
}

// Options are described in package lease.
type Options struct {
	Holder   string
	Duration time.Duration
	Owners   []metav1.OwnerReference
	Leases   leases.Client
}

// Grant is one unbroken tenure of a lock.
type Grant struct {
	Epoch   int64
	Expires time.Time
}

// HeldError says that someone else holds a lock.
type HeldError struct {
	Lease  belay.Ref
	Holder string
	// Until is when the lock can be taken unless it is renewed, in cluster time.
	Until time.Time
}

func (e *HeldError) Error() string {
	return fmt.Sprintf("%s is held by %q until %s", e.Lease, e.Holder, e.Until.UTC().Format(time.RFC3339))
}

// ErrLost says that a tenure has ended, or can no longer be shown to last.
var ErrLost = errors.New("the lock was lost")

// New returns a lock on the named Lease, which need not exist. It does no I/O.
func New(host belay.Host, namespace, name string, opts Options) (*Lock, error) {
	store, err := leases.NewStore(host, namespace, leases.StoreOptions{Leases: opts.Leases})
	if err != nil {
		return nil, err
	}
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		return nil, fmt.Errorf("lock name %q: %s", name, strings.Join(problems, "; "))
	}
	opts.Duration = cmp.Or(opts.Duration, defaultLockDuration)
	if opts.Duration < minLockDuration || opts.Duration%time.Second != 0 || opts.Duration > math.MaxInt32*time.Second {
		return nil, fmt.Errorf("lock %s: duration %s is not a whole number of seconds from %d to %d", name, opts.Duration, minLockDuration/time.Second, math.MaxInt32)
	}
	if opts.Holder == "" {
		var unique [8]byte
		if _, err := rand.Read(unique[:]); err != nil {
			return nil, fmt.Errorf("lock %s: make a holder's name: %w", name, err)
		}
		opts.Holder = fmt.Sprintf("%s_%x", kube.WithDefaults(host).Name, unique)
	}
	return &Lock{store: store, clock: kube.WithDefaults(host).Clock, namespace: namespace, name: name, opts: opts, running: make(chan struct{}, 1)}, nil
}

// TryAcquire takes the lock, or renews it if this holder has it. It does not
// wait: if another has it, the error is a *HeldError.
func (l *Lock) TryAcquire(ctx context.Context) (Grant, error) {
	held, err := l.store.Edit(ctx, l.name, nil, l.take)
	if err != nil {
		return Grant{}, err
	}
	if epochOf(held) == 0 {
		if held, err = l.store.Edit(ctx, l.name, held, l.stampEpoch); err != nil {
			return Grant{}, err
		}
	}
	return Grant{Epoch: epochOf(held), Expires: expiry(held)}, nil
}

func (l *Lock) take(ctx context.Context, lease *coordinationv1.Lease) (*coordinationv1.Lease, error) {
	now, err := l.store.Now(ctx)
	if err != nil {
		return nil, err
	}
	if lease == nil {
		lease = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{OwnerReferences: l.opts.Owners}}
	}
	live := holderOf(lease) != "" && now.Before(freeAt(lease))
	if live && holderOf(lease) != l.opts.Holder {
		return nil, l.heldError(lease)
	}
	if !live {
		delete(lease.Annotations, annotationEpoch)
		lease.Spec.HolderIdentity = &l.opts.Holder
		lease.Spec.AcquireTime = &metav1.MicroTime{Time: now.Add(-clockDoubt)}
		lease.Spec.LeaseTransitions = ptr.To(min(ptr.Deref(lease.Spec.LeaseTransitions, -1), math.MaxInt32-1) + 1)
	}
	return l.extend(lease, now), nil
}

func (l *Lock) extend(lease *coordinationv1.Lease, now time.Time) *coordinationv1.Lease {
	lease.Spec.RenewTime = &metav1.MicroTime{Time: now.Add(-clockDoubt)}
	lease.Spec.LeaseDurationSeconds = ptr.To(int32(l.opts.Duration / time.Second))
	return lease
}

// stampEpoch records a resourceVersion from within the tenure as its epoch. A
// counter in the Lease would start again when the Lease is deleted.
func (l *Lock) stampEpoch(_ context.Context, lease *coordinationv1.Lease) (*coordinationv1.Lease, error) {
	switch {
	case lease == nil:
		return nil, l.lost("it was deleted")
	case holderOf(lease) != l.opts.Holder:
		return nil, l.heldError(lease)
	case epochOf(lease) != 0:
		return nil, nil
	}
	if _, err := strconv.ParseInt(lease.ResourceVersion, 10, 64); err != nil {
		return nil, fmt.Errorf("%s: its resourceVersion cannot serve as an epoch: %w", l.ref(), err)
	}
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, annotationEpoch, lease.ResourceVersion)
	return lease, nil
}

// Release frees the lock if this holder has it, and otherwise does nothing.
func (l *Lock) Release(ctx context.Context) error {
	return l.release(ctx, func(lease *coordinationv1.Lease) bool { return holderOf(lease) == l.opts.Holder })
}

func (l *Lock) release(ctx context.Context, ours func(*coordinationv1.Lease) bool) error {
	for {
		lease, err := l.store.Get(ctx, l.name)
		if lease == nil || !ours(lease) {
			return err
		}
		if err := l.store.Delete(ctx, lease); !kube.IsStale(err) {
			return err
		}
	}
}

func (l *Lock) ref() belay.Ref { return kube.Leases.Ref(l.namespace, l.name) }

func (l *Lock) heldError(lease *coordinationv1.Lease) error {
	return &HeldError{Lease: l.ref(), Holder: holderOf(lease), Until: freeAt(lease)}
}

func holderOf(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }

func epochOf(lease *coordinationv1.Lease) int64 {
	epoch, err := strconv.ParseInt(lease.Annotations[annotationEpoch], 10, 64)
	if err != nil {
		return 0
	}
	return epoch
}

func expiry(lease *coordinationv1.Lease) time.Time {
	from := cmp.Or(lease.Spec.RenewTime, lease.Spec.AcquireTime)
	if from == nil {
		return time.Time{}
	}
	return from.Add(time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0)) * time.Second)
}

func freeAt(lease *coordinationv1.Lease) time.Time { return expiry(lease).Add(2 * clockDoubt) }
