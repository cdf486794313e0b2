package finalizer

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
)

// Binding makes a plan one participant of a token.
type Binding struct {
	Tokens *cancellation.Manager
	// Subject is the UID that names the token.
	Subject     types.UID
	Participant cancellation.Participant
}

// StepBound is Step for a plan that is a participant's cleanup. The plan starts
// when the token has its verdict and the participants of earlier stages have
// stopped. Its blockers show on the token, and when it is done the participant
// is reported stopped.
//
// Past the token's hard deadline, it overrides no finalizer. The host's own and
// its holds are still released in order, so that a deadline strands nothing.
func (e *Editor) StepBound(ctx context.Context, plan *Plan, binding Binding) (belay.Progress, error) {
	if binding.Tokens == nil || binding.Subject == "" || binding.Participant.Name == "" {
		return belay.Progress{}, errors.New("a finalizer.Binding needs Tokens, a Subject and a Participant's name")
	}
	if err := e.accepts(plan); err != nil {
		return belay.Progress{}, err
	}
	report := cancellation.Report{Participant: binding.Participant}
	token, err := binding.Tokens.Get(ctx, binding.Subject)
	if err != nil {
		return engine.Failed(err)
	}
	now, err := binding.Tokens.Now(ctx)
	if err != nil {
		return engine.Failed(err)
	}

	var tally engine.Tally
	switch late := token.Late(report.Stage); {
	case token.State == cancellation.Active:
		tally.Wait(poll, belay.Blocker{
			Reason: ReasonTokenActive, Object: token.Lease,
			Message: "The operation is neither cancelled nor committed.",
			Remedy:  "Wait for it, or cancel it.",
		})
	case len(late) > 0 && !token.Settled():
		tally.Wait(poll, late...)
		report.Blockers = late
	default:
		var overdue []belay.Blocker
		if !token.Deadline.IsZero() && !now.Before(token.Deadline) {
			overdue = []belay.Blocker{{
				Reason: ReasonDeadlinePassed, Object: token.Lease,
				Message: "The hard deadline has passed, and another controller's finalizer remains.",
				Remedy:  "Let its controller remove it, or run the plan without the token.",
			}}
		}
		progress, err := e.run(ctx, plan, overdue)
		report.Stopped, report.Blockers = tally.Add(progress, err), progress.Blockers
	}
	if !e.opts.DryRun && !token.Settled() {
		_, err := binding.Tokens.Update(ctx, binding.Subject, cancellation.Change{Report: &report})
		tally.Check(err)
	}
	return tally.Result()
}
