package backup_test

import (
	"errors"
	"fmt"
	"net/http"
	"testing"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
)

// completion is how many writes finish a backup whose upload is about to end: the
// upload's status and its ticket, the content, the snapshot, the disk's entry, the
// backup's readiness and its metadata.
const completion = 7

// A token is no object of Harvester's, so its writes commute with the completion's.
// That leaves where the abort begins, and where its deletion falls.
func TestAnAbortRacingCompletion(t *testing.T) {
	testbed.Long(t)
	raceCompletion(t, func(w testbed.Write) bool { return w.Verb == "delete" })
}

func TestAnAbortRacingCompletionAtEveryWrite(t *testing.T) {
	testbed.Long(t)
	raceCompletion(t, func(testbed.Write) bool { return true })
}

// raceCompletion plays every schedule: each way to spread the completion's writes
// over the abort's start and those of its writes that are gates.
func raceCompletion(t *testing.T, isGate func(testbed.Write) bool) {
	r := newRig(t, backup.Options{})
	var current *race
	r.client.Before(func(w testbed.Write) error {
		if current != nil && isGate(w) {
			current.gate()
		}
		return nil
	})
	outcomes := map[string]int{}
	for schedule, more := []int(nil), true; more; {
		b, release := r.uploading("raced")
		resume := r.harvester.Pause()
		release()

		played := &race{rig: r, schedule: schedule}
		current = played
		played.gate()
		progress, err := b.abort()
		current = nil
		if !errors.Is(err, cancellation.ErrNothingToAbort) {
			r.Must(err)
		}
		resume()

		deleted := deletions(progress) > 0
		r.Journal.Notef("schedule %v: deleted %t", played.schedule, deleted)
		if deleted && played.finishedFirst {
			t.Fatalf("schedule %v destroyed a finished backup", played.schedule)
		}
		outcomes[b.concludeRace(deleted, err == nil)]++
		schedule, more = played.next()
	}

	var refused int
	for _, w := range r.client.Writes() {
		if w.Is("delete", backups.Backups) && w.Code == http.StatusConflict {
			refused++
		}
	}
	t.Logf("schedules: %v; a precondition refused %d deletions", outcomes, refused)
	if len(outcomes) != 3 || refused == 0 {
		t.Errorf("the schedules missed a side of the race")
	}
}

// concludeRace checks the end of a schedule, and clears the way for the next.
func (b operation) concludeRace(deleted, cancelled bool) string {
	if deleted {
		b.stepUntil(cancellation.Aborted, cancellation.CauseRequested)
		return "aborted"
	}
	b.quiesce()
	b.stepUntilDone()
	result := "nothing to abort"
	if cancelled {
		b.awaitOutcome(cancellation.Completed, cancellation.CauseRequested)
		result = "too late"
	}
	if kept := b.object(); kept == nil || kept.GetDeletionTimestamp() != nil || !statusFlag(kept, "readyToUse") {
		b.t.Fatalf("the backup won the race, and is now %v", kept)
	}
	b.remove(backups.Backups, b.key.Name)
	b.AwaitGone(backups.Backups, b.Namespace, b.key.Name)
	b.Eventually("its parts to go", func() error {
		left, err := b.leftovers("")
		if len(left) > 0 {
			return fmt.Errorf("there is still %v", left)
		}
		return err
	})
	return result
}

// race is one schedule: how many of the completion's writes come before each gate.
type race struct {
	*rig
	schedule      []int
	gates, moves  int
	finishedFirst bool
}

func (r *race) gate() {
	if r.gates++; r.gates > len(r.schedule) {
		r.schedule = append(r.schedule, 0)
	}
	for range r.schedule[r.gates-1] {
		made, err := r.harvester.Step(r.ctx)
		r.Must(err)
		r.moves++
		r.finishedFirst = r.finishedFirst || made == backups.FinishBackup
		if made == "" || r.finishedFirst != (r.moves >= completion-1) {
			r.t.Fatalf("write %d of the completion is %q", r.moves, made)
		}
	}
}

// next returns the schedule that follows, depth first.
func (r *race) next() ([]int, bool) {
	for schedule, used := r.schedule[:r.gates], r.moves; len(schedule) > 0; schedule = schedule[:len(schedule)-1] {
		last := &schedule[len(schedule)-1]
		if used < completion {
			*last++
			return schedule, true
		}
		used -= *last
	}
	return nil, false
}
