package backup

import (
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/owner"
)

// standing is how far an operation has come, whatever its kind.
type standing struct {
	// object is nil once it is gone.
	object metav1.Object
	// finished, if set, ends the sentence "<the object> ...", and says why there is
	// nothing to abort.
	finished string
	// committed, if set, says why it can no longer be undone.
	committed string
	failing   bool
}

// undoing is what an abort has left to do. With neither, it is over.
type undoing struct {
	deletions []deletion
	blockers  []belay.Blocker
}

// deletion is of an object exactly as it was read.
type deletion struct {
	belay.Action
	object metav1.Object
}

func (d deletion) same(other deletion) bool { return d.Action == other.Action }

func (u *undoing) delete(ref belay.Ref, object metav1.Object, why string) {
	u.deletions = append(u.deletions, deletion{belay.Action{Verb: "delete", Object: ref, Detail: why}, object})
}

func (u *undoing) block(reason belay.Reason, object belay.Ref, message, remedy string) {
	u.blockers = append(u.blockers, belay.Blocker{Reason: reason, Object: object, Message: message, Remedy: remedy})
}

// judge puts the point of no return before any request.
func judge(s standing, asked owner.Verdict, request cancellation.Request) owner.Verdict {
	switch {
	case s.committed != "":
		return owner.Commit(s.committed)
	case asked.State != "":
		return asked
	case request.Abort:
		return owner.Cancel(cancellation.CauseAnnotation, request.Reason)
	case s.object == nil || deleting(s.object):
		return owner.Cancel(cancellation.CauseSubjectDeleted, "it was deleted before it was seen to finish")
	}
	return owner.Verdict{}
}

// plan is what follows from a token's verdict.
type plan struct {
	undoing
	outcome cancellation.Outcome
	note    string
}

// decide says what to do for a token that has been given any verdict that is due.
// undo is nil if the operation's parts could not all be read.
func decide(s standing, token cancellation.Token, abortAsked bool, undo *undoing) (p plan) {
	subject, cancelled := token.Subject.Ref(), token.State == cancellation.Cancelled
	switch {
	case s.finished != "":
		p.outcome = cancellation.Completed
		if cancelled {
			p.note = "The abort came too late: it " + s.finished + "."
		}
	case s.object == nil && (token.State == cancellation.Committed || s.committed != ""):
		p.outcome, p.note = cancellation.Lost, "It was deleted past its point of no return, before it finished."
	case s.committed != "" && (cancelled || abortAsked):
		p.block(ReasonCommitted, subject, "It cannot be aborted: "+s.committed+".", "Let it finish. To undo it afterwards, restore another backup or stop the new VM.")
	case !cancelled:
		if s.failing {
			p.block(ReasonFailing, subject, "Harvester reports an error in its status, and retries with no time limit.", "Read its status and clear the cause, or abort it.")
		}
	case undo == nil:
	case len(token.Late(Stage)) > 0:
		p.blockers = slices.Concat(token.Late(Stage), undo.blockers)
	case len(undo.deletions)+len(undo.blockers) > 0:
		p.undoing = *undo
	case s.object == nil:
		p.outcome = cancellation.Aborted
	}
	return p
}

func deleting(object metav1.Object) bool { return object.GetDeletionTimestamp() != nil }

// lingers ends a sentence about an object that should have gone.
func lingers(object metav1.Object) string {
	if !deleting(object) {
		return "has not been deleted"
	}
	return fmt.Sprintf("is deleted, and held by %s", strings.Join(object.GetFinalizers(), ", "))
}
