package migration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/volume/longhorn"
)

func participant(role Role) cancellation.Participant {
	return cancellation.Participant{Name: string(role), Stage: stages[role]}
}

func (p *plan) stageOf(role Role) *stage {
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
		return distinct(plan.compute.blockers, plan.storage.blockers, plan.late, p.returning())
	case p.plays(Storage):
		return distinct(plan.compute.blockers, plan.storage.blockers)
	}
	return distinct(plan.compute.blockers)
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
			report.Stopped, report.Blockers = st.done || p.token.Stopped(string(role)), st.blockers
		}
		report.Blockers = distinct(p.newsworthy(report.Blockers), p.noticed)
		reports = append(reports, report)
	}
	return reports
}

// newsworthy keeps the routine waits of a migration that succeeded off its token,
// where each would raise a warning, until they are overdue.
func (p *pass) newsworthy(blockers []belay.Blocker) []belay.Blocker {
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

func (p *pass) hasNews(plan plan) bool {
	for key, value := range p.facts.encode() {
		if p.token.Facts[key] != value && p.plays(Owner) {
			return true
		}
	}
	return slices.ContainsFunc(p.reports(plan), p.isNews)
}

func (p *pass) report(ctx context.Context, plan plan) error {
	if p.opts.DryRun {
		return nil
	}
	for _, report := range p.reports(plan) {
		change := cancellation.Change{Report: &report}
		if report.Name == string(Owner) {
			// Even with no news, this shows that the token is not abandoned.
			change.Facts = p.facts.encode()
		} else if !p.isNews(report) {
			continue
		}
		if err := p.update(ctx, change); err != nil {
			return err
		}
	}
	return nil
}

// fail also puts on the token a failed read that only a person can cure, such as
// missing RBAC: nobody may be watching this process's log.
func (p *pass) fail(ctx context.Context, cause error) error {
	blocker, ok := kube.BlockerFor(cause)
	if !ok {
		return cause
	}
	p.reportOnly(ctx, blocker)
	return cause
}

// timedOut also knows client-go's refusal to wait past a deadline for its rate limit.
func timedOut(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || err != nil && strings.Contains(err.Error(), "would exceed context deadline")
}

func (p *pass) reportTimeout(ctx context.Context, cause error) {
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	p.reportOnly(ctx, belay.Blocker{
		Reason: ReasonStepTimedOut, Object: p.subject.Ref(),
		Message: fmt.Sprintf("The API server is too slow for a read to justify a write: %v.", cause),
		Remedy:  "Raise the QPS and Burst of the controller's client, and check the API server's latency.",
	})
}

func (p *pass) reportOnly(ctx context.Context, blocker belay.Blocker) {
	p.progress.Blockers = []belay.Blocker{blocker}
	for _, role := range []Role{Owner, Storage, Compute} {
		if p.plays(role) && p.token.State != "" && !p.opts.DryRun {
			p.notice(p.update(ctx, cancellation.Change{Report: &cancellation.Report{Participant: participant(role), Blockers: p.progress.Blockers}}))
			return
		}
	}
}

// distinct joins the lists, keeping one blocker for each reason and object.
func distinct(lists ...[]belay.Blocker) []belay.Blocker {
	var all []belay.Blocker
	for _, blocker := range slices.Concat(lists...) {
		if !slices.ContainsFunc(all, func(b belay.Blocker) bool { return b.Reason == blocker.Reason && b.Object == blocker.Object }) {
			all = append(all, blocker)
		}
	}
	return all
}
