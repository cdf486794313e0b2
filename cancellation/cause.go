package cancellation

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// CauseKind is the way in which a token was cancelled, or a Context ended.
type CauseKind string

// The ways to cancel a token.
const (
	// CauseRequested: a call to Cancel, or the state was set by hand.
	CauseRequested CauseKind = "Requested"
	// CauseAnnotation: the subject has AnnotationAbort.
	CauseAnnotation CauseKind = "AbortAnnotation"
	// CauseSubjectDeleted: the subject was deleted.
	CauseSubjectDeleted CauseKind = "SubjectDeleted"
	// causeBackdated: the Lease's acquireTime was changed.
	causeBackdated CauseKind = "Backdated"
	// causeLeaseDeleted: the Lease was deleted.
	causeLeaseDeleted CauseKind = "LeaseDeleted"
	// CauseLapsed: a window passed without renewal.
	CauseLapsed CauseKind = "Lapsed"
	// CauseDeadline: the hard deadline passed.
	CauseDeadline CauseKind = "DeadlineExceeded"
	// CauseParent: the parent token was cancelled.
	CauseParent CauseKind = "ParentCancelled"
	// CauseFailed: the operation failed by itself.
	CauseFailed CauseKind = "OperationFailed"
)

// Ways in which a Context ends without a cancel. They are local, and no verdict:
// stop working, but undo nothing.
const (
	// causeOutOfTouch: this process saw no renewal for a window and could record
	// nothing, or its manager stopped.
	causeOutOfTouch CauseKind = "OutOfTouch"
	// causeVerdictUnknown: the Lease vanished before a verdict was seen.
	causeVerdictUnknown CauseKind = "VerdictUnknown"
	// causeFinished: the token was committed, and is now settled or gone.
	causeFinished CauseKind = "Finished"
)

func (k CauseKind) recordable() bool {
	switch k {
	case CauseRequested, CauseAnnotation, CauseSubjectDeleted, causeBackdated, causeLeaseDeleted,
		CauseLapsed, CauseDeadline, CauseParent, CauseFailed:
		return true
	}
	return false
}

// Cause says why a token was cancelled or a Context ended. It is the error that
// context.Cause returns; get it with errors.As and a variable of type Cause.
type Cause struct {
	Kind CauseKind
	// Reason is text for people.
	Reason string
	// By is the name of the host that recorded it, and At when, in cluster time.
	By string
	At time.Time
	// Local means that only this process's Context ended, and that the token may
	// not be cancelled.
	Local bool
}

func (c Cause) Error() string {
	text := "cancelled"
	if c.Local {
		text = "ended without a cancel"
	}
	if c.By != "" {
		text += fmt.Sprintf(" by %q", c.By)
	}
	text += fmt.Sprintf(" (%s)", c.Kind)
	if c.Reason != "" {
		text += fmt.Sprintf(": %q", c.Reason)
	}
	return text
}

// Unwrap returns context.DeadlineExceeded for the hard deadline, and
// context.Canceled for every other kind.
func (c Cause) Unwrap() error {
	if c.Kind == CauseDeadline {
		return context.DeadlineExceeded
	}
	return context.Canceled
}

// Commit says why a token passed its point of no return, who said so, and when.
type Commit struct {
	Reason string
	By     string
	At     time.Time
}

// CommittedError is the refusal to cancel a committed token.
type CommittedError struct {
	Subject Subject
	Commit  Commit
}

func (e *CommittedError) Error() string {
	return fmt.Sprintf("%s is past the point of no return: %q", e.Subject.Ref(), e.Commit.Reason)
}

// ErrNotFound says that the subject has no token.
var ErrNotFound = errors.New("no such token")

// ErrNothingToAbort is wrapped by a workflow's Abort when there is no such
// operation, or it has finished and left nothing behind.
var ErrNothingToAbort = errors.New("nothing to abort")
