package migration

import (
	"context"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/owner"
)

func participant(role Role) cancellation.Participant {
	return cancellation.Participant{Name: string(role), Stage: stages[role]}
}

func (p *plan) stageOf(role Role) *rolePlan {
	if role == Compute {
		return &p.compute
	}
	return &p.storage
}

// blockers returns what this process's roles wait for. The owner and storage wait
// for what comes before them too.
func (p *pass) blockers(plan plan) []belay.Blocker {
	switch {
	case p.plays(Owner):
		return engine.Distinct(plan.compute.blockers, plan.storage.blockers, plan.late, p.returning())
	case p.plays(Storage):
		return engine.Distinct(plan.compute.blockers, plan.storage.blockers)
	}
	return engine.Distinct(plan.compute.blockers)
}

// reports returns what each of this process's roles has to say. The owner speaks
// for every stage, since the other roles may not be running.
func (p *pass) reports(plan plan) []cancellation.Report {
	var reports []cancellation.Report
	for _, role := range []Role{Compute, Storage, Owner} {
		if !p.plays(role) {
			continue
		}
		report := cancellation.Report{Participant: participant(role), Blockers: p.blockers(plan)}
		if role != Owner {
			st := plan.stageOf(role)
			report.Stopped, report.Blockers = st.done || owner.Stopped(p.token, string(role)), st.blockers
		}
		report.Blockers = engine.Distinct(p.worthReporting(report.Blockers), p.noticed)
		reports = append(reports, report)
	}
	return reports
}

// worthReporting keeps the routine waits of a migration that succeeded off its token,
// where each would raise a warning, until they are overdue.
func (p *pass) worthReporting(blockers []belay.Blocker) []belay.Blocker {
	if p.token.State != cancellation.Committed || p.sinceVerdict() > overdue {
		return blockers
	}
	return slices.DeleteFunc(slices.Clone(blockers), func(b belay.Blocker) bool {
		return !slices.Contains([]belay.Reason{
			belay.ReasonFencingRequired, belay.ReasonForbidden, belay.ReasonWebhookDenied, belay.ReasonWebhookUnavailable,
			longhorn.ReasonManagerDown, ReasonGuestUnlocated, ReasonTooLate,
		}, b.Reason)
	})
}

func (p *pass) isNews(report cancellation.Report) bool {
	return !slices.ContainsFunc(p.token.Participants, func(last cancellation.Report) bool {
		return last.Name == report.Name && last.Stopped == report.Stopped && slices.Equal(last.Blockers, report.Blockers)
	})
}

func (p *pass) report(ctx context.Context, plan plan) error {
	change := cancellation.Change{Reports: slices.DeleteFunc(p.reports(plan), func(r cancellation.Report) bool { return !p.isNews(r) })}
	switch {
	case len(change.Reports) > 0:
		// Which remedies are safe depends on where the guest is.
		if err := p.confirmVMI(ctx); err != nil {
			return err
		}
	case !p.plays(Owner):
		return nil
	}
	if p.plays(Owner) {
		// Even with no news, this shows that the token is not abandoned.
		change.Facts = p.facts.encode()
	}
	return p.owner().Update(ctx, change)
}

// reportFailure puts on the token a failure that only a person can cure, such as
// missing RBAC: nobody may be watching this process's log.
func (p *pass) reportFailure(ctx context.Context, err error) {
	blocker, lasting := kube.BlockerFor(err)
	if !lasting {
		blocker, lasting = engine.TimedOut(err)
	}
	for _, role := range []Role{Owner, Storage, Compute} {
		if lasting && ctx.Err() == nil && p.plays(role) && p.token.State != "" {
			p.notice(p.owner().Report(ctx, participant(role), []belay.Blocker{blocker}))
			return
		}
	}
}
