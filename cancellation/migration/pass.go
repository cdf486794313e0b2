package migration

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/view"
)

// How soon a step asks to be called again. A migration that is winding up is
// looked at often at first, and less as the wait grows.
const (
	soonest = 100 * time.Millisecond
	latest  = 5 * time.Second
)

// pass is one look at one migration, and the writes that follow from it.
type pass struct {
	*Controller
	snapshot
	// vmiName is a hint, for a migration known only from its VMI's state.
	vmiName string
	// abort is the caller's request to cancel.
	abort       owner.Verdict
	hotplugRead bool

	progress belay.Progress
	// noticed and failures are problems that did not stop the pass.
	noticed  []belay.Blocker
	failures []error
}

// newPass takes the migration that has the subject's name, if any. It must have been read
// after whatever showed the subject's UID, so that one that is missing has gone, and before
// the VMI is, so that the VMI of one that is over shows how it ended.
func (c *Controller) newPass(subject cancellation.Subject, current *kubevirt.Migration) *pass {
	if current != nil && current.UID != subject.UID {
		current = nil
	}
	return &pass{Controller: c, snapshot: snapshot{subject: subject, migration: current}}
}

// run has no time limit, so that a slow API server only makes it slow. Each write
// has its own, which starts with its confirmation.
func (p *pass) run(ctx context.Context) (belay.Progress, error) {
	err := p.advance(ctx)
	p.reportFailure(ctx, err)
	if p.progress.Done && p.plays(Compute) && p.token.State == cancellation.Cancelled && p.facts.vmi != "" && p.vmi == nil {
		p.notice(p.sweepHolds(ctx)) // Any bar has gone with the VMI.
	}
	if err == nil {
		if err = p.publish(ctx, p.token); err != nil {
			p.progress.Done = false
		}
	}
	p.progress.Blockers = engine.Distinct(p.progress.Blockers, p.noticed)
	if !p.progress.Done {
		p.progress.RequeueAfter = p.pause()
	}
	return p.progress, errors.Join(append(p.failures, err)...)
}

func (p *pass) advance(ctx context.Context) error {
	owns := p.plays(Owner) || p.abort.State != ""
	if err := p.owner().Read(ctx); errors.Is(err, owner.ErrForeign) && p.migration == nil {
		p.progress.Done = true // Only a pod or a VMI claims that the migration was here.
		return nil
	} else if err != nil {
		return err
	}
	undecided := p.token.State == "" || p.token.State == cancellation.Active
	if p.token.Settled() || undecided && !owns {
		p.progress.Done = p.token.Settled()
		return nil
	}
	if err := p.observe(ctx); err != nil {
		return err
	}
	if p.token.State == "" && p.over() {
		if left, err := p.leftAnything(ctx); !left || err != nil {
			return err
		}
	}
	if undecided {
		if err := p.own(ctx); err != nil || p.token.State == cancellation.Active {
			return err
		}
	}
	if err := p.recordAbort(ctx); err != nil {
		return err
	}
	plan, err := p.plan(ctx)
	if err != nil {
		return err
	}
	return p.carryOut(ctx, plan)
}

// plan completes the snapshot as far as this process's roles need, and decides.
func (p *pass) plan(ctx context.Context) (plan, error) {
	if err := p.observeRest(ctx); err != nil {
		return plan{}, err
	}
	if err := p.observeAncestors(ctx); err != nil {
		return plan{}, err
	}
	p.tryBar()
	first := decide(&p.snapshot)
	// Compute needs the disks only to time the removal of a fenced source's pods.
	needed := p.plays(Owner) || p.plays(Storage) || len(p.guest().LosingPods()) > 0
	if !first.needsDisks || !needed {
		return first, nil
	}
	if err := p.observeDisks(ctx); errors.Is(err, errNotListed) {
		return first, nil
	} else if err != nil {
		return plan{}, err
	}
	return decide(&p.snapshot), nil
}

// leftAnything looks, on a copy, at a finished migration that has no token.
func (p *pass) leftAnything(ctx context.Context) (bool, error) {
	// What a VM leaves when it ends after a successful migration is not the migration's.
	if p.locate() != guest.Ended || !p.hasSucceeded() || p.barIsSpent() {
		trial := *p
		trial.token = judge(&p.snapshot, annotations.Request{}).Applied(p.token, p.now)
		if plan, err := trial.plan(ctx); err != nil || plan.leftovers {
			return plan.leftovers, err
		}
	}
	// Nobody looks again, so the view is believed only of what ended long ago.
	state := p.lastState()
	if state == nil || state.End == nil || p.now.Sub(state.End.Time) < view.MaxLag || len(p.client.Caches) > 0 {
		if err := kube.NeedLive(ctx); err != nil {
			return false, err
		}
	}
	// With its token just removed by hand, only a step by its VMI can find what it left.
	if p.facts.vmi != "" {
		p.finished.Add(p.subject.UID, p.subject.Namespace)
	}
	p.progress.Done = true
	return false, nil
}

func (p *pass) carryOut(ctx context.Context, plan plan) error {
	if writes := plan.compute.writes; kube.IsCached(ctx) && p.plays(Compute) && p.restOnVMI(writes) {
		// The deletion wakes the step that reports it.
		refused, err := p.act(kube.Live(ctx), writes)
		if err != nil || len(refused) == 0 {
			p.progress.Blockers = p.blockers(plan)
			return err
		}
	}
	for _, role := range []Role{Compute, Storage} {
		if st := plan.stageOf(role); p.plays(role) {
			refused, err := p.act(ctx, st.writes)
			if err != nil {
				return err
			}
			st.blockers = slices.Concat(refused, st.blockers)
		}
	}
	if p.plays(Owner) && plan.outcome != "" {
		return p.settle(ctx, plan)
	}
	p.progress.Blockers = p.blockers(plan)
	p.progress.Done = !p.plays(Owner) && (!p.plays(Compute) || plan.compute.done) && (!p.plays(Storage) || plan.storage.done)
	return p.report(ctx, plan)
}

// notice keeps a problem for the report, and lets the pass go on.
func (p *pass) notice(err error) {
	result, err := engine.Failed(err)
	p.noticed, p.failures = engine.Distinct(p.noticed, result.Blockers), append(p.failures, err)
}

func (p *pass) pause() time.Duration {
	switch {
	case p.token.State == "", p.token.State == cancellation.Active && !p.plays(Owner):
		return latest
	case p.token.State == cancellation.Active:
		return max(soonest, min(p.token.Window/6, latest))
	}
	return max(2*soonest, min(p.sinceVerdict()/4, latest))
}
