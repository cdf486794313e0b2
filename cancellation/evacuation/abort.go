package evacuation

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// AbortOptions qualify an abort.
type AbortOptions struct {
	// Reason is recorded on the tokens.
	Reason string
	// Hold first clears the marks that evictions left, through KubeVirt's
	// evacuate/cancel, so that it makes no replacement. That takes KubeVirt 1.7
	// (Harvester 1.8), and a node that has no drain taint and is not under maintenance.
	Hold bool
}

// Abort cancels the node's drain, and with it the evacuations that exist now,
// repeats included. It does not wait: the tokens' outcomes say how they ended. The
// report says who started each and whether it will come back, and its blockers
// what to undo.
//
// Each call is a new request, and aborts replacements too. Call it for a person,
// not in a loop. With no drain, the error wraps cancellation.ErrNothingToAbort.
func (c *Controller) Abort(ctx context.Context, node string, opts AbortOptions) (Report, error) {
	return c.abortSome(ctx, node, nil, opts)
}

// AbortVM is Abort for one VM. The rest of its node's drain goes on. Past the
// migration's point of no return the error is a *cancellation.CommittedError.
func (c *Controller) AbortVM(ctx context.Context, vm types.NamespacedName, opts AbortOptions) (Report, error) {
	if err := c.covers(vm); err != nil {
		return finished(), err
	}
	vmi, err := kubevirt.VMIs.Get(ctx, c.client, vm.Namespace, vm.Name)
	if err != nil {
		return unfinished(), err
	}
	if vmi == nil || vmi.Status.NodeName == "" {
		return finished(), fmt.Errorf("%w: %s runs on no node", cancellation.ErrNothingToAbort, kubevirt.VMIs.Ref(vm.Namespace, vm.Name))
	}
	return c.abortSome(ctx, vmi.Status.NodeName, &vm, opts)
}

// aborter is one call to Abort or, if only is set, to AbortVM.
type aborter struct {
	executor
	only *types.NamespacedName
	AbortOptions
	// unheld are the VMs whose marks could not be cleared.
	unheld []types.UID
}

func (c *Controller) abortSome(ctx context.Context, node string, only *types.NamespacedName, opts AbortOptions) (Report, error) {
	s, err := c.observe(ctx, node, !c.opts.DryRun)
	if err != nil {
		return unfinished(), err
	}
	a := &aborter{executor: executor{Controller: c, snapshot: s, dry: c.opts.DryRun}, only: only, AbortOptions: opts}
	report := s.report(a.chosen())
	draining := len(report.Evacuations) > 0 || only == nil && s.drain.State != ""
	if !draining && (only != nil || len(s.repeats) == 0) {
		what := s.nodeRef()
		if only != nil {
			what = kubevirt.VMIs.Ref(only.Namespace, only.Name)
		}
		report.Done = true
		return report, fmt.Errorf("%w: %s is not being evacuated", cancellation.ErrNothingToAbort, what)
	}
	for _, r := range s.repeats {
		if only == nil && r.stoppable() {
			a.abortAll(ctx, []abort{{r.move, opts.Reason}})
			report.Evacuations = append(report.Evacuations, r.describe())
		}
	}
	if draining {
		err = a.run(ctx)
	}
	for _, g := range a.chosen() {
		a.tally.Wait(pause, undo(a.snapshot, g, a.triggers(g))...)
		if moves := a.evacuations(g); len(moves) > 0 {
			a.tally.Wait(pause, underWay(g, moves[0])...)
		}
		if i := slices.IndexFunc(report.Evacuations, func(e Evacuation) bool { return e.VMI == g.ref() }); i >= 0 {
			report.Evacuations[i].Returns = a.returns(g)
		}
	}
	a.tally.Wait(pause)
	progress, failures := a.tally.Result()
	report.Progress, report.Token = progress, a.report(nil).Token
	return report, errors.Join(err, failures)
}

