package finalizer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
)

// Hold adds each hold that the plan's stages release. Call it until it is done,
// and only then delete the objects: afterwards it fails with ErrTooLate.
func (e *Editor) Hold(ctx context.Context, plan *Plan) (belay.Progress, error) {
	if err := e.accepts(plan); err != nil {
		return belay.Progress{}, err
	}
	var tally engine.Tally
	for _, stage := range plan.stages {
		for _, removal := range stage.Remove {
			if strings.HasPrefix(removal.Finalizer, holdPrefix) {
				tally.Add(e.Add(ctx, removal.Object, removal.Finalizer))
			}
		}
	}
	return tally.Result()
}

// Step takes the plan as far as it can go now. It checks every stage from the
// first, and starts none until all before it are seen complete. A dry run goes
// on as if its actions had been made.
func (e *Editor) Step(ctx context.Context, plan *Plan) (belay.Progress, error) {
	if err := e.accepts(plan); err != nil {
		return belay.Progress{}, err
	}
	return e.run(ctx, plan, nil)
}

// run steps the plan. With any veto, other controllers' finalizers are only awaited.
func (e *Editor) run(ctx context.Context, plan *Plan, veto []belay.Blocker) (belay.Progress, error) {
	var tally engine.Tally
	assumed := map[finalizerKey]bool{} // what a dry run would have removed
	for _, stage := range plan.stages {
		complete := true
		for _, removal := range stage.Remove {
			progress, err := e.carryOut(ctx, removal, stage.Guard, veto)
			assumed[removal.key()] = e.opts.DryRun && len(progress.Actions) > 0
			complete = (tally.Add(progress, err) || assumed[removal.key()]) && complete
		}
		for _, obj := range stage.Await {
			complete = tally.Add(e.await(ctx, obj, assumed)) && complete
		}
		if !complete {
			break
		}
	}
	return tally.Result()
}

// accepts refuses, before any write, a plan that this editor could not finish safely.
func (e *Editor) accepts(plan *Plan) error {
	if plan == nil || len(plan.stages) == 0 {
		return errors.New("the plan was not built by finalizer.NewPlan")
	}
	for _, stage := range plan.stages {
		for _, removal := range stage.Remove {
			if err := stage.Guard.validate(removal.Finalizer); err != nil && !e.isOwn(removal.Finalizer) {
				return fmt.Errorf("stage %q: %w", stage.Name, err)
			}
		}
	}
	return nil
}

func (e *Editor) carryOut(ctx context.Context, removal Removal, guard Guard, veto []belay.Blocker) (belay.Progress, error) {
	if e.isOwn(removal.Finalizer) {
		return e.remove(ctx, removal.Object, removal.Finalizer, guard)
	}
	if len(veto) > 0 {
		guard.Check = func(context.Context, *unstructured.Unstructured) ([]belay.Blocker, error) { return veto, nil }
	}
	return e.Override(ctx, removal.Object, removal.Finalizer, guard)
}

func (e *Editor) await(ctx context.Context, obj Object, assumed map[finalizerKey]bool) (belay.Progress, error) {
	return e.step(ctx, obj, func(_ context.Context, live *unstructured.Unstructured) (belay.Progress, error) {
		if live == nil {
			return belay.Progress{Done: true}, nil
		}
		if live.GetDeletionTimestamp() == nil {
			return waiting(notDeleting(obj)), nil
		}
		left := slices.DeleteFunc(live.GetFinalizers(), func(name string) bool { return assumed[Removal{obj, name}.key()] })
		if len(left) == 0 && len(live.GetFinalizers()) > 0 {
			return belay.Progress{Done: true}, nil
		}
		blocker := belay.Blocker{
			Reason:  ReasonFinalizerPending,
			Object:  obj.ref(),
			Message: fmt.Sprintf("It is being deleted, and waits for %s.", strings.Join(left, ", ")),
			Remedy:  "Check that the controllers behind those finalizers are running.",
		}
		if len(left) == 0 {
			blocker.Message, blocker.Remedy = "It is being deleted, and has yet to stop.", "Check the node that runs it."
		}
		return waiting(blocker), nil
	})
}
