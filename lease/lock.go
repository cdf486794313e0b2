package lease

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/leaselock"
	"github.com/belay-k8s/belay/internal/leases"
)

// Lock is an exclusive lock on one Lease, held until renewTime plus
// leaseDurationSeconds and released by deletion. Those are also the rules of
// medik8s' node Leases, so the two exclude each other.
type Lock leaselock.Lock

// LockOptions configure a Lock.
type LockOptions struct {
	// Holder is the holderIdentity. Locks with the same Holder hold together,
	// which lets a restarted process carry on. The default is unique.
	Holder string
	// Duration is how long the lock lasts without renewal, in whole seconds. The
	// default is 15 seconds, and the least 3.
	Duration time.Duration
	// Owners are set on a Lease that the lock creates. They must be
	// cluster-scoped or in its namespace.
	Owners []metav1.OwnerReference
	// Leases, if set, is used instead of the host's client. It is client-go's
	// clientset.CoordinationV1().Leases(namespace), for the same namespace.
	Leases leases.Client
}

// Grant is one unbroken tenure of a lock.
type Grant struct {
	// Epoch is greater than that of every earlier tenure, even if the Lease was
	// deleted in between. It is a resourceVersion, so it grows in leaps.
	Epoch int64
	// Expires is when the lock runs out unless renewed, in cluster time.
	Expires time.Time
}

// ErrLost says that a tenure has ended, or can no longer be shown to last.
var ErrLost = leaselock.ErrLost

// NewLock returns a lock on the named Lease, which need not exist. It does no I/O.
func NewLock(host belay.Host, namespace, name string, opts LockOptions) (*Lock, error) {
	lock, err := leaselock.New(host, namespace, name, leaselock.Options(opts))
	return (*Lock)(lock), err
}

// Run waits for the lock, calls work while renewing it, and releases it only
// when work has returned. The context of work ends as soon as the lock is taken
// or deleted, or when two thirds of its duration pass without a renewal; its
// cause then matches ErrLost and context.Canceled, and Run's error does too. If
// acquiring it keeps taking that long, Run returns ErrLost and never calls work.
//
// Calls on one Lock take turns, as those on different Locks do.
func (l *Lock) Run(ctx context.Context, work func(ctx context.Context, grant Grant) error) error {
	return (*leaselock.Lock)(l).Run(ctx, func(ctx context.Context, grant leaselock.Grant) error { return work(ctx, Grant(grant)) })
}
