// Package operation makes work that another controller does cancellable.
//
// You describe the operation: how far it has come, and what undoes it. A [Controller]
// then gives it a token, watches for an abort, a deletion or a timeout, confirms and
// makes the writes, shows blockers, and records the outcome. For work that your own
// process does, see cancellation.Manager.Own.
package operation

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
)

// ReasonCommitted means that an abort was asked for past the point of no return.
const ReasonCommitted belay.Reason = "OperationCommitted"

// Resource is a kind of object.
type Resource struct {
	schema.GroupVersionResource
	Kind string
}

// Description describes an operation on objects that decode as T: a Kubernetes type, or
// a struct that embeds metav1.ObjectMeta as "metadata" beside the fields that it needs.
type Description[T any] struct {
	Resource Resource
	// Name tells this operation from others on the same object, as in Subject.Operation.
	Name string
	// Attempt, if set, numbers the operations that one object has in turn.
	Attempt func(*T) int
	// Recurs is for an object that does not count them. Whenever it has no unsettled
	// token and is not Finished, that is the next attempt.
	Recurs bool
	// SpendsAbort removes the abort annotation before each outcome, so that it does not cancel
	// the next attempt too. That takes the right to patch the object.
	SpendsAbort bool
	// Participant is who undoes it, and in which stage. The default is "operation", in 0.
	Participant cancellation.Participant

	// Observe says how far the operation has come. It writes nothing, and reads whatever
	// else it needs live, since it is called again to confirm each write.
	Observe func(context.Context, Seen[T]) (Status, error)

	// Window is how long the operation may be Stalled. The default is five minutes.
	Window time.Duration
	// Timeout, if set, is a hard deadline, from the opening of the token.
	Timeout time.Duration
	// Namespace limits Run and Subscribe to one namespace.
	Namespace string
	// DryRun makes no write, not even to a token, and returns the actions unmade.
	DryRun bool
}

// Seen is what Observe starts from.
type Seen[T any] struct {
	Subject cancellation.Subject
	// Object is nil once it is gone. Do not change it.
	Object *T
	// Superseded means that the object has gone on to another attempt.
	Superseded bool
	// Facts are those of earlier answers. Anyone who can edit the Lease can edit them,
	// so let them say where to look, and never what to destroy.
	Facts map[string]string
	// Token has no State until it is opened. It tells work that has finished from work
	// that an abort has undone. Now is the cluster's time.
	Token cancellation.Token
	Now   time.Time
}

// Status is how far an operation has come. With no text set, it runs and is healthy.
type Status struct {
	// Finished says why there is nothing to abort, as in "has finished". The outcome is
	// Completed, and an object that has no token gets none.
	Finished string
	// Lost, beside Finished, makes the outcome Lost: it is over, and did not end well.
	Lost bool
	// Note goes with either outcome.
	Note string
	// Withdrawn says how it was called off by other means. That cancels the token, so
	// that Undo verifies it.
	Withdrawn string
	// Committed says why it can no longer be undone, as in "its VM has booted".
	Committed string
	// TooLate, if set, has the reason and the remedy for an abort that comes after that.
	TooLate belay.Blocker
	// Stalled says why it is not healthy. After a window of that, it is cancelled.
	Stalled string
	// Blockers are what holds it up while it runs.
	Blockers []belay.Blocker
	// Facts are kept in the token before anything is undone. An empty value is ignored.
	Facts map[string]string

	// Undo is called after a cancel, at each step, and says what is left to do.
	Undo func(context.Context) (Undo, error)
	// Incomplete is why some parts could not be read. It holds up Undo, but not the cancel.
	Incomplete error
}

// Undo is what an abort has left to do. With no write and no blocker the outcome is
// Aborted, so return that only when you have seen that nothing is left.
type Undo struct {
	// Writes are made in order. Each is made only if observing again still calls for it.
	Writes []Write
	// Unordered means that no write counts on another, so one that fails holds up none.
	Unordered bool
	// Blockers are what the abort waits for.
	Blockers []belay.Blocker
	// Note goes with the outcome Aborted, and says what the abort could not take back.
	Note string
	// Poll, if set, is the longest pause before the next step, however old the abort.
	Poll time.Duration
	// Again, if set, replaces that second observation with a quicker one. It and the
	// write have ten seconds together.
	Again func(context.Context) (Undo, error)
}

// Write is a change to an object exactly as it was read: the same UID and resourceVersion.
type Write struct {
	belay.Action
	// Do makes a write that is neither a Delete nor a Patch. It brings its own guard.
	Do func(context.Context) error

	resource Resource
	object   metav1.Object
	patch    map[string]any
}

// Delete adds a graceful deletion.
func (u *Undo) Delete(resource Resource, object metav1.Object, why string) {
	u.add("delete", why, Write{resource: resource, object: object})
}

// Patch adds a JSON merge patch.
func (u *Undo) Patch(resource Resource, object metav1.Object, patch map[string]any, why string) {
	u.add("patch", why, Write{resource: resource, object: object, patch: patch})
}

// Block adds a blocker.
func (u *Undo) Block(reason belay.Reason, object belay.Ref, message, remedy string) {
	u.Blockers = append(u.Blockers, belay.Blocker{Reason: reason, Object: object, Message: message, Remedy: remedy})
}

func (u *Undo) add(verb, why string, w Write) {
	w.Action = belay.Action{Verb: verb, Object: untyped(w.resource).RefTo(w.object), Detail: why}
	u.Writes = append(u.Writes, w)
}
