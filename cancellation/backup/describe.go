package backup

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

var (
	backups  = operation.Resource{GroupVersionResource: harvester.Backups.GVR, Kind: harvester.Backups.Kind}
	restores = operation.Resource{GroupVersionResource: harvester.Restores.GVR, Kind: harvester.Restores.Kind}
	vms      = operation.Resource{GroupVersionResource: kubevirt.VMs.GVR, Kind: kubevirt.VMs.Kind}
)

// state is a backup or a restore, as one step sees it.
type state interface {
	// status lacks the facts and the undoing, which take the parts.
	status() operation.Status
	observeParts(ctx context.Context, c *Controller) error
	// facts are what must be known to verify an abort once the object is gone.
	facts() map[string]string

	// observeDependents reads what an abort's deletion would harm.
	observeDependents(ctx context.Context, c *Controller) error
	undo() operation.Undo
	// reread returns a copy with all read again that could forbid a deletion.
	reread(ctx context.Context, c *Controller) (state, error)
}

func (c *Controller) observeBackup(ctx context.Context, seen operation.Seen[harvester.Backup]) (operation.Status, error) {
	return c.describe(ctx, newBackupState(seen)), nil
}

func (c *Controller) observeRestore(ctx context.Context, seen operation.Seen[harvester.Restore]) (operation.Status, error) {
	s := &restoreState{subject: seen.Subject, restore: seen.Object, mayDelete: c.mayDeleteVM}
	if err := s.observeVM(ctx, c, seen.Facts); err != nil {
		return operation.Status{}, err
	}
	status := c.describe(ctx, s)
	if s.restore == nil && s.vm == nil {
		// Harvester can make the VM late, and before the claims that were just read had gone.
		if err := s.observeVM(ctx, c, seen.Facts); err != nil || s.vm != nil {
			return operation.Status{}, cmp.Or(err, kube.ErrChanged)
		}
	}
	return status, nil
}

// describe never says Stalled. Harvester reports no health, so only a request calls it off.
func (c *Controller) describe(ctx context.Context, s state) operation.Status {
	status := s.status()
	if abortable(status) {
		status.Incomplete = s.observeParts(ctx, c)
	}
	status.Facts = s.facts()
	status.Undo = func(ctx context.Context) (operation.Undo, error) {
		if err := s.observeDependents(ctx, c); err != nil {
			return operation.Undo{}, err
		}
		undo := s.undo()
		undo.Again = func(ctx context.Context) (operation.Undo, error) {
			now, err := s.reread(ctx, c)
			if err != nil || !abortable(now.status()) {
				return operation.Undo{}, err
			}
			return now.undo(), nil
		}
		return undo, nil
	}
	return status
}

func abortable(s operation.Status) bool { return s.Finished == "" && s.Committed == "" }

func failing(object belay.Ref) []belay.Blocker {
	return []belay.Blocker{{
		Reason: ReasonFailing, Object: object,
		Message: "Harvester reports an error in its status, and retries with no time limit.", Remedy: "Read its status and clear the cause, or abort it.",
	}}
}

func deleting(object metav1.Object) bool { return object.GetDeletionTimestamp() != nil }

// lingers ends a sentence about an object that should have gone.
func lingers(object metav1.Object) string {
	if !deleting(object) {
		return "has not been deleted"
	}
	return fmt.Sprintf("is deleted, and held by %s", strings.Join(object.GetFinalizers(), ", "))
}
