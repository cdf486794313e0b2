package operation

import (
	"cmp"
	"math"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/owner"
)

// observed is an operation's status, with its object and what that asks for.
type observed struct {
	Status
	// object is nil once it is gone.
	object  metav1.Object
	request annotations.Request
}

func (s observed) abortable() bool { return s.Finished == "" && s.Committed == "" }

// judge puts the point of no return before any request.
func judge(s observed, asked owner.Verdict, expired bool) owner.Verdict {
	switch {
	case s.Committed != "":
		return owner.Commit(s.Committed)
	case asked.State != "":
		return asked
	case s.request.Abort:
		return owner.Cancel(cancellation.CauseAnnotation, s.request.Reason)
	case s.object == nil || s.object.GetDeletionTimestamp() != nil:
		return owner.Cancel(cancellation.CauseSubjectDeleted, "it was deleted before it was seen to finish")
	case s.Withdrawn != "":
		return owner.Cancel(cancellation.CauseRequested, s.Withdrawn)
	case s.Stalled != "" && expired:
		return owner.Cancel(cancellation.CauseLapsed, s.Stalled)
	}
	return owner.Verdict{}
}

// plan is what follows from a token's verdict.
type plan struct {
	Undo
	// undone lets later stages go ahead.
	undone  bool
	outcome cancellation.Outcome
	note    string
}

// decide says what to do for a token that has been given any verdict that is due.
// undo is nil if the operation's parts could not all be read.
func decide(s observed, token cancellation.Token, self cancellation.Participant, undo *Undo) (p plan) {
	cancelled := token.State == cancellation.Cancelled
	switch {
	case s.Finished != "" && s.Lost:
		p.outcome, p.note = cancellation.Lost, strings.TrimSpace("It "+s.Finished+". "+s.Note)
	case s.Finished != "" && (cancelled || s.request.Abort):
		p.outcome, p.note = cancellation.Completed, strings.TrimSpace("The abort came too late: it "+s.Finished+". "+s.Note)
	case s.Finished != "":
		p.outcome, p.note = cancellation.Completed, s.Note
	case s.object == nil && (token.State == cancellation.Committed || s.Committed != ""):
		p.outcome, p.note = cancellation.Lost, "It was deleted past its point of no return, before it finished."
	case s.Committed != "" && (cancelled || s.request.Abort):
		p.Block(cmp.Or[belay.Reason](s.TooLate.Reason, ReasonCommitted), token.Subject.Ref(), "It cannot be aborted: "+s.Committed+".", cmp.Or(s.TooLate.Remedy, "Let it finish."))
		p.Blockers = append(p.Blockers, s.Blockers...)
	case !cancelled:
		p.Blockers = s.Blockers
	case undo == nil:
	case len(token.Late(self.Stage)) > 0:
		p.Blockers = slices.Concat(token.Late(self.Stage), undo.Blockers)
	case len(undo.Writes)+len(undo.Blockers) > 0:
		p.Undo = *undo
	default:
		token.Participants = slices.DeleteFunc(slices.Clone(token.Participants), func(r cancellation.Report) bool { return r.Name == self.Name })
		if p.Blockers, p.undone = token.Late(math.MaxInt), true; len(p.Blockers) == 0 {
			p.outcome, p.note = cancellation.Aborted, undo.Note
		}
	}
	return p
}
