package storage

import (
	"cmp"
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	volumelonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

const (
	cloneName = "clone"
	notCloned = "is not being cloned by Longhorn"
)

// clone keeps its volume until the claim has gone. Only then can nobody start to use it,
// so only then does an unfinished copy show that nothing would be lost.
type clone struct {
	*binding
	handle string
}

func observeClone(ctx context.Context, c *kube.Client, seen operation.Seen[corev1.PersistentVolumeClaim]) (_ operation.Status, err error) {
	if seen.Token.State == cancellation.Cancelled {
		ctx = kube.Live(ctx) // The view does not keep a volume's record.
	} else if claim := seen.Object; claim != nil && !clones(claim) {
		return operation.Status{Finished: notCloned}, nil
	}
	uid, _ := leases.SplitUID(seen.Subject.UID)
	s := clone{handle: provisionedFor(uid)}
	if s.binding, err = observeBinding(ctx, c, cloneName, seen, s.handle); err != nil {
		return operation.Status{}, err
	}
	if s.volume == nil {
		if s.backend, err = longhorn.Volumes.Get(ctx, c, c.LonghornNamespace, s.handle); err != nil {
			return operation.Status{}, err
		}
	}
	status := s.sealed(seen.Token, s.status())
	// A retained volume may have the record of an abort that lost its token.
	kept := s.volume != nil && s.volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	if status.Lost || kept && status.Finished != "" {
		err = kube.NeedLive(ctx) // The view may only lag, and would not wake a step that is done.
	}
	return status, err
}

// provisionedFor names both the PersistentVolume and Longhorn's volume.
func provisionedFor(claim types.UID) string { return "pvc-" + string(claim) }

// clones is false of a claim that was restored or made again, whatever source it names.
func clones(claim *corev1.PersistentVolumeClaim) bool {
	source := ptr.Deref(claim.Spec.DataSource, corev1.TypedLocalObjectReference{})
	return source.Kind == kube.Claims.Kind && ptr.Deref(source.APIGroup, "") == "" &&
		claim.Annotations["volume.kubernetes.io/storage-provisioner"] == volumelonghorn.Driver &&
		(claim.Spec.VolumeName == "" || claim.Spec.VolumeName == provisionedFor(claim.UID))
}

// whole is also true of a volume that Longhorn did not make as a clone.
func (s clone) whole() bool {
	return s.backend != nil && !deleting(s.backend) && (s.backend.Cloned() || s.backend.Spec.DataSource == "")
}

func (s clone) status() (status operation.Status) {
	status.Undo = s.undo
	switch {
	case s.recorded():
		status.Withdrawn = "an abort of it was begun"
	case s.claim != nil && !clones(s.claim):
		status.Finished = notCloned
	case s.claim != nil && s.claim.Spec.VolumeName != "" && (s.volume == nil || s.backend == nil):
		status.Finished, status.Lost = "has no Longhorn volume", true
	case s.whole() && (s.claim != nil || s.successor != nil && s.successor.UID == boundTo(s.volume)):
		status.Finished = "has been cloned"
	case s.backend != nil && s.backend.Status.Clone.State == "failed":
		status.Blockers = []belay.Blocker{{
			Reason: ReasonFailing, Object: longhorn.Volumes.RefTo(s.backend), Message: "Longhorn's last attempt at the copy failed.", Remedy: "Read the volume's Events and clear the cause, or abort it.",
		}}
	}
	return status
}

func (s clone) undo(ctx context.Context) (u operation.Undo, err error) {
	switch {
	case s.claim == nil && s.recorded() && (s.whole() || boundTo(s.volume) != s.record.UID):
		s.restore(&u)
	case s.claim == nil && s.recorded():
		s.forget(&u)
	case s.claim == nil:
		if s.volume != nil {
			remains(&u, kube.Volumes, s.volume, "Check Longhorn's provisioner. A volume whose reclaim policy is Retain is yours to delete.")
		}
		if s.backend != nil {
			remains(&u, longhorn.Volumes, s.backend, "Check Longhorn's provisioner and managers.")
		}
		err = awaitTicket(ctx, s.client, &u, longhorn.CloneTicketID(s.handle))
	case s.recorded() && s.whole() && !deleting(s.claim):
		s.giveUp(&u)
	case s.volume == nil && s.backend != nil:
		// It could be neither retained nor brought back.
		u.Block(ReasonAwaited, s.subject.Ref(), "Longhorn has begun the copy, and Kubernetes has yet to bind the claim to it.", "Check Longhorn's provisioner.")
	case s.volume != nil && cmp.Or(s.record.Policy, s.volume.Spec.PersistentVolumeReclaimPolicy) != corev1.PersistentVolumeReclaimDelete:
		u.Block(ReasonRefused, kube.Volumes.RefTo(s.volume), "Its reclaim policy keeps it, so deleting its claim would not stop the copy.", "Set the policy to Delete, or let it finish.")
	default:
		err = s.remove(ctx, &u, "the clone was cancelled before it finished")
	}
	return u, err
}
