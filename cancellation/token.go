package cancellation

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/telemetry"
)

// State is a token's verdict, or the lack of one.
type State string

// The states of a token. It leaves Active once, for good.
const (
	Active State = "Active"
	// Cancelled records intent. It never says how the operation ended.
	Cancelled State = "Cancelled"
	// Committed is the point of no return: a cancel is refused.
	Committed State = "Committed"
)

// Further answers of [Manager.Check]. No token has these states.
const (
	// Unknown means "don't know yet". It never means "not cancelled".
	Unknown State = "Unknown"
	// Absent means that the subject has no token.
	Absent State = "Absent"
)

// Outcome is how an operation was verified to have ended: a word of at most 63
// letters and digits. Workflows may declare their own.
type Outcome string

// Common outcomes.
const (
	// Aborted: the operation was undone. A migration's guest is on the source.
	Aborted Outcome = "Aborted"
	// Completed: the operation ran to its end.
	Completed Outcome = "Completed"
	// Migrated: the guest is on the target, even if a cancel came too late.
	Migrated Outcome = "Migrated"
	// Lost: what the operation worked on did not survive it.
	Lost Outcome = "Lost"
)

// Participant is a party that must stop when a token is cancelled.
type Participant struct {
	// Name is at most 63 letters, digits, '-', '_' and '.'.
	Name string
	// Stage orders cleanup: lower stages stop first. A name keeps the stage that
	// it first had.
	Stage int
}

// Report is what a participant says of itself.
type Report struct {
	Participant
	// Stopped lets later stages go ahead. A later report does not take it back.
	Stopped bool
	// Blockers are what it waits for now. They replace those of its last report.
	Blockers []belay.Blocker
}

// Token is a snapshot of a token's record. Its times are the cluster's: compare
// them with [Manager.Now], never with the local clock.
type Token struct {
	Subject Subject
	// Lease is where the record is kept.
	Lease belay.Ref

	State State
	// Cause is set if the state is Cancelled.
	Cause Cause
	// Commit is set if the state is Committed.
	Commit Commit

	// Outcome is empty until the token is settled. Note adds to it, for people.
	Outcome   Outcome
	Note      string
	SettledAt time.Time

	// Window is how long the token lives without renewal.
	Window time.Duration
	// Opened never changes. A cancel backdates Renewed.
	Opened, Renewed time.Time
	// Deadline is the hard deadline, or zero.
	Deadline time.Time
	// HealthTested means that only the owner records a lapse.
	HealthTested bool
	// Parent is the subject UID of the token whose cancel also cancels this one.
	Parent types.UID

	// Participants holds each one's latest report, ordered by stage and name.
	Participants []Report
	// Blockers are those of all participants.
	Blockers []belay.Blocker
	// Facts are what the owner has recorded. They are claims: check them against
	// live objects before acting on them.
	Facts map[string]string

	// Backdated means that acquireTime was changed while the token was Active.
	Backdated bool
	// Deleted is when the Lease's deletion was asked for, or zero.
	Deleted time.Time
	// Released means that the Lease has lost its finalizer with no outcome, as after
	// [Manager.DropFinalizers]: nobody is expected to settle it.
	Released bool

	// leaseUID tells a token from one opened later for the same subject.
	leaseUID    types.UID
	traceparent string
	// phases and calls are by participant, and never changed in place.
	phases map[string]phase
	calls  map[string]string
	// resource is the subject's, if Own watches it. The token then outlasts its retention
	// while the subject exists, since without it Own would run the operation again.
	resource string
	// attended is the last time that anyone is known to have worked on it.
	attended time.Time
}

// Settled reports whether the token has its outcome.
func (t Token) Settled() bool { return t.Outcome != "" }

func (t Token) expires() time.Time { return t.Renewed.Add(t.Window) }

// Pending returns the request to cancel that [Manager.Resolve] would record at
// that time, if there is one. It cannot see the parent.
func (t Token) Pending(now time.Time) (Cause, bool) {
	switch kind := t.pending(now); kind {
	case causeBackdated:
		return Cause{Kind: kind, Reason: "the Lease's acquireTime was changed"}, true
	case causeLeaseDeleted:
		return Cause{Kind: kind, Reason: "the Lease was deleted"}, true
	case CauseDeadline:
		return t.deadlineCause(), true
	case CauseLapsed:
		return t.lapseCause(), true
	}
	return Cause{}, false
}

// pending gives the earlier of a lapse and the deadline, and the deadline in a tie.
func (t Token) pending(now time.Time) CauseKind {
	lapsed := !t.HealthTested && !now.Before(t.expires())
	switch {
	case t.State != Active:
		return ""
	case t.Backdated:
		return causeBackdated
	case !t.Deleted.IsZero():
		return causeLeaseDeleted
	case !t.Deadline.IsZero() && !now.Before(t.Deadline) && (!lapsed || !t.expires().Before(t.Deadline)):
		return CauseDeadline
	case lapsed:
		return CauseLapsed
	}
	return ""
}

func (t Token) deadlineCause() Cause {
	return Cause{Kind: CauseDeadline, Reason: fmt.Sprintf("the hard deadline of %s passed", t.Deadline.Sub(t.Opened))}
}

func (t Token) lapseCause() Cause {
	return Cause{Kind: CauseLapsed, Reason: fmt.Sprintf("not renewed for %s", t.Window)}
}

// stopped reports whether the named participant has reported that it has stopped.
func (t Token) stopped(participant string) bool {
	return slices.ContainsFunc(t.Participants, func(r Report) bool { return r.Name == participant && r.Stopped })
}

// Late returns a blocker for each participant of an earlier stage that has not
// stopped. The stage's cleanup may start when there is none.
func (t Token) Late(stage int) []belay.Blocker { return t.lateBlockers(t.late(stage), "stop") }

func (t Token) lateBlockers(late []Report, to string) (blockers []belay.Blocker) {
	for _, report := range late {
		what := "reported that it has stopped"
		if to != "stop" {
			what = "joined"
		}
		who := fmt.Sprintf("Participant %q of stage %d", report.Name, report.Stage)
		if report.Stage == ownerStage {
			who = "The owner"
		}
		blockers = append(blockers, belay.Blocker{
			Reason:  ReasonParticipantLate,
			Object:  t.Lease,
			Message: who + " has not " + what + ".",
			Remedy:  "Clear its blockers, or start the controller that plays it.",
		})
	}
	return blockers
}

func (t Token) late(stage int) []Report {
	return slices.DeleteFunc(slices.Clone(t.Participants), func(r Report) bool {
		return r.Stage >= stage || r.Stopped || t.State == Cancelled && t.phases[r.Name] == expected
	})
}

// Trace returns a context whose spans join the trace of the token's cancel.
func (t Token) Trace(ctx context.Context) context.Context {
	return telemetry.Extract(ctx, t.traceparent)
}

// decided is when the verdict was recorded, or zero.
func (t Token) decided() time.Time {
	if t.State == Committed {
		return t.Commit.At
	}
	return t.Cause.At
}

func (t Token) clone() Token {
	t.Facts, t.Blockers, t.Participants = maps.Clone(t.Facts), slices.Clone(t.Blockers), slices.Clone(t.Participants)
	for i := range t.Participants {
		t.Participants[i].Blockers = slices.Clone(t.Participants[i].Blockers)
	}
	return t
}
