package kube

import (
	"errors"
	"slices"

	"github.com/belay-k8s/belay"
)

// Tally sums up the parts of one step. The zero value is done.
type Tally struct {
	sum     belay.Progress
	waiting bool
	errs    []error
}

// Add counts one part, and reports whether that part is done.
func (t *Tally) Add(part belay.Progress, err error) bool {
	t.sum.Actions = append(t.sum.Actions, part.Actions...)
	for _, blocker := range part.Blockers {
		if !slices.Contains(t.sum.Blockers, blocker) {
			t.sum.Blockers = append(t.sum.Blockers, blocker)
		}
	}
	if err != nil {
		t.errs = append(t.errs, err)
	} else if part.Done {
		return true
	}
	t.waiting = true
	if part.RequeueAfter > 0 && (t.sum.RequeueAfter == 0 || part.RequeueAfter < t.sum.RequeueAfter) {
		t.sum.RequeueAfter = part.RequeueAfter
	}
	return false
}

// Result is done if every part was, and asks to be called as soon as any did.
func (t *Tally) Result() (belay.Progress, error) {
	sum := t.sum
	sum.Done = !t.waiting
	if t.waiting && sum.RequeueAfter == 0 {
		sum.RequeueAfter = outagePause
	}
	return sum, errors.Join(t.errs...)
}
