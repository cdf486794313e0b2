package longhorn

import (
	"context"
	"errors"
	"fmt"
	"slices"

	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// errAttached means that Kubernetes, or another lock, got to the node first.
var errAttached = errors.New("the volume was attached meanwhile")

// removeLocked removes the node's ticket under a lock. The lock goes only once the
// removal has landed or never can.
func (b *Backend) removeLocked(ctx context.Context, seen State, node string, action belay.Action) (belay.Progress, error) {
	id, tickets := TicketID(seen.Name, node), seen.ticketsRead.object(seen.Namespace, seen.Name)
	var held *storagev1.VolumeAttachment
	var inDoubt bool
	progress, err := b.write(ctx, lh.Attachments.Reference(tickets), action, func(ctx context.Context) (err error) {
		lock := lh.Lock{Namespace: seen.Namespace, Volume: seen.Name, Node: node, Version: tickets.GetResourceVersion()}
		if held, err = kube.Attachments.Create(ctx, b.client, lock.Object(id)); err != nil {
			return err
		}
		err = b.removeUnder(ctx, held, tickets)
		_, refused := kube.BlockerFor(err)
		inDoubt = err != nil && !refused && !kube.IsStale(err) && !errors.Is(err, errAttached)
		return err
	})
	if apierrors.IsAlreadyExists(err) || errors.Is(err, errAttached) {
		progress, err = belay.Progress{RequeueAfter: engine.Soon}, nil
	}
	if held == nil {
		return progress, err
	}
	// The step's own time may be what ran out.
	ctx, cancel := kube.Fresh(context.WithoutCancel(ctx))
	defer cancel()
	var failure error
	if inDoubt {
		failure = b.outdateRemoval(ctx, held)
	}
	if failure == nil {
		failure = b.deleteLock(ctx, held)
	}
	if failure != nil {
		progress.Done, progress.RequeueAfter = false, pollInterval
		progress, failure = engine.Result(progress, failure)
	}
	return progress, errors.Join(err, failure)
}

// removeUnder removes the ticket that the lock is named after.
func (b *Backend) removeUnder(ctx context.Context, held *storagev1.VolumeAttachment, tickets metav1.Object) error {
	lock, _ := lh.LockIn(held)
	// Since the caller's proof, an attach may have come and lost its VolumeAttachment.
	if blockers, err := b.mounted(ctx, lock.Volume, lock.Node); err != nil {
		return err
	} else if len(blockers) > 0 {
		return errAttached
	}
	patch := markLock(lock.Node, held)
	patch["spec"] = kube.Fields{"attachmentTickets": kube.Fields{held.Name: nil}}
	_, err := lh.Attachments.Patch(ctx, b.client, tickets, patch)
	return err
}

// Unlock releases the lock that [Backend.RemoveTicket] has left on a node, if any:
// see volume.Attachment.Locked. That is safe even if its holder lives, whose removal
// it first makes impossible or, if Longhorn takes no other change, makes itself. It is
// done when that lock has gone, and needs the same rights.
func (b *Backend) Unlock(ctx context.Context, handle, node string) (belay.Progress, error) {
	object, err := kube.Attachments.Get(ctx, b.client, "", TicketID(handle, node))
	if err != nil {
		return engine.Result(belay.Progress{RequeueAfter: pollInterval}, err)
	}
	if _, locked := lh.LockIn(object); !locked {
		return belay.Progress{Done: true}, nil
	}
	return b.breakLock(ctx, object)
}

func (b *Backend) breakLock(ctx context.Context, held *storagev1.VolumeAttachment) (belay.Progress, error) {
	lock, _ := lh.LockIn(held)
	action := belay.Action{Verb: "unlock", Object: kube.Attachments.RefTo(held), Detail: "left on node " + lock.Node}
	progress, err := b.write(ctx, kube.Attachments.Reference(held), action, func(ctx context.Context) error {
		if err := b.outdateRemoval(ctx, held); err != nil {
			return err
		}
		return b.deleteLock(ctx, held)
	})
	if errors.Is(err, errAttached) {
		// A kubelet also reports a volume that a pod only waits for.
		return waitFor([]belay.Blocker{{
			Reason: ReasonRemovalRefused, Object: action.Object,
			Message: fmt.Sprintf("Longhorn lets this lock go only with its ticket, and node %s reports volume %s in use.", lock.Node, lock.Volume),
			Remedy:  "Stop the workload that waits for the volume on that node, and start it again once the lock has gone.",
		}}), nil
	}
	return progress, err
}

// outdateRemoval moves the tickets past the version on which the holder's removal
// is conditional. A request that timed out, or whose sender is paused, can land at
// any time.
func (b *Backend) outdateRemoval(ctx context.Context, held *storagev1.VolumeAttachment) error {
	lock, _ := lh.LockIn(held)
	tickets, err := lh.Attachments.Get(ctx, b.client, lock.Namespace, lock.Volume)
	if errors.Is(err, kube.ErrNotServed) {
		return nil
	}
	if tickets == nil || tickets.ResourceVersion != lock.Version {
		return err
	}
	marked, err := lh.Attachments.Patch(ctx, b.client, tickets, markLock(lock.Node, held))
	// Longhorn refuses every change that keeps a ticket which it cannot serve, such as
	// the second of a volume that is not attached. Only the removal itself is left.
	if kube.IsDenied(err) {
		err = b.removeUnder(ctx, held, tickets)
	} else if err == nil && marked.ResourceVersion == lock.Version {
		err = engine.ErrUndone
	}
	if kube.IsStale(err) {
		return nil
	}
	return err
}

// markLock returns a patch that changes the tickets' object, as no two locks share a UID.
func markLock(node string, held *storagev1.VolumeAttachment) kube.Fields {
	return kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{lh.AnnotationLastLock: node + "/" + string(held.UID)}}}
}

// deleteLock leaves alone whatever has taken the name since.
func (b *Backend) deleteLock(ctx context.Context, held *storagev1.VolumeAttachment) error {
	return retry.OnError(retry.DefaultRetry, kube.IsStale, func() error {
		object, err := kube.Attachments.Get(ctx, b.client, "", held.Name)
		if object == nil || object.UID != held.UID {
			return err
		}
		others := slices.DeleteFunc(object.Finalizers, func(name string) bool { return name == lh.LockFinalizer })
		object, err = kube.Attachments.Patch(ctx, b.client, object, kube.Fields{"metadata": kube.Fields{"finalizers": others}})
		if err != nil || object.DeletionTimestamp != nil {
			return err
		}
		return kube.Attachments.Delete(ctx, b.client, object)
	})
}
