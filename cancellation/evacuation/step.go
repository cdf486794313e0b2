package evacuation

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// pause is how soon a step that waits asks to be called again.
const pause = 2 * time.Second

// Step advances the evacuation of a node, which may be gone. Call it when the
// node, one of its VMIs or an evacuation changes, and again after
// Progress.RequeueAfter. It is done when nothing asks for a VM to leave, and the
// drain's token, if there was one, has its outcome.
func (c *Controller) Step(ctx context.Context, node string) (belay.Progress, error) {
	return c.step(ctx, node, func(ctx context.Context, a *executor) (belay.Progress, error) { return a.advance(ctx) })
}

func (c *Controller) step(ctx context.Context, node string, act func(context.Context, *executor) (belay.Progress, error)) (belay.Progress, error) {
	return engine.Step(ctx, c.client, func(ctx context.Context) (belay.Progress, error) {
		s, err := c.observe(ctx, node, !c.opts.DryRun)
		if errors.Is(err, cancellation.ErrNotFound) {
			err = kube.ErrChanged
		}
		if err != nil {
			return belay.Progress{RequeueAfter: pause}, err
		}
		progress, err := act(ctx, &executor{Controller: c, snapshot: s, dry: c.opts.DryRun})
		if progress.Done {
			// What woke the node may be ahead of the rest of the view, and will not wake it again.
			err = kube.NeedLive(ctx)
		}
		return progress, err
	})
}

// Start begins a drain of every VM on the node, whatever its eviction strategy,
// or joins the drain that is under way, and takes one step. Cordon the node first.
// Call it once for each request, not in a loop: Step or Run does the rest.
//
// While a cancelled drain is unsettled, the error wraps its cancellation.Cause.
func (c *Controller) Start(ctx context.Context, node string) (belay.Progress, error) {
	s, err := c.observe(ctx, node, !c.opts.DryRun)
	if err != nil {
		return belay.Progress{RequeueAfter: pause}, err
	}
	if s.nodeUID == "" {
		return belay.Progress{Done: true}, fmt.Errorf("there is no %s", s.nodeRef())
	}
	a := &executor{Controller: c, snapshot: s, dry: c.opts.DryRun}
	if err := a.open(ctx, map[string]string{factRequested: c.client.Name}); err != nil {
		return belay.Progress{RequeueAfter: pause}, err
	}
	if s.cancelled() {
		return belay.Progress{RequeueAfter: pause}, fmt.Errorf("the last drain of %s has not settled: %w", node, s.drain.Cause)
	}
	return a.advance(ctx)
}

// MoveOptions qualify a Move.
type MoveOptions struct {
	// Retry allows a new migration after one that failed or was aborted, once
	// that is rolled back. Set it for a person's request. In a loop it would
	// undo every abort.
	Retry bool
}

// Move is the step "move this VM off this node". However many call it, one
// migration is made, and none if KubeVirt or anyone else is making one. It is
// done once the VM does not run there.
//
// A failed or aborted attempt is remembered for as long as its migration or that
// one's token exists.
func (c *Controller) Move(ctx context.Context, vm types.NamespacedName, node string, opts MoveOptions) (belay.Progress, error) {
	if err := c.covers(vm); err != nil {
		return belay.Progress{Done: true}, err
	}
	return c.step(ctx, node, func(ctx context.Context, a *executor) (belay.Progress, error) {
		p := decideMove(a.snapshot, vm, opts)
		a.abortAll(ctx, p.aborts)
		a.createAll(ctx, p.due)
		return a.result(p.blockers)
	})
}

func decideMove(s *snapshot, vm types.NamespacedName, opts MoveOptions) plan {
	var p plan
	g := s.find(vm)
	if g == nil {
		for _, r := range s.repeats {
			if r.vm == vm && r.ours() {
				p.withdrawRepeat(s, r)
			}
		}
		return p
	}
	p.withdrawTwins(s, g)
	switch p.blockers = vmBlockers(s, g); {
	case len(p.blockers) > 0:
	case !opts.Retry && (g.ended != "" || s.tried(g) || s.cancelled()):
		p.block(attemptEnded(g, "Ask again with the option Retry."))
	default:
		p.due = []*guest{g}
		p.block(routine(g.ref(), "Its migration is being made."))
	}
	return p
}

func (c *Controller) covers(vm types.NamespacedName) error {
	if vm.Namespace == "" || vm.Name == "" || c.opts.Namespace != "" && vm.Namespace != c.opts.Namespace {
		return fmt.Errorf("%s is not in a namespace that this controller covers", kubevirt.VMIs.Ref(vm.Namespace, vm.Name))
	}
	return nil
}

func (a *executor) advance(ctx context.Context) (belay.Progress, error) {
	p := decide(a.snapshot)
	if p.open {
		if err := a.open(ctx, nil); err != nil {
			return engine.Failed(err)
		}
		p = decide(a.snapshot)
	}
	a.warnOfRepeats(ctx)
	a.abortAll(ctx, p.aborts)
	a.adoptAll(ctx, p.adopt)
	made := a.createAll(ctx, p.due)
	if a.drain.State == cancellation.Active || a.cancelled() {
		a.record(ctx, p, made)
	}
	return a.result(p.blockers)
}
