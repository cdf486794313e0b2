package tokencontract

import (
	"context"
	"errors"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/belay-k8s/belay/cancellation"
)

var verdictCases = map[string]func(*scene){
	"the first cause stands, and the Lease reads as expired": func(s *scene) {
		m := s.cli("cli", defaults)
		s.open(m, "a")
		first := s.cancel(m, "a")
		second := s.ok(m.Cancel(s.ctx, "a", cancellation.CauseAnnotation, "later"))
		s.want(second.Cause == first.Cause && first.Cause.By == "cli" && first.Cause.Reason == "maintenance", "causes %+v and %+v", first.Cause, second.Cause)
		spec := s.lease(leaseName("a")).Spec
		for _, at := range []time.Time{spec.AcquireTime.Time, spec.RenewTime.Time} {
			s.want(at.Add(first.Window).Before(first.Cause.At), "%s plus the window is not before the cancel at %s", at, first.Cause.At)
		}
		_, commitErr := m.Commit(s.ctx, "a", "too late")
		_, renewErr := m.Renew(s.ctx, "a")
		for _, err := range []error{commitErr, renewErr} {
			s.want(errors.Is(err, first.Cause) && errors.Is(err, context.Canceled), "got %v, want the cause", err)
		}
	},

	"a committed token refuses every cancel, saying why": func(s *scene) {
		m := s.cli("owner", defaults)
		s.open(m, "a", timeout(time.Hour))
		s.ok(m.Commit(s.ctx, "a", "post-copy"))
		s.age("a", 2*time.Hour)
		s.edit("a", func(l *coordinationv1.Lease) { l.Spec.AcquireTime = nil })
		s.annotate("a", "state", "Cancelled")
		s.delete("a")
		token, err := m.Cancel(s.ctx, "a", cancellation.CauseRequested, "")
		var refusal *cancellation.CommittedError
		s.want(errors.As(err, &refusal) && strings.Contains(err.Error(), "post-copy") && refusal.Commit.By == "owner", "got %v", err)
		s.wantState(token, cancellation.Committed)
		s.want(s.lease(leaseName("a")).Annotations[key+"state"] == "Committed", "the state was not put back")
	},

	"a backdate cancels a token that is three windows old": func(s *scene) {
		m := s.cli("owner", defaults)
		token := s.open(m, "a", healthTested)
		s.age("a", 3*token.Window)
		s.ok(m.Renew(s.ctx, "a"))
		backdated := s.now(m).Add(-token.Window)
		s.edit("a", func(l *coordinationv1.Lease) { l.Spec.AcquireTime.Time = backdated })
		s.want(s.ok(m.Get(s.ctx, "a")).Backdated, "Get does not show the backdate")
		token, _ = m.Renew(s.ctx, "a")
		s.wantCause(token, "Backdated")
	},

	"a commit loses to each pending request": func(s *scene) {
		m := s.cli("owner", defaults)
		s.open(m, "backdated")
		s.edit("backdated", func(l *coordinationv1.Lease) { l.Spec.AcquireTime.Time = l.Spec.AcquireTime.Add(-time.Microsecond) })
		s.open(m, "deleted")
		s.delete("deleted")
		s.open(m, "lapsed", timeout(time.Hour))
		s.age("lapsed", 2*time.Hour)
		s.open(m, "overdue", timeout(time.Minute), healthTested)
		s.age("overdue", 2*time.Minute)
		s.open(m, "strict", window(time.Minute), timeout(time.Minute))
		s.age("strict", 2*time.Minute)
		for _, token := range must(m.List(s.ctx)) {
			after, err := m.Commit(s.ctx, token.Subject.UID, "")
			s.want(err != nil, "%s was committed", token.Subject.UID)
			s.wantCause(after, map[string]cancellation.CauseKind{
				"backdated": "Backdated", "deleted": "LeaseDeleted", "lapsed": cancellation.CauseLapsed,
				"overdue": cancellation.CauseDeadline, "strict": cancellation.CauseDeadline,
			}[string(token.Subject.UID)])
		}
	},

	"setting the state by hand cancels, for good": func(s *scene) {
		m := s.process("owner", defaults)
		s.open(m, "a")
		joined := s.join(m, "a", "worker", 0)
		s.edit("a", func(l *coordinationv1.Lease) {
			l.Annotations[key+"state"], l.Annotations[key+"cause"] = "cancelled", "the rack is on fire"
		})
		cause := s.ended(joined, cancellation.CauseRequested)
		s.want(cause.Reason == "the rack is on fire" && !cause.Local, "cause %+v", cause)
		s.await("the record to be completed", func() bool { return s.lease(leaseName("a")).Annotations[key+"cancelled-at"] != "" })
		s.annotate("a", "state", "Active")
		s.wantCause(s.ok(m.Get(s.ctx, "a")), cancellation.CauseRequested)
		s.await("the state to be put back", func() bool { return s.lease(leaseName("a")).Annotations[key+"state"] == "Cancelled" })
	},

	"whoever runs records a lapse": func(s *scene) {
		s.open(s.cli("owner", defaults), "a", window(time.Second))
		m := s.process("bystander", defaults)
		s.inTime("the lapse", func() bool { return m.Check("a") == cancellation.Cancelled })
		token := s.ok(m.Get(s.ctx, "a"))
		s.wantCause(token, cancellation.CauseLapsed)
		s.want(token.Cause.By == "bystander" && !token.Cause.At.Before(token.Opened.Add(time.Second)), "opened at %s, cause %+v", token.Opened, token.Cause)
	},

	"only the owner lapses a health-tested token, and loses to a renewal": func(s *scene) {
		owner, other := s.process("owner", defaults), s.cli("other", defaults)
		s.open(owner, "a", healthTested)
		joined := s.join(owner, "a", "worker", 0)
		s.age("a", time.Hour)
		s.wantState(s.ok(other.Resolve(s.ctx, "a")), cancellation.Active)
		s.wantState(s.ok(owner.Resolve(s.ctx, "a")), cancellation.Active)
		s.ok(other.Renew(s.ctx, "a"))
		s.wantState(s.ok(owner.Lapse(s.ctx, "a", "stuck")), cancellation.Active)
		_, err := owner.Cancel(s.ctx, "a", cancellation.CauseLapsed, "stuck")
		s.wantError(err, "with Lapse")
		s.want(joined.Err() == nil, "the context ended: %v", context.Cause(joined))
		s.age("a", time.Hour)
		s.wantCause(s.ok(owner.Lapse(s.ctx, "a", "stuck")), cancellation.CauseLapsed)
	},

	"a hard deadline is brought forward but never extended": func(s *scene) {
		m := s.cli("owner", defaults)
		opened := s.open(m, "a", timeout(time.Hour)).Opened
		for _, step := range [][2]time.Duration{{2 * time.Hour, time.Hour}, {30 * time.Minute, 30 * time.Minute}} {
			token := s.ok(m.Update(s.ctx, "a", cancellation.Change{Renew: true, Timeout: step[0]}))
			s.want(token.Deadline.Sub(opened) == step[1], "after asking for %s the timeout is %s", step[0], token.Deadline.Sub(opened))
		}
		s.age("a", time.Minute)
		s.wantCause(s.ok(m.Update(s.ctx, "a", cancellation.Change{Timeout: time.Second})), cancellation.CauseDeadline)
	},

	"settling gives a verdict, and the first outcome stands": func(s *scene) {
		m := s.cli("owner", defaults)
		s.open(m, "a")
		s.open(m, "b")
		s.wantState(s.ok(m.Settle(s.ctx, "a", cancellation.Migrated, "")), cancellation.Committed)
		s.wantCause(s.ok(m.Settle(s.ctx, "b", cancellation.Lost, "the node died")), cancellation.CauseFailed)
		token := s.ok(m.Settle(s.ctx, "b", cancellation.Aborted, ""))
		s.want(token.Outcome == cancellation.Lost && token.Note == "the node died", "outcome %s, note %q", token.Outcome, token.Note)
		s.want(len(s.lease(leaseName("b")).Finalizers) == 0, "the finalizer stayed")
	},
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
