package migration

import (
	"cmp"
	"context"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// limits are what the cluster and the options ask of a token.
type limits struct {
	request annotations.Request
	// timeout is the shortest hard deadline that applies, or zero.
	timeout time.Duration
	// window is zero if the token's own stands.
	window time.Duration
	facts  map[string]string
}

// readLimits notices bad input and carries on without it, so that a slip in one
// annotation or setting aborts nothing.
func (p *pass) readLimits(ctx context.Context) limits {
	t := limits{facts: p.facts.encode()}
	limit := func(request annotations.Request, err error) {
		p.notice(err)
		if request.Timeout > 0 && !p.upgrading() && (t.timeout == 0 || request.Timeout < t.timeout) {
			t.timeout = request.Timeout
		}
	}
	if p.migration != nil {
		var err error
		t.request, err = annotations.Parse(kubevirt.Migrations.Kind, p.migration)
		limit(t.request, err)
	}
	if p.workloadUpdate() {
		t.facts[factWorkloadUpdate] = "true"
	} else {
		limit(annotations.Request{Timeout: p.opts.Timeout}, nil)
	}
	if p.vmi != nil {
		limit(annotations.Parse(kubevirt.VMIs.Kind, p.vmi))
		vm, err := kubevirt.VMs.Get(ctx, p.client, p.vmi.Namespace, p.vmi.Name)
		p.notice(err)
		if vm != nil && vm.UID == kubevirt.ControllerUID(p.vmi) {
			limit(annotations.Parse(kubevirt.VMs.Kind, vm))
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
			limit(annotations.Request{Timeout: result.Window}, nil)
		}
	}
	return t
}

// own opens the token if there is none, and gives an Active one its verdict or
// its renewal.
func (p *pass) own(ctx context.Context) error {
	t, o := p.readLimits(ctx), p.owner()
	v := cmp.Or(judge(&p.snapshot, t.request), p.abort)
	// A drain starts hundreds of migrations. For one that only runs, a live read of its
	// VMI is enough to vouch for the facts.
	confirmed := ctx
	if v.State == "" && len(o.Learnt(t.facts)) > 0 {
		if err := p.confirmVMI(ctx); err != nil {
			return err
		}
		confirmed = kube.Live(ctx)
	}
	err := o.Open(confirmed, cancellation.Spec{Window: t.window, Timeout: t.timeout, Labels: map[string]string{labelUID: string(p.subject.UID)}, Facts: t.facts})
	if err != nil || v.State != "" || p.token.State != cancellation.Active {
		return cmp.Or(err, o.Decide(ctx, v))
	}

	p.token.Window = cmp.Or(t.window, p.token.Window)
	h := checkHealth(&p.snapshot)
	if h.renew {
		t.facts[factHeartbeat], confirmed = p.nodes[p.facts.source].heartbeat, kube.Live(ctx)
	}
	p.noticed = engine.Distinct(p.noticed, h.blockers)
	err = o.Update(confirmed, cancellation.Change{
		Renew: h.renew, Window: t.window, Timeout: t.timeout, Facts: t.facts,
		Report: &cancellation.Report{Participant: participant(Owner), Blockers: p.noticed},
	})
	if err != nil || !h.lapsed {
		return err
	}
	return o.Decide(ctx, owner.Cancel(cancellation.CauseLapsed, h.trouble))
}

func (p *pass) owner() owner.Owner {
	return owner.Owner{
		Tokens: p.tokens, Subject: p.subject, DryRun: p.opts.DryRun, Token: &p.token, Now: &p.now,
		Did: func(action belay.Action) { p.progress.Actions = append(p.progress.Actions, action) },
	}
}

func (p *pass) settle(ctx context.Context, verified plan) error {
	for _, warning := range p.returning() {
		verified.note = strings.TrimPrefix(verified.note+". "+warning.Message+" "+warning.Remedy, ". ")
	}
	// Nothing need bring a process back to a settled token, so the outcome is shown first.
	shown := p.token
	shown.Outcome = verified.outcome
	if err := p.publish(ctx, shown); kube.IsStale(err) {
		return err
	}
	if err := p.owner().Settle(ctx, verified.outcome, verified.note); err != nil {
		return err
	}
	if p.progress.Done = true; !p.opts.DryRun {
		p.finished.Add(p.subject.UID, p.subject.Namespace)
	}
	return nil
}
