package owner

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/leases"
)

// Run calls loop once the tokens have been read. It fails if they cannot be.
func Run(ctx context.Context, tokens *cancellation.Manager, loop func()) error {
	err := tokens.WaitForSync(ctx)
	if err == nil {
		loop()
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// Subscribe calls changed for the tokens whose subjects are of that kind, in the
// namespace or, if that is empty, in any.
func Subscribe(tokens *cancellation.Manager, kind, namespace string, changed func(types.NamespacedName, cancellation.Token)) (unsubscribe func()) {
	return tokens.Subscribe(func(token cancellation.Token) {
		if s := token.Subject; s.Kind == kind && (namespace == "" || s.Namespace == namespace) {
			changed(types.NamespacedName{Namespace: s.Namespace, Name: s.Name}, token)
		}
	})
}

// attempt ends the name of an operation.
var attempt = regexp.MustCompile(`-?[0-9]+$`)

// Subjects returns all attempts at the operation on objects that have had the name, the
// latest last: those with a token, and then those that are known to exist.
func Subjects(name cancellation.Subject, operation string, tokens []cancellation.Token, existing ...types.UID) (subjects []cancellation.Subject) {
	var uids []types.UID
	for _, token := range tokens {
		_, its := leases.SplitUID(token.Subject.UID)
		// Another API group may have the same kind.
		if attempt.ReplaceAllString(its, "") == operation && sameGroup(token.Subject.APIVersion, name.APIVersion) && !slices.Contains(existing, token.Subject.UID) {
			uids = append(uids, token.Subject.UID)
		}
	}
	for _, name.UID = range append(uids, existing...) {
		if name.UID != "" && !slices.Contains(subjects, name) {
			subjects = append(subjects, name)
		}
	}
	return subjects
}

func sameGroup(a, b string) bool { return a == "" || path.Dir(a) == path.Dir(b) }

// NothingToAbort is the result of an Abort that found no operation, or one that is over.
func NothingToAbort(format string, args ...any) (belay.Progress, error) {
	return belay.Progress{Done: true}, fmt.Errorf("%w: %s", cancellation.ErrNothingToAbort, fmt.Sprintf(format, args...))
}

// Aborted turns the result of a step that was to cancel the token into that of an Abort.
// Whatever kept the cancel from being recorded is an error.
func (o Owner) Aborted(progress belay.Progress, err error) (belay.Progress, error) {
	progress, left := engine.Result(progress, err)
	switch {
	case o.Token.State == cancellation.Committed:
		err = &cancellation.CommittedError{Subject: o.Subject, Commit: o.Token.Commit}
	case o.Token.State == cancellation.Cancelled:
		err = left
	case err == nil && progress.Done:
		return NothingToAbort("%s has finished", o.Subject.Ref())
	case err == nil:
		err = fmt.Errorf("the token of %s vanished before the cancel was recorded: try again", o.Subject.Ref())
	}
	return progress, err
}
