// Package owner is a token's life for any workflow: open, renew, verdict, settle. It
// uses only the Manager's public calls, and in a dry run makes none that writes.
package owner

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
)

// Owner is one step's dealings with one token.
type Owner struct {
	Tokens  *cancellation.Manager
	Subject cancellation.Subject
	DryRun  bool
	// Token and Now are the step's own, which every call keeps up to date. The token has
	// no State if there is none.
	Token *cancellation.Token
	Now   *time.Time
	// Did, if set, is told of the opening, the verdict and the outcome.
	Did func(belay.Action)
}

// Verdict is what an owner makes of an Active token. The zero value lets the work go on.
type Verdict struct {
	State  cancellation.State
	Kind   cancellation.CauseKind
	Reason string
}

// Cancel returns the verdict that calls the work off.
func Cancel(kind cancellation.CauseKind, reason string) Verdict {
	return Verdict{State: cancellation.Cancelled, Kind: kind, Reason: reason}
}

// Commit returns the verdict that the work is past its point of no return.
func Commit(reason string) Verdict { return Verdict{State: cancellation.Committed, Reason: reason} }

// Applied returns the token as the verdict would leave it.
func (v Verdict) Applied(token cancellation.Token, now time.Time) cancellation.Token {
	if token.State = v.State; v.State == cancellation.Committed {
		token.Commit = cancellation.Commit{Reason: v.Reason, At: now}
	} else {
		token.Cause = cancellation.Cause{Kind: v.Kind, Reason: v.Reason, At: now}
	}
	return token
}

// Read reads the token and the cluster's time, and records any pending request to cancel.
func (o Owner) Read(ctx context.Context) (err error) {
	if o.DryRun {
		*o.Token, err = o.Tokens.Get(ctx, o.Subject.UID)
	} else {
		*o.Token, err = o.Tokens.Resolve(context.WithValue(ctx, leases.SubjectKey{}, o.Subject), o.Subject.UID)
	}
	if err != nil && !errors.Is(err, cancellation.ErrNotFound) {
		return err
	}
	if err := o.foreign(*o.Token); err != nil {
		*o.Token = cancellation.Token{}
		return err
	}
	if *o.Now, err = o.Tokens.Now(ctx); err != nil {
		return err
	}
	return o.pretendPending(ctx)
}

// ErrForeign means that the UID's token is for a subject in another namespace. A tenant can
// put any UID in a label, and must not steer another's token by that.
var ErrForeign = errors.New("its subject is in another namespace")

func (o Owner) foreign(token cancellation.Token) error {
	if token.State == "" || token.Subject.Namespace == o.Subject.Namespace {
		return nil
	}
	return kube.InvalidWithRemedy(token.Lease, ErrForeign, "If the UID is this object's, delete the Lease and remove its finalizer.")
}

func (o Owner) pretendPending(ctx context.Context) error {
	if cause, pending := o.Token.Pending(*o.Now); pending && o.DryRun {
		return o.Decide(ctx, Cancel(cause.Kind, cause.Reason))
	}
	return nil
}

// Open opens the token, unless there is one. It never lapses by itself: only an owner can
// tell that another controller's work has stalled.
func (o Owner) Open(ctx context.Context, spec cancellation.Spec) error {
	if o.Token.State != "" {
		return nil
	}
	spec.Subject, spec.HealthTested = o.Subject, true
	if o.DryRun {
		*o.Token = cancellation.Token{
			Subject: o.Subject, State: cancellation.Active, HealthTested: true, Window: spec.Window, Opened: *o.Now, Renewed: *o.Now, Facts: spec.Facts,
		}
	} else if err := kube.NeedLive(ctx); err != nil {
		return err
	} else if err := o.take(o.Tokens.Open(ctx, spec)); err != nil {
		return err
	}
	var detail string
	if spec.Window > 0 {
		detail = "window " + spec.Window.String()
	}
	o.did("open a token for", detail)
	return nil
}

