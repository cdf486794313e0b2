package finalizer

import (
	"context"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
)

// Override removes another controller's finalizer, and so skips whatever that
// controller had yet to do. It returns blockers until all of these hold:
//
//   - the name is in Options.Allow;
//   - the object is being deleted, and has been for Options.Grace;
//   - the guard passes.
//
// It first writes an Event that says who, what and why, whether or not the host
// has a recorder, and removes nothing if it cannot. It is done when the
// finalizer or the object has gone, by anyone's hand.
func (e *Editor) Override(ctx context.Context, obj Object, name string, guard Guard) (belay.Progress, error) {
	if err := guard.validate(name); err != nil {
		return belay.Progress{}, err
	}
	return e.step(ctx, obj, func(ctx context.Context, live *unstructured.Unstructured) (belay.Progress, error) {
		return e.override(ctx, obj, live, name, guard)
	})
}

func (e *Editor) override(ctx context.Context, obj Object, live *unstructured.Unstructured, name string, guard Guard) (belay.Progress, error) {
	if !has(live, name) {
		return belay.Progress{Done: true}, nil
	}
	deleted := live.GetDeletionTimestamp()
	if deleted == nil {
		return waiting(notDeleting(obj)), nil
	}
	// The guard speaks before the allow-list, so that nobody is told to allow a
	// finalizer that still protects something.
	if blockers, err := guard.check(ctx, live); err != nil || len(blockers) > 0 {
		return waiting(blockers...), err
	}
	if !slices.Contains(e.opts.Allow, name) {
		return waiting(belay.Blocker{
			Reason:  ReasonFinalizerNotAllowed,
			Object:  obj.ref(),
			Message: fmt.Sprintf("Finalizer %s remains, although %s.", name, guard.Why),
			Remedy:  "Check that its controller is running. If that cannot remove it, put the name on the allow-list.",
		}), nil
	}
	record, now, err := e.draftRecord(ctx, live, name, guard.Why)
	if err != nil {
		return belay.Progress{}, err
	}
	if left := graceLeft(deleted.Time, now, e.opts.Grace); left > 0 {
		return belay.Progress{RequeueAfter: left, Blockers: []belay.Blocker{{
			Reason:  ReasonGracePeriod,
			Object:  obj.ref(),
			Message: fmt.Sprintf("Finalizer %s is left to its controller for %v after the deletion.", name, e.opts.Grace),
			Remedy:  "Wait.",
		}}}, nil
	}
	// The guard has just passed, within the same time limit.
	return e.act(ctx, live, removal(obj, name, guard.Why), Guard{}, func(ctx context.Context) error {
		if err := e.writeRecord(ctx, record); err != nil {
			return err
		}
		return e.set(ctx, obj, live, name, false)
	})
}

// graceLeft allows for the fraction of a second that the server drops from the
// time of a deletion.
func graceLeft(deleted, now time.Time, grace time.Duration) time.Duration {
	return deleted.Add(time.Second).Add(grace).Sub(now)
}

func notDeleting(obj Object) belay.Blocker {
	return belay.Blocker{
		Reason:  ReasonNotDeleting,
		Object:  obj.ref(),
		Message: "Nobody has deleted it.",
		Remedy:  "Delete it, if it should go.",
	}
}