func (a *aborter) chosen() []*guest {
	return slices.DeleteFunc(slices.Clone(a.guests), func(g *guest) bool { return a.only != nil && g.key != *a.only })
}

// run clears the marks before it aborts, since KubeVirt replaces a migration
// within a tenth of a second. What it aborts was read before the cancel, so no
// replacement is among it.
func (a *aborter) run(ctx context.Context) (err error) {
	if a.only == nil || a.drain.State != "" || decide(a.snapshot).open {
		if err := a.note(ctx); err != nil {
			return err
		}
	}
	if a.Hold && a.clearMarks(ctx) && !a.dry {
		s, err := a.observe(ctx, a.node, true)
		if err != nil {
			return err
		}
		a.snapshot = s
	}
	wasActive := a.drain.State == cancellation.Active
	if wasActive && a.only == nil {
		if err := a.owner().Decide(ctx, owner.Cancel(cancellation.CauseRequested, a.Reason)); err != nil {
			return err
		}
	}
	for _, g := range a.chosen() {
		for _, m := range a.evacuations(g) {
			switch {
			case a.only != nil:
				// A committed migration's refusal is the answer.
				if failed := a.abort(ctx, abort{m, a.Reason}); !errors.Is(failed, cancellation.ErrNothingToAbort) {
					err = errors.Join(err, failed)
				}
			case a.withdrawn && m.stoppable():
				a.takeBack(ctx, g, m)
			case m.stoppable() && (!wasActive || m.token.Parent != a.drain.Subject.UID):
				a.abortAll(ctx, []abort{{m, a.Reason}})
			}
		}
	}
	return err
}

// takeBack aborts a migration for the abort of a maintenance, which calls again at each
// eviction. So it spares one that KubeVirt would only replace, and makes the rest the
// drain's children, whose outcomes are waited for.
func (a *aborter) takeBack(ctx context.Context, g *guest, m move) {
	if slices.Contains(a.unheld, g.uid) {
		return
	}
	if m.token.State == "" && !a.dry {
		_, err := a.migrations.Step(ctx, m.key)
		a.tally.Check(err)
	}
	if m.token.Parent == "" {
		a.adoptAll(ctx, []move{m})
	}
	a.abortAll(ctx, []abort{{m, a.Reason}})
}

// note puts on the drain's token what a hold is about to erase: which VMs it was
// for. It also keeps a drain that goes on from making the chosen VM a migration.
func (a *aborter) note(ctx context.Context) error {
	if err := a.open(ctx, nil); err != nil {
		return err
	}
	facts := a.facts(nil)
	if a.only != nil {
		facts[factSpared(a.find(*a.only))] = "true"
	}
	return a.open(ctx, facts)
}

// clearMarks reports whether it cleared any. It tries none while the taint makes
// KubeVirt refuse, or a maintenance would set them again.
func (a *aborter) clearMarks(ctx context.Context) (cleared bool) {
	for _, g := range a.chosen() {
		if !g.marked || a.nodeWide() {
			continue
		}
		var err error
		if !a.dry {
			err = kubevirt.CancelEvacuation(ctx, a.client, g.key.Namespace, g.key.Name, a.node)
		}
		if err == nil {
			g.marked, cleared = false, true
			a.did(belay.Action{Verb: "clear the eviction mark of", Object: g.ref()}, nil)
			continue
		}
		a.unheld = append(a.unheld, g.uid)
		blocker, known := kube.BlockerFor(err)
		if !known {
			blocker = belay.Blocker{
				Reason: ReasonHoldUnavailable, Object: g.ref(), Message: fmt.Sprintf("Its mark cannot be cleared: %v.", err),
				Remedy: "Stop whatever drains the node, check that virt-api is up, and abort again.",
			}
		}
		if errors.Is(err, kubevirt.ErrNoEvacuateCancel) {
			blocker.Remedy = "Let the VM migrate, or restart it: before KubeVirt 1.7 (Harvester 1.8) nothing else clears status.evacuationNodeName."
		}
		a.tally.Wait(pause, blocker)
	}
	return cleared
}
