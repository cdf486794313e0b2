package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

const (
	// Soon is when to look again after a lost race, or to verify a write.
	Soon = 20 * time.Millisecond
	// defaultPause is for a step that waits and does not say how long.
	defaultPause = time.Second
)

// Result is the one policy for errors. A lost race asks for another step soon. Bad input,
// and a refusal that a quick retry will not cure, are blockers. The rest stay errors.
func Result(progress belay.Progress, err error) (belay.Progress, error) {
	var failures []error
	for _, err := range Split(err) {
		progress.Done = false
		if blocker, lasting := kube.BlockerFor(err); lasting {
			progress.Blockers = append(progress.Blockers, blocker)
			progress.RequeueAfter = sooner(progress.RequeueAfter, firstPause(blocker))
		} else if kube.IsStale(err) {
			progress.RequeueAfter = Soon
		} else {
			failures = append(failures, err)
		}
	}
	if progress.Blockers = Distinct(progress.Blockers); !progress.Done && progress.RequeueAfter <= 0 {
		progress.RequeueAfter = defaultPause
	}
	return progress, errors.Join(failures...)
}

// Failed is the result of a step that an error cut short.
func Failed(err error) (belay.Progress, error) { return Result(belay.Progress{}, err) }

// Split takes an errors.Join apart.
func Split(err error) (parts []error) {
	joined, ok := err.(interface{ Unwrap() []error }) //nolint:errorlint // What wraps a join is one error.
	switch {
	case ok && errors.Join(joined.Unwrap()...).Error() == err.Error(): // So is one with words of its own.
		for _, part := range joined.Unwrap() {
			parts = append(parts, Split(part)...)
		}
	case err != nil:
		parts = []error{err}
	}
	return parts
}

// TimedOut returns the blocker for a write that missed its time limit, which includes
// client-go's refusal to wait past that for its rate limit.
func TimedOut(err error) (belay.Blocker, bool) {
	if err == nil || !errors.Is(err, context.DeadlineExceeded) && !strings.Contains(err.Error(), "would exceed context deadline") {
		return belay.Blocker{}, false
	}
	return belay.Blocker{
		Reason: belay.ReasonStepTimedOut, Object: kube.ObjectOf(err),
		Message: fmt.Sprintf("The API server is too slow for a read to justify a write: %v.", err),
		Remedy:  "Raise the QPS and Burst of the controller's client, and check the API server's latency.",
	}, true
}

// Distinct joins the lists, and drops repeats. Two blockers that differ in any way both
// stay: one reason can hold an object up twice, as when two of its fencers fail.
func Distinct(lists ...[]belay.Blocker) []belay.Blocker {
	seen := map[belay.Blocker]bool{}
	return slices.DeleteFunc(slices.Concat(lists...), func(blocker belay.Blocker) bool {
		repeated := seen[blocker]
		seen[blocker] = true
		return repeated
	})
}

// sooner takes zero for never.
func sooner(a, b time.Duration) time.Duration {
	if a <= 0 || b > 0 && b < a {
		return b
	}
	return a
}

// Tally sums up the parts of one step. The zero value is done.
type Tally struct {
	sum     belay.Progress
	waiting bool
	errs    []error
}

// Add counts one part, and reports whether that part is done.
func (t *Tally) Add(part belay.Progress, err error) bool {
	part, err = Result(part, err)
	t.sum.Actions, t.sum.Blockers = append(t.sum.Actions, part.Actions...), append(t.sum.Blockers, part.Blockers...)
	if !part.Done {
		t.waiting, t.errs = true, append(t.errs, err)
		t.sum.RequeueAfter = sooner(t.sum.RequeueAfter, part.RequeueAfter)
	}
	return part.Done
}

// Did counts a write that was made.
func (t *Tally) Did(action belay.Action) { t.sum.Actions = append(t.sum.Actions, action) }

// Check counts a part that has nothing to show but its error, and reports whether there was none.
func (t *Tally) Check(err error) bool { return t.Add(belay.Progress{Done: true}, err) }

// Wait counts a part that waits.
func (t *Tally) Wait(pause time.Duration, blockers ...belay.Blocker) {
	t.Add(belay.Progress{RequeueAfter: pause, Blockers: blockers}, nil)
}

// Result is done if every part was, and asks to be called as soon as any did.
func (t *Tally) Result() (belay.Progress, error) {
	sum := t.sum
	sum.Done, sum.Blockers = !t.waiting, Distinct(sum.Blockers)
	return sum, errors.Join(t.errs...)
}
