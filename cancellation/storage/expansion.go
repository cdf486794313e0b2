package storage

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

const (
	expansionName = "expansion"
	factVolume    = "volume"
	factSize      = "size"
)

type expansion struct{ *binding }

func observeExpansion(ctx context.Context, c *kube.Client, seen operation.Seen[corev1.PersistentVolumeClaim]) (operation.Status, error) {
	if seen.Token.State == "" && (seen.Object == nil || !asksForMore(seen.Object) || deleting(seen.Object)) {
		return operation.Status{Finished: "is not being expanded"}, nil
	}
	// The view keeps neither a volume's size nor its record.
	b, err := observeBinding(kube.Live(ctx), c, expansionName, seen, seen.Facts[factVolume])
	if err != nil {
		return operation.Status{}, err
	}
	return b.sealed(seen.Token, expansion{b}.status(seen.Facts[factSize])), nil
}

func asksForMore(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Status.Phase == corev1.ClaimBound && claim.Spec.Resources.Requests.Storage().Cmp(*claim.Status.Capacity.Storage()) > 0
}

func (e expansion) has(condition corev1.PersistentVolumeClaimConditionType) bool {
	return slices.ContainsFunc(e.claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return c.Type == condition && c.Status == corev1.ConditionTrue
	})
}

// grown reports whether the volume has the size that the claim asks for.
func (e expansion) grown() bool {
	return e.volume.Spec.Capacity.Storage().Cmp(*e.claim.Spec.Resources.Requests.Storage()) >= 0
}

// growing reports whether Longhorn has accepted a size that Kubernetes does not show yet.
func (e expansion) growing() bool {
	return e.backend != nil && e.backend.Outgrows(e.volume.Spec.Capacity.Storage().Value())
}

func (e expansion) status(oldSize string) (status operation.Status) {
	status.Undo = e.undo
	if e.claim != nil && e.volume != nil && !e.grown() {
		status.Facts = map[string]string{factVolume: e.volume.Name, factSize: e.volume.Spec.Capacity.Storage().String()}
	}
	switch {
	case e.recorded():
		status.Withdrawn = "an abort of it was begun"
	case e.claim == nil:
		// A request that was already on its way can reach Longhorn after the claim has gone.
		if e.successor != nil && (e.growing() || oldSize != "" && e.volume.Spec.Capacity.Storage().String() != oldSize) {
			status.Finished, status.Note = "grew while its claim was being replaced", "If the new claim shows the old size, ask for the larger one again."
		}
	case e.volume == nil:
		status.Finished = "has no Longhorn volume"
	case !asksForMore(e.claim) || e.grown() && e.has(corev1.PersistentVolumeClaimFileSystemResizePending):
		status.Finished = "has grown to " + e.volume.Spec.Capacity.Storage().String()
	case e.grown():
		status.Committed = "its volume has grown"
	case e.has("ControllerResizeError"):
		status.Blockers = []belay.Blocker{{
			Reason: ReasonFailing, Object: e.subject.Ref(), Message: "The resizer reports an error, and retries with no time limit.", Remedy: "Read the claim's Events and clear the cause, or abort it.",
		}}
	}
	return status
}

func (e expansion) undo(ctx context.Context) (u operation.Undo, err error) {
	switch {
	case !e.recorded() && (e.claim == nil || deleting(e.claim)):
		if e.successor != nil {
			u.Note = fmt.Sprintf("The claim was made again, and its volume %s is still %s.", e.volume.Name, e.volume.Spec.Capacity.Storage())
		}
	case e.claim == nil:
		e.restore(&u)
	case deleting(e.claim) || !e.grown() && !e.growing():
		err = e.remove(ctx, &u, "only a new claim can ask for the old size")
	case e.recorded():
		e.giveUp(&u)
	default:
		// Longhorn's own cancel lowers the size after a look at the engine, which may grow meanwhile.
		u.Block(ReasonAwaited, longhorn.Volumes.Ref(e.client.LonghornNamespace, e.volume.Spec.CSI.VolumeHandle), "Longhorn has accepted the new size, and belay never lowers it.",
			"Let it finish. If it keeps failing, run `kubectl belay explain` on the claim, and clear the cause.")
	}
	return u, err
}
