package backup

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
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

	standing() standing
	// facts are what must be known to verify an abort once the object is gone.
	facts() map[string]string
	undo() undoing
}

// pass is one look at one operation, and the writes that follow from it.
type pass struct {
	*Controller
	subject cancellation.Subject
	// request is the caller's, to cancel.
	request *cancellation.Cause

	standing
	// token has no State if there is none.
	token    cancellation.Token
	now      time.Time
	progress belay.Progress
}

func (p *pass) run(ctx context.Context) (belay.Progress, error) {
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	err := p.advance(ctx)
	switch {
	case p.progress.Done:
	case kube.IsStale(err) || errors.Is(err, cancellation.ErrNotFound):
		p.progress.RequeueAfter, err = soonest/10, nil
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
	if err := p.readToken(ctx); err != nil || p.token.Settled() {
		p.progress.Done = p.token.Settled()
		return err
	}
	var op operation = &backupState{subject: p.subject}
	if p.subject.Kind == harvester.Restores.Kind {
		op = &restoreState{subject: p.subject, mayDelete: p.opts.DeleteRestoredVM}
	}
	if err := op.observe(ctx, p.Controller, p.token.Facts); err != nil {
		return p.fail(ctx, err)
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
	if err := p.judge(ctx, request, op.facts()); err != nil {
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
		return p.settle(ctx, plan)
	}
	p.progress.Blockers = plan.blockers
	if err := p.act(ctx, plan.deletions); err != nil {
		return err
	}
	p.notice(malformed)
	if p.notice(unread) {
		unread = nil
	}
	return errors.Join(unread, p.report(ctx))
}

func (p *pass) readToken(ctx context.Context) (err error) {
	if p.opts.DryRun {
		p.token, err = p.tokens.Get(ctx, p.subject.UID)
	} else {
		p.token, err = p.tokens.ResolveSubject(ctx, p.subject)
	}
	if err != nil && !errors.Is(err, cancellation.ErrNotFound) {
		return err
	}
	p.now, err = p.tokens.Now(ctx)
	return err
}

// judge brings the token up to date: it exists, holds the facts, and has any
// verdict that is due.
func (p *pass) judge(ctx context.Context, request cancellation.Request, facts map[string]string) error {
	if p.opts.DryRun {
		p.pretend(request)
		return nil
	}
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
	if p.token.State == "" {
		// Harvester reports no health, so nothing but a request ever calls it off.
		spec := cancellation.Spec{Subject: p.subject, Timeout: timeout, HealthTested: true, Facts: facts, Participants: []cancellation.Participant{participant}}
		if err := p.keep(p.tokens.Open(ctx, spec)); err != nil {
			return err
		}
	}
	// Writing back what was read could undo what another process has learnt since.
	maps.DeleteFunc(facts, func(name, value string) bool { return p.token.Facts[name] == value })
	renew := p.now.Sub(p.token.Renewed) > p.token.Window/3
	if err := p.keep(p.tokens.Update(ctx, p.subject.UID, cancellation.Change{Facts: facts, Timeout: timeout, Renew: renew})); err != nil {
		return err
	}
	switch cause := cancelCause(p.standing, p.request, request); {
	case p.token.State != cancellation.Active:
	case p.committed != "":
		return p.keep(p.tokens.Commit(ctx, p.subject.UID, p.committed))
	case cause != nil:
		return p.keep(p.tokens.Cancel(ctx, p.subject.UID, cause.Kind, cause.Reason))
	}
	return nil
}

// keep takes the result of a write to the token. That another's verdict came
// first is no failure.
func (p *pass) keep(token cancellation.Token, err error) error {
	var committed *cancellation.CommittedError
	decided := errors.As(err, &committed) || token.State == cancellation.Cancelled && errors.As(err, new(cancellation.Cause))
	if err != nil && !decided {
		return err
	}
	p.token = token
	return nil
}

// pretend is judge for a dry run.
func (p *pass) pretend(request cancellation.Request) {
	cause := cancelCause(p.standing, p.request, request)
	if p.token.State == "" {
		p.token = cancellation.Token{Subject: p.subject, State: cancellation.Active, Window: cancellation.DefaultWindow}
	} else if pending, ok := p.token.Pending(p.now); ok {
		cause = &pending
	}
	switch {
	case p.token.State != cancellation.Active || p.finished != "":
	case p.committed != "":
		p.token.State, p.token.Commit = cancellation.Committed, cancellation.Commit{Reason: p.committed, By: p.client.Name, At: p.now}
	case cause != nil:
		p.token.State, p.token.Cause = cancellation.Cancelled, cancellation.Cause{Kind: cause.Kind, Reason: cause.Reason, At: p.now}
	}
}

// act makes the deletions in order, and stops at the first that is refused.
func (p *pass) act(ctx context.Context, deletions []deletion) error {
	for _, d := range deletions {
		if p.opts.DryRun {
			p.progress.Actions = append(p.progress.Actions, d.Action)
			continue
		}
		result, err := p.perform(ctx, d)
		p.progress.Actions = append(p.progress.Actions, result.Actions...)
		p.progress.Blockers = slices.Concat(result.Blockers, p.progress.Blockers)
		if err != nil || !result.Done {
			return err
		}
	}
	return nil
}

func (p *pass) perform(ctx context.Context, d deletion) (belay.Progress, error) {
	reference, remove := harvester.Backups.Reference, harvester.Backups.Delete
	switch d.Object.Kind {
	case harvester.Restores.Kind:
		reference, remove = harvester.Restores.Reference, harvester.Restores.Delete
	case kubevirt.VMs.Kind:
		reference, remove = kubevirt.VMs.Reference, kubevirt.VMs.Delete
	}
	return p.refusals.Try(ctx, reference(d.object), d.Action, func() error { return remove(ctx, p.client, d.object) })
}

func (p *pass) settle(ctx context.Context, plan plan) error {
	if !p.opts.DryRun {
		if err := p.keep(p.tokens.Settle(ctx, p.subject.UID, plan.outcome, plan.note)); err != nil {
			return err
		}
	}
	p.progress.Done = true
	return nil
}

// notice adds the blocker for an error that only a person can cure, and reports
// whether it was one.
func (p *pass) notice(err error) bool {
	blocker, ok := kube.BlockerFor(err)
	if ok {
		p.progress.Blockers = append(p.progress.Blockers, blocker)
	}
	return ok
}

func (p *pass) report(ctx context.Context) error {
	if p.opts.DryRun {
		return nil
	}
	report := cancellation.Report{Participant: participant, Blockers: p.progress.Blockers}
	return p.keep(p.tokens.Update(ctx, p.subject.UID, cancellation.Change{Report: &report}))
}

// fail also puts such an error on the token: nobody may be watching this
// process's log.
func (p *pass) fail(ctx context.Context, err error) error {
	if p.token.State == "" || p.request != nil || !p.notice(err) {
		return err
	}
	return p.report(ctx)
}
