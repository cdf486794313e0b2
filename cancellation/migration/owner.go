package migration

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// terms are what the cluster and the options ask of a token.
type terms struct {
	request cancellation.Request
	// timeout is the shortest hard deadline that applies, or zero.
	timeout time.Duration
	// window is zero if the token's own stands.
	window time.Duration
	facts  map[string]string
}

// readTerms notices bad input and carries on without it, so that a slip in one
// annotation or setting aborts nothing.
func (p *pass) readTerms(ctx context.Context) terms {
	t := terms{facts: p.facts.encode()}
	limit := func(request cancellation.Request, err error) {
		p.notice(err)
		if request.Timeout > 0 && !p.upgrading() && (t.timeout == 0 || request.Timeout < t.timeout) {
			t.timeout = request.Timeout
		}
	}
	if p.migration != nil {
		var err error
		t.request, err = cancellation.ParseRequest(kubevirt.Migrations.Kind, p.migration)
		limit(t.request, err)
	}
	if p.workloadUpdate() {
		t.facts[factWorkloadUpdate] = "true"
	} else {
		limit(cancellation.Request{Timeout: p.opts.Timeout}, nil)
	}
	if p.vmi != nil {
		limit(cancellation.ParseRequest(kubevirt.VMIs.Kind, p.vmi))
		vm, err := kubevirt.VMs.Get(ctx, p.client, p.vmi.Namespace, p.vmi.Name)
		p.notice(err)
		if vm != nil && vm.UID == kubevirt.ControllerUID(p.vmi) {
			limit(cancellation.ParseRequest(kubevirt.VMs.Kind, vm))
		}
	}
	if p.token.Facts[factWindow] != "" {
		return t
	}
	result, err := p.windows.Read(ctx, types.NamespacedName{Namespace: p.subject.Namespace, Name: p.facts.vmi}, p.subject.UID)
	p.notice(err)
	t.window = result.Window
	if err == nil {
		t.facts[factWindow] = result.String()
		// A hard deadline cannot be taken back, so it waits for the true window.
		if p.opts.Strict && !p.workloadUpdate() {
			limit(cancellation.Request{Timeout: result.Window}, nil)
		}
	}
	return t
}

// own opens the token if there is none, and gives an Active one its verdict or
// its renewal.
func (p *pass) own(ctx context.Context) error {
	t := p.readTerms(ctx)
	if p.token.State == "" {
		if err := p.open(ctx, t); err != nil {
			return err
		}
	}
	if p.token.State != cancellation.Active {
		return nil
	}
	v := judge(&p.snapshot, t.request)
	if v.state == cancellation.Active && p.abort != nil {
		v = *p.abort
	}
	if v.state != cancellation.Active {
		return p.record(ctx, v)
	}
	p.token.Window = cmp.Or(t.window, p.token.Window)
	h := checkHealth(&p.snapshot)
	if h.renew {
		t.facts[factHeartbeat] = p.nodes[p.facts.source].heartbeat
	}
	p.noticed = distinct(p.noticed, h.blockers)
	var err error
	if !p.opts.DryRun {
		err = p.update(ctx, cancellation.Change{
			Renew: h.renew, Window: t.window, Timeout: t.timeout, Facts: t.facts,
			Report: &cancellation.Report{Participant: participant(Owner), Blockers: p.noticed},
		})
	} else if t.timeout > 0 && p.now.Sub(p.token.Opened) >= t.timeout {
		err = p.record(ctx, cancelled(cancellation.CauseDeadline, fmt.Sprintf("the hard deadline of %s passed", t.timeout)))
	}
	if err != nil || !h.lapsed || p.token.State != cancellation.Active {
		return err
	}
	return p.record(ctx, cancelled(cancellation.CauseLapsed, h.trouble))
}

func (p *pass) open(ctx context.Context, t terms) error {
	p.progress.Actions = append(p.progress.Actions, belay.Action{Verb: "open a token for", Object: p.subject.Ref(), Detail: "window " + t.window.String()})
	if p.opts.DryRun {
		p.token = cancellation.Token{Subject: p.subject, State: cancellation.Active, Window: t.window, Opened: p.now, Renewed: p.now}
		return nil
	}
	return p.adopt(p.tokens.Open(ctx, cancellation.Spec{
		Subject: p.subject, Window: t.window, Timeout: t.timeout, HealthTested: true,
		Labels: map[string]string{LabelUID: string(p.subject.UID)}, Facts: t.facts,
	}))
}

// record makes the verdict the token's, unless another process was first.
func (p *pass) record(ctx context.Context, v verdict) error {
	action := belay.Action{Verb: "commit", Object: p.subject.Ref(), Detail: v.reason}
	if v.state == cancellation.Cancelled {
		action.Verb, action.Detail = "cancel", fmt.Sprintf("%s: %q", v.kind, v.reason)
	}
	var err error
	switch {
	case p.opts.DryRun:
		p.token = v.applied(p.token, p.now)
	case v.kind == cancellation.CauseLapsed:
		err = p.adopt(p.tokens.Lapse(ctx, p.subject.UID, v.reason))
	case v.state == cancellation.Cancelled:
		err = p.adopt(p.tokens.Cancel(ctx, p.subject.UID, v.kind, v.reason))
	default:
		err = p.adopt(p.tokens.Commit(ctx, p.subject.UID, v.reason))
	}
	if err == nil && p.token.State == v.state {
		p.progress.Actions = append(p.progress.Actions, action)
	}
	return err
}

// applied returns the token as the verdict would leave it.
func (v verdict) applied(token cancellation.Token, now time.Time) cancellation.Token {
	token.State = v.state
	if v.state == cancellation.Committed {
		token.Commit = cancellation.Commit{Reason: v.reason, At: now}
	} else {
		token.Cause = cancellation.Cause{Kind: v.kind, Reason: v.reason, At: now}
	}
	return token
}

func (p *pass) update(ctx context.Context, change cancellation.Change) error {
	return p.adopt(p.tokens.Update(ctx, p.subject.UID, change))
}

// adopt takes the token that a request returned. Losing the verdict to the other
// side is no error.
func (p *pass) adopt(token cancellation.Token, err error) error {
	var committed *cancellation.CommittedError
	var cause cancellation.Cause
	if err != nil && !errors.As(err, &committed) && (token.State != cancellation.Cancelled || !errors.As(err, &cause)) {
		return err
	}
	p.token = token
	return nil
}

func (p *pass) settle(ctx context.Context, verified plan) error {
	for _, warning := range p.returning() {
		verified.note = strings.TrimPrefix(verified.note+". "+warning.Message+" "+warning.Remedy, ". ")
	}
	if !p.opts.DryRun {
		if err := p.adopt(p.tokens.Settle(ctx, p.subject.UID, verified.outcome, verified.note)); err != nil {
			return err
		}
		p.finished.Add(p.subject.UID, nil)
	}
	p.progress.Done = true
	p.progress.Actions = append(p.progress.Actions, belay.Action{Verb: "settle", Object: p.subject.Ref(), Detail: string(verified.outcome)})
	return nil
}
