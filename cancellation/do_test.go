package cancellation_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
)

// The participant under test is the one that the manual shows.
func TestAParticipantReportsOnlyWhatIsTrue(t *testing.T) {
	type scene struct {
		*cancellationtest.Fake
		exit context.CancelFunc
	}
	broken := errors.New("the disk is full")
	cancel := func(s scene) { s.Cancel(job.UID, "maintenance") }
	commit := func(s scene) { must(s.Manager.Commit(context.Background(), job.UID, "")) }
	exit := func(s scene) { s.exit() }
	for name, tc := range map[string]struct {
		// during happens while it works, and whileUndoing after that.
		during, whileUndoing func(scene)
		// awaitsEnd has the work go on until its context ends.
		awaitsEnd              bool
		workErr, undoErr, want error
		undone, stopped        bool
	}{
		"the work succeeds":           {stopped: true},
		"it succeeds after a commit":  {during: commit, stopped: true},
		"the work fails":              {workErr: broken, want: broken},
		"a cancel":                    {during: cancel, workErr: context.Canceled, undone: true, stopped: true},
		"a cancel as the work ends":   {during: cancel, undone: true, stopped: true},
		"the undoing fails":           {during: cancel, undoErr: broken, want: broken, undone: true},
		"the process exits":           {during: exit, awaitsEnd: true, want: context.Canceled},
		"it exits once it has undone": {during: cancel, whileUndoing: exit, undone: true, stopped: true},
		"the deadline of a committed token": {during: func(s scene) {
			commit(s)
			s.Advance(time.Hour)
		}, awaitsEnd: true, stopped: true},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, end := context.WithCancel(context.Background())
			defer end()
			s := scene{cancellationtest.New(t), end}
			must(s.Manager.Open(ctx, cancellation.Spec{Subject: job, Timeout: time.Hour}))
			undone := false
			err := participate(ctx, s.Manager, func(ctx context.Context) error {
				if tc.during != nil {
					tc.during(s)
				}
				if tc.awaitsEnd {
					<-ctx.Done()
				}
				return tc.workErr
			}, func(ctx context.Context) error {
				if undone = ctx.Err() == nil; tc.whileUndoing != nil {
					tc.whileUndoing(s)
				}
				return tc.undoErr
			})
			late := must(s.Manager.Get(context.Background(), job.UID)).Late(2)
			if !errors.Is(err, tc.want) || undone != tc.undone || (len(late) == 0) != tc.stopped {
				t.Errorf("got the error %v, undone %t, and the next stage waits for %v", err, undone, late)
			}
		})
	}
}

func TestAParticipantUndoesInItsTurnAndOnce(t *testing.T) {
	fake, ctx := cancellationtest.New(t), context.Background()
	first := cancellation.Participant{Name: "first"}
	must(fake.Manager.Open(ctx, cancellation.Spec{Subject: job, Participants: []cancellation.Participant{first}}))
	undone := 0
	undo := func(context.Context) error { undone++; return nil }

	exiting, exit := context.WithCancel(ctx)
	defer exit()
	wantError(t, participate(exiting, fake.Manager, func(context.Context) error {
		fake.Cancel(job.UID, "maintenance")
		exit()
		return nil
	}, undo), "still waiting for first")

	must(fake.Manager.Update(ctx, job.UID, cancellation.Change{Report: &cancellation.Report{Participant: first, Stopped: true}}))
	for range 2 {
		err := participate(ctx, fake.Manager, func(context.Context) error { return errors.New("it worked after the cancel") }, undo)
		if err != nil || undone != 1 {
			t.Errorf("got the error %v, and it has undone %d times", err, undone)
		}
	}
}

func TestAnotherTokensCancelUndoesNothing(t *testing.T) {
	fake := cancellationtest.New(t)
	fake.Open(job.UID)
	fake.Open("other")
	other := must(fake.Manager.Join(context.Background(), "other", cancellation.Participant{}))
	defer other.Leave()
	wantError(t, participate(other, fake.Manager, func(ctx context.Context) error {
		fake.Cancel("other", "maintenance")
		<-ctx.Done()
		return nil
	}, func(context.Context) error { return errors.New("it was undone") }), "maintenance")
}
