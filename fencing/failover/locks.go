package failover

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leaselock"
)

const (
	// lockDuration is how long a dead process keeps others waiting.
	lockDuration = time.Minute
	lockRenewal  = 10 * time.Second
	// controlPlaneLock is kept beside the evidence.
	controlPlaneLock = "control-plane"
)

// locks returns the node's lock, which is medik8s' too, and the one that lets a
// single control-plane node be down by our doing.
func (c *Controller) locks(name string, node *corev1.Node) (own, controlPlane *leaselock.Lock, err error) {
	opts := leaselock.Options{Holder: c.policy.LockHolder, Duration: lockDuration}
	if node != nil {
		opts.Owners = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: name, UID: node.UID}}
	}
	if own, err = leaselock.New(c.client.Host, c.policy.LockNamespace, kube.Shorten("node-"+name), opts); err != nil {
		return nil, nil, err
	}
	opts.Holder = "node " + name
	controlPlane, err = leaselock.New(c.client.Host, c.policy.store.Namespace, controlPlaneLock, opts)
	return own, controlPlane, err
}

// lock takes or renews the locks that the node needs.
func (c *Controller) lock(ctx context.Context, node *corev1.Node) error {
	own, controlPlane, err := c.locks(node.Name, node)
	if err != nil {
		return err
	}
	if roles := peerOf(node); roles.controlPlane || roles.etcd {
		if _, err := controlPlane.TryAcquire(ctx); err != nil {
			return lockError(err)
		}
	}
	if _, err := own.TryAcquire(ctx); apierrors.IsNotFound(err) {
		return blocked{belay.Blocker{
			Reason: belay.ReasonInvalidInput, Object: kube.Namespaces.Ref("", c.policy.LockNamespace),
			Message: "The namespace of the node locks does not exist.", Remedy: "Create it.",
		}}
	} else if err != nil {
		return lockError(err)
	}
	c.memory.setLocked(node.Name, true)
	return nil
}

// keepLocks may fail: losing a lock forbids only power actions, and those take it again.
func (a *executor) keepLocks(ctx context.Context) {
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	if err := a.lock(ctx, a.node); err != nil {
		a.client.Logger(ctx).V(1).Info("Cannot keep the node's lock", "node", a.name, "error", err.Error())
	}
}

func (c *Controller) unlock(ctx context.Context, name string) error {
	own, controlPlane, err := c.locks(name, nil)
	if err == nil && (c.policy.PowerOff || c.policy.fencesStorage()) {
		err = errors.Join(controlPlane.Release(ctx), own.Release(ctx))
	}
	if err == nil {
		c.memory.setLocked(name, false)
	}
	return err
}

func lockError(err error) error {
	var held *leaselock.HeldError
	if !errors.As(err, &held) {
		return err
	}
	return blocked{belay.Blocker{
		Reason: ReasonLocked, Object: held.Lease,
		Message: fmt.Sprintf("The lock is held by %q.", held.Holder),
		Remedy:  "Let the holder finish. Any evidence that it leads to is acted on.",
	}}
}
