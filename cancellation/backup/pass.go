package backup

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// How soon a step asks to be called again. An abort is looked at often at first,
// and less as the wait grows.
const (
	soonest = 200 * time.Millisecond
	latest  = 15 * time.Second
)

var participant = cancellation.Participant{Name: "backup", Stage: Stage}

// operation is a backup or a restore, as one pass sees it.
type operation interface {
	// observe reads what the verdict depends on, and observeParts the rest. The
	// facts are the token's.
	observe(ctx context.Context, c *Controller, facts map[string]string) error
	observeParts(ctx context.Context, c *Controller) error
	// observeDependents reads what an abort's deletion would harm.
	observeDependents(ctx context.Context, c *Controller) error

	// reread returns a copy with all read again that could forbid a deletion.
	reread(ctx context.Context, c *Controller) (operation, error)
	standing() standing
	// facts are what must be known to verify an abort once the object is gone.
	facts() map[string]string
	undo() undoing
}

// pass is one look at one operation, and the writes that follow from it.
type pass struct {
	*Controller
	subject cancellation.Subject
	// abort is the caller's request to cancel.
	abort owner.Verdict

	standing
	// token has no State if there is none.
	token    cancellation.Token
	now      time.Time
	progress belay.Progress
}

func (p *pass) run(ctx context.Context) (belay.Progress, error) {
	err := p.advance(ctx)
	// Nobody may be watching this process's log.
	if failure, _ := engine.Failed(err); len(failure.Blockers) > 0 && p.token.State != "" {
		err = errors.Join(err, p.owner().Report(ctx, participant, engine.Distinct(p.progress.Blockers, failure.Blockers)))
	}
	switch {
	case p.progress.Done:
	case p.token.State == cancellation.Cancelled:
		p.progress.RequeueAfter = max(soonest, min(p.now.Sub(p.token.Cause.At)/4, latest))
	case p.token.State == cancellation.Active && !p.token.Deadline.IsZero():
		p.progress.RequeueAfter = max(soonest, min(p.token.Deadline.Sub(p.now), latest))
	default:
		p.progress.RequeueAfter = latest
	}
	return p.progress, err
}

func (p *pass) advance(ctx context.Context) error {
	if err := p.owner().Read(ctx); err != nil || p.token.Settled() {
		p.progress.Done = p.token.Settled()
		return err
	}
	var op operation = &backupState{subject: p.subject}
	if p.subject.Kind == harvester.Restores.Kind {
		op = &restoreState{subject: p.subject, mayDelete: p.opts.DeleteRestoredVM}
	}
	if err := op.observe(ctx, p.Controller, p.token.Facts); err != nil {
		return err
	}
	p.standing = op.standing()
	if p.token.State == "" && (p.object == nil || p.finished != "") {
		p.progress.Done = true
		return nil
	}

	// A part that cannot be read holds up the abort, but not the cancel.
	var unread error
	abortable := p.finished == "" && p.committed == ""
	if abortable {
		unread = op.observeParts(ctx, p.Controller)
	}
	var request cancellation.Request
	var malformed error
	if p.object != nil {
		request, malformed = cancellation.ParseRequest(p.subject.Kind, p.object)
	}
	if err := p.own(ctx, request, op.facts()); err != nil {
		return err
	}

	var undo *undoing
	if abortable && unread == nil && p.token.State == cancellation.Cancelled {
		if unread = op.observeDependents(ctx, p.Controller); unread == nil {
			undo = ptr.To(op.undo())
		}
	}
	plan := decide(p.standing, p.token, request.Abort, undo)
	if plan.outcome != "" {
		err := p.owner().Settle(ctx, plan.outcome, plan.note)
		p.progress.Done = err == nil
		return err
	}
	made, err := p.writer.InOrder(ctx, p.writes(op, plan.deletions))
	unusable, unread := engine.Failed(errors.Join(malformed, unread))
	p.progress.Actions = append(p.progress.Actions, made.Actions...)
	p.progress.Blockers = slices.Concat(made.Blockers, plan.blockers, unusable.Blockers)
	if err != nil {
		return err
	}
	return errors.Join(unread, p.owner().Report(ctx, participant, p.progress.Blockers))
}

func (p *pass) owner() owner.Owner {
	return owner.Owner{
		Tokens: p.tokens, Subject: p.subject, DryRun: p.opts.DryRun, Token: &p.token, Now: &p.now,
		Did: func(action belay.Action) { p.progress.Actions = append(p.progress.Actions, action) },
	}
}

// own brings the token up to date: it exists, holds the facts, and has any verdict
// that is due. Harvester reports no health, so only a request ever calls it off.
func (p *pass) own(ctx context.Context, request cancellation.Request, facts map[string]string) error {
	if p.finished != "" {
		return nil
	}
	timeout := request.Timeout
	if timeout == 0 || p.opts.Timeout > 0 && p.opts.Timeout < timeout {
		timeout = p.opts.Timeout
	}
	if p.committed != "" {
		timeout = 0
	}
	o := p.owner()
	if err := o.Open(ctx, cancellation.Spec{Timeout: timeout, Facts: facts, Participants: []cancellation.Participant{participant}}); err != nil {
		return err
	}
	if err := o.Update(ctx, cancellation.Change{Facts: facts, Timeout: timeout, Renew: owner.RenewalDue(p.token, p.now)}); err != nil {
		return err
	}
	return o.Decide(ctx, judge(p.standing, p.abort, request))
}

// writes confirms each deletion by deciding again.
func (p *pass) writes(op operation, deletions []deletion) (writes []engine.Write) {
	for _, d := range deletions {
		reference, remove := harvester.Backups.Reference, harvester.Backups.Delete
		switch d.Object.Kind {
		case harvester.Restores.Kind:
			reference, remove = harvester.Restores.Reference, harvester.Restores.Delete
		case kubevirt.VMs.Kind:
			reference, remove = kubevirt.VMs.Reference, kubevirt.VMs.Delete
		}
		writes = append(writes, engine.Write{
			Action: d.Action, Target: reference(d.object),
			Confirm: func(ctx context.Context) ([]belay.Blocker, error) {
				now, err := op.reread(ctx, p.Controller)
				if err == nil && !slices.ContainsFunc(decide(now.standing(), p.token, true, ptr.To(now.undo())).deletions, d.same) {
					err = kube.ErrChanged
				}
				return nil, err
			},
			Do: func(ctx context.Context) error { return remove(ctx, p.client, d.object) },
		})
	}
	return writes
}