// RenewalDue reports whether a third of the window has passed.
func RenewalDue(token cancellation.Token, now time.Time) bool {
	return now.Sub(token.Renewed) >= token.Window/3
}

// Learnt returns those of the facts that the token lacks. Writing back the others could
// undo what another process has learnt since.
func (o Owner) Learnt(facts map[string]string) map[string]string {
	facts = maps.Clone(facts)
	maps.DeleteFunc(facts, func(name, value string) bool { return o.Token.Facts[name] == value })
	return facts
}

// Update makes the change, if it is one. A fact outlives what showed it, so it takes live reads.
func (o Owner) Update(ctx context.Context, change cancellation.Change) error {
	if !o.DryRun {
		if change.Facts = o.Learnt(change.Facts); len(change.Facts) > 0 && kube.IsCached(ctx) {
			return kube.NeedLive(ctx)
		}
		return o.take(o.Tokens.Update(ctx, o.Subject.UID, change))
	}
	o.Token.Facts = labels.Merge(o.Token.Facts, change.Facts)
	if deadline := o.Token.Opened.Add(change.Timeout); change.Timeout > 0 && (o.Token.Deadline.IsZero() || deadline.Before(o.Token.Deadline)) {
		o.Token.Deadline = deadline
	}
	return o.pretendPending(ctx)
}

// Report says what a participant waits for.
func (o Owner) Report(ctx context.Context, participant cancellation.Participant, blockers []belay.Blocker) error {
	return o.Update(ctx, cancellation.Change{Report: &cancellation.Report{Participant: participant, Blockers: blockers}})
}

// Decide makes the verdict an Active token's, unless another process is first.
func (o Owner) Decide(ctx context.Context, v Verdict) (err error) {
	switch uid := o.Subject.UID; {
	case v.State == "" || o.Token.State != cancellation.Active:
		return nil
	case o.DryRun:
		*o.Token = v.Applied(*o.Token, *o.Now)
	case v.State == cancellation.Committed:
		err = o.take(o.Tokens.Commit(ctx, uid, v.Reason))
	case v.Kind == cancellation.CauseLapsed:
		err = o.take(o.Tokens.Lapse(ctx, uid, v.Reason))
	default:
		err = o.take(o.Tokens.Cancel(ctx, uid, v.Kind, v.Reason))
	}
	switch {
	case o.Token.State != v.State:
	case v.State == cancellation.Committed:
		o.did("commit", v.Reason)
	default:
		o.did("cancel", fmt.Sprintf("%s: %q", v.Kind, v.Reason))
	}
	return err
}

// Settle records the outcome, which the step has verified.
func (o Owner) Settle(ctx context.Context, outcome cancellation.Outcome, note string) error {
	if !o.DryRun {
		if err := o.take(o.Tokens.Settle(ctx, o.Subject.UID, outcome, note)); err != nil {
			return err
		}
	}
	o.did("settle", string(outcome))
	return nil
}

// take keeps the token that a request returned. Losing the verdict to the other side is
// no error, and a token that has vanished is a lost race.
func (o Owner) take(token cancellation.Token, err error) error {
	switch foreign := o.foreign(token); {
	case foreign != nil:
		return foreign
	case errors.Is(err, cancellation.ErrNotFound):
		return fmt.Errorf("%v: %w", err, kube.ErrChanged) //nolint:errorlint // Only the race is for callers to see.
	case err == nil, errors.As(err, new(*cancellation.CommittedError)), token.State == cancellation.Cancelled && errors.As(err, new(cancellation.Cause)):
		*o.Token = token
		return nil
	}
	return err
}

func (o Owner) did(verb, detail string) {
	if o.Did != nil {
		o.Did(belay.Action{Verb: verb, Object: o.Subject.Ref(), Detail: detail})
	}
}

// Stopped reports whether the named participant has reported that it has stopped.
func Stopped(token cancellation.Token, participant string) bool {
	return slices.ContainsFunc(token.Participants, func(r cancellation.Report) bool { return r.Name == participant && r.Stopped })
}
