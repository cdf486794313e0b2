package cancellation_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/leases"
)

type task = func(context.Context) error

var (
	uploader = cancellation.Participant{Name: "uploader", Stage: 1}
	indexer  = cancellation.Participant{Name: "indexer", Stage: 2}
)

// export is an operation of three processes, which notes what each undoes.
type export struct {
	*cancellationtest.Fake
	t      *testing.T
	spec   cancellation.Spec
	mu     sync.Mutex
	undone []string
}

func newExport(t *testing.T, participants ...cancellation.Participant) *export {
	return &export{Fake: cancellationtest.New(t), t: t, spec: cancellation.Spec{Subject: job, Participants: participants}}
}

func (e *export) undo(who string) task {
	return func(context.Context) error {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.undone = append(e.undone, who)
		return nil
	}
}

func (e *export) own(ctx context.Context, work task) <-chan error {
	return inBackground(func() error {
		_, err := e.Manager.Own(ctx, e.spec, work, e.undo("owner"))
		return err
	})
}

func (e *export) do(ctx context.Context, p cancellation.Participant, work task) <-chan error {
	process := e.NewManager(belay.Host{Name: p.Name}, cancellation.Options{})
	return inBackground(func() error { return process.Do(ctx, e.spec.Subject.UID, p, work, e.undo(p.Name)) })
}

func inBackground(call func() error) <-chan error {
	ended := make(chan error, 1)
	go func() { ended <- call() }()
	return ended
}

// after lets time pass until the call ends.
func (e *export) after(ended <-chan error) error {
	for {
		select {
		case err := <-ended:
			return err
		case <-time.After(time.Millisecond):
			e.Advance(time.Minute)
		}
	}
}

func (e *export) token() cancellation.Token {
	return must(e.Manager.Get(context.Background(), e.spec.Subject.UID))
}

func (e *export) want(outcome cancellation.Outcome, undone string, calls ...<-chan error) {
	e.t.Helper()
	for _, call := range calls {
		if err := <-call; err != nil {
			e.t.Errorf("a call failed: %v", err)
		}
	}
	if token := e.token(); token.Outcome != outcome || strings.Join(e.undone, " ") != undone || len(token.Blockers) > 0 {
		e.t.Errorf("it ended as %q with the blockers %v, and these undid their work: %v", token.Outcome, token.Blockers, e.undone)
	}
}

// begins returns work that closes the channel, and then ends as next does.
func begins(next task) (task, chan struct{}) {
	begun := make(chan struct{})
	return func(ctx context.Context) error {
		close(begun)
		return next(ctx)
	}, begun
}

func succeeds(context.Context) error { return nil }

func goesOn(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestAnOwnedOperationCompletes(t *testing.T) {
	e, ctx := newExport(t, uploader, indexer), context.Background()
	e.want(cancellation.Completed, "", e.do(ctx, uploader, nil), e.do(ctx, indexer, succeeds), e.own(ctx, succeeds))
	if late := e.token().Late(100); len(late) > 0 {
		t.Errorf("a later stage would wait for %v", late)
	}
	never := func(context.Context) error { return errors.New("it ran again") }
	e.want(cancellation.Completed, "", e.own(ctx, never), e.do(ctx, uploader, never))
}

func TestACancelUndoesEvenFinishedWorkInStages(t *testing.T) {
	e, ctx := newExport(t, uploader, indexer), context.Background()
	upload, uploading := begins(succeeds)
	index, indexing := begins(goesOn)
	calls := []<-chan error{e.own(ctx, succeeds), e.do(ctx, indexer, index), e.do(ctx, uploader, upload)}
	<-uploading
	<-indexing
	e.Cancel(job.UID, "wrong day")
	e.want(cancellation.Aborted, "uploader indexer owner", calls...)

	e.spec.Subject, e.undone = job.Operation("", 2), nil
	e.want(cancellation.Completed, "", e.own(ctx, nil), e.do(ctx, uploader, nil), e.do(ctx, indexer, nil))
}

func TestNobodyWaitsForAParticipantThatNeverBegan(t *testing.T) {
	e, ctx := newExport(t, uploader), context.Background()
	work, begun := begins(goesOn)
	owner := e.own(ctx, work)
	<-begun
	e.Cancel(job.UID, "")
	e.want(cancellation.Aborted, "owner", owner)
	e.want(cancellation.Aborted, "owner", e.do(ctx, uploader, func(context.Context) error { return errors.New("it began") }))
}

func TestWorkThatFailsOrPanicsAbortsTheOperation(t *testing.T) {
	for _, broken := range []task{func(context.Context) error { return errors.New("password hunter2") }, func(context.Context) error { panic("password hunter2") }} {
		e, ctx := newExport(t, uploader), context.Background()
		owner := e.own(ctx, succeeds)
		wantError(t, <-e.do(ctx, uploader, broken), "hunter2")
		e.want(cancellation.Aborted, "uploader owner", owner)
		if token := e.token(); token.Cause.Kind != cancellation.CauseFailed || strings.Contains(fmt.Sprint(token), "hunter2") {
			t.Errorf("the token is %+v", token)
		}
	}
}

func TestAShutdownIsNoVerdict(t *testing.T) {
	e, ctx := newExport(t, uploader), context.Background()
	running, shutDown := context.WithCancel(ctx)
	upload, uploading := begins(goesOn)
	work, working := begins(goesOn)
	owner, participant := e.own(running, work), e.do(running, uploader, upload)
	<-uploading
	<-working
	shutDown()
	wantError(t, <-owner, "canceled")
	wantError(t, <-participant, "canceled")
	e.Advance(time.Hour)
	if token := e.token(); token.State != cancellation.Active || len(token.Blockers) != 2 || token.Blockers[0].Reason != cancellation.ReasonParticipantFailed {
		t.Errorf("the token is %s, and waits for %v", token.State, token.Blockers)
	}
	e.want(cancellation.Completed, "", e.own(ctx, succeeds), e.do(ctx, uploader, succeeds))
}

func TestCommittedWorkOutlastsItsDeadlineAndItsLeasesDeletion(t *testing.T) {
	e, ctx := newExport(t), context.Background()
	e.spec.Timeout = time.Minute
	e.want(cancellation.Completed, "", e.own(ctx, func(ctx context.Context) error {
		token := must(e.Manager.Commit(ctx, job.UID, "the old copy has gone"))
		err := e.Leases.Delete(ctx, token.Lease.Name, metav1.DeleteOptions{})
		for range 10 {
			e.Advance(time.Minute)
		}
		return errors.Join(err, ctx.Err())
	}))
}

func TestAnAbortByDeletingTheLeaseIsRemembered(t *testing.T) {
	e, ctx := newExport(t), context.Background()
	e.want(cancellation.Aborted, "owner", e.own(ctx, func(ctx context.Context) error {
		return errors.Join(e.Leases.Delete(ctx, e.token().Lease.Name, metav1.DeleteOptions{}), goesOn(ctx))
	}))
	e.Advance(30 * time.Minute)
	e.want(cancellation.Aborted, "owner", e.own(ctx, succeeds))
	_ = e.after(inBackground(func() error {
		for e.Manager.Check(job.UID) != cancellation.Absent {
			runtime.Gosched()
		}
		return nil
	}))
}

func TestWorkThatHearsOfAShutdownFirstHasNotFailed(t *testing.T) {
	for range 50 {
		e := newExport(t)
		running, shutDown := context.WithCancel(context.Background())
		wantError(t, <-e.own(running, func(context.Context) error {
			shutDown()
			return running.Err()
		}), "canceled")
		if token := e.token(); token.State != cancellation.Active {
			t.Fatalf("the token is %s: %v", token.State, token.Cause)
		}
	}
}

func TestALaterCallTakesAPartOver(t *testing.T) {
	e, ctx := newExport(t, uploader), context.Background()
	old, oldBegun := begins(goesOn)
	later, laterBegun := begins(goesOn)
	owner, first := e.own(ctx, nil), e.do(ctx, uploader, old)
	<-oldBegun
	second := e.do(ctx, uploader, later)
	<-laterBegun
	wantError(t, <-first, "taken this part over")
	e.Cancel(job.UID, "")
	e.want(cancellation.Aborted, "uploader owner", owner, second)
}

func TestNoWorkIsLeftOutOfACompletedOperation(t *testing.T) {
	e, ctx := newExport(t), context.Background()
	running, shutDown := context.WithCancel(ctx)
	wantError(t, <-e.own(running, func(context.Context) error { shutDown(); return nil }), "canceled")

	e.spec.Participants = []cancellation.Participant{uploader}
	e.want(cancellation.Aborted, "owner", e.own(ctx, func(ctx context.Context) error {
		_, err := e.Manager.Update(ctx, job.UID, cancellation.Change{Report: &cancellation.Report{Participant: uploader, Stopped: true}})
		return err
	}))
}

func TestMisuseIsAnErrorAndNoDeadlock(t *testing.T) {
	ctx := context.Background()
	for want, misuse := range map[string]func(*export) error{
		"inside another": func(e *export) error {
			return <-e.own(ctx, func(ctx context.Context) error { return e.Manager.Do(ctx, job.UID, uploader, nil, nil) })
		},
		"for an owner to open":        func(e *export) error { return e.after(e.do(ctx, uploader, nil)) },
		"uploader, indexer to finish": func(e *export) error { return e.after(e.own(ctx, nil)) },
		"still waiting for indexer": func(e *export) error {
			work, begun := begins(succeeds)
			owner := e.own(ctx, work)
			<-begun
			defer e.after(owner) //nolint:errcheck // It ends the same way.
			return e.after(e.do(ctx, uploader, nil))
		},
		"list it in the owner's": func(e *export) error {
			owner := e.own(ctx, nil)
			defer e.after(owner) //nolint:errcheck // Its participants never come.
			return <-e.do(ctx, cancellation.Participant{Name: "stranger"}, nil)
		},
		"has another owner": func(e *export) error {
			e.Open(job.UID)
			return <-e.own(ctx, nil)
		},
		"are the owner's": func(e *export) error {
			e.spec.Participants = []cancellation.Participant{{Name: "owner"}}
			return <-e.own(ctx, nil)
		},
		"Lease name": func(e *export) error {
			e.spec.Subject = job.Operation("Not a name", 1)
			return <-e.own(ctx, nil)
		},
	} {
		t.Run(want, func(t *testing.T) { wantError(t, misuse(newExport(t, uploader, indexer)), want) })
	}
}

func TestEachOperationOfAnObjectHasItsOwnToken(t *testing.T) {
	for want, subject := range map[string]cancellation.Subject{
		"": job.Operation("", 1), "2": job.Operation("", 2), "copy-1": job.Operation("copy", 0), "copy-1-3": job.Operation("other", 2).Operation("copy-1", 3),
	} {
		if uid, operation := leases.SplitUID(subject.UID); uid != job.UID || operation != want || (subject == job) != (want == "") {
			t.Errorf("%s splits into %s and %q, want %q", subject.UID, uid, operation, want)
		}
	}
}
