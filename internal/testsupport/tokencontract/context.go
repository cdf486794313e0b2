package tokencontract

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/owner"
)

var contextCases = map[string]func(*scene){
	"a cancel ends contexts in other processes, and late joiners'": func(s *scene) {
		a, b := s.process("a", defaults), s.process("b", defaults)
		s.open(a, "a")
		here, there := s.join(a, "a", "one", 0), s.join(b, "a", "two", 0)
		derived, stop := context.WithTimeout(there, time.Hour)
		defer stop()
		_, hasDeadline := there.Deadline()
		s.want(there.Err() == nil && context.Cause(there) == nil && !hasDeadline, "a fresh context has %v, deadline %t", there.Err(), hasDeadline)

		s.must(here.Cancel("maintenance"))
		s.want(here.Err() != nil, "the canceller's own context has not ended")
		late := s.join(b, "a", "three", 0)
		s.want(late.Err() != nil, "a late joiner's context has not ended")
		for _, ctx := range []context.Context{here, there, derived, late} {
			cause := s.ended(ctx, cancellation.CauseRequested)
			s.want(cause.By == "a" && cause.Reason == "maintenance" && !cause.At.IsZero() && !cause.Local, "cause %+v", cause)
			s.want(ctx.Err() == context.Canceled && errors.Is(cause, context.Canceled), "Err is %v", ctx.Err()) //nolint:errorlint // It must be the very value.
		}
	},

	"the hard deadline is constant, and ends derived contexts as exceeded": func(s *scene) {
		m := s.process("owner", defaults)
		s.open(m, "far", timeout(time.Hour))
		far := s.join(m, "far", "worker", 0)
		before, _ := far.Deadline()
		s.ok(m.Update(s.ctx, "far", cancellation.Change{Renew: true, Window: time.Minute}))
		after, ok := far.Deadline()
		s.want(ok && after.Equal(before) && (time.Until(after)-time.Hour).Abs() < 5*time.Minute, "the deadline was %s and is %s", before, after)

		s.open(m, "near", timeout(2*time.Second))
		near := s.join(m, "near", "worker", 0)
		derived, stop := context.WithCancel(near)
		defer stop()
		s.inTime("the deadline", func() bool { return near.Err() != nil })
		for _, ctx := range []context.Context{near, derived} {
			cause := s.ended(ctx, cancellation.CauseDeadline)
			s.want(ctx.Err() == context.DeadlineExceeded && errors.Is(cause, context.DeadlineExceeded) && !cause.Local, "Err is %v, cause %+v", ctx.Err(), cause) //nolint:errorlint // As above.
		}
	},

	"a commit ends a context only at its outcome or its deadline": func(s *scene) {
		m := s.process("owner", defaults)
		s.open(m, "a")
		s.open(m, "b", timeout(time.Hour))
		a, b := s.join(m, "a", "worker", 0), s.join(m, "b", "worker", 0)
		s.ok(m.Commit(s.ctx, "a", ""))
		s.ok(m.Commit(s.ctx, "b", ""))
		s.age("a", 2*time.Hour)
		s.age("b", 2*time.Hour)
		s.want(s.ended(b, cancellation.CauseDeadline).Local && m.Check("b") == cancellation.Committed, "the deadline was taken for a verdict")
		s.want(a.Err() == nil, "the context ended: %v", context.Cause(a))
		s.ok(m.Settle(s.ctx, "a", cancellation.Completed, ""))
		s.want(s.ended(a, "Finished").Local, "the outcome was taken for a cancel")
	},

	"a context also ends with its parent, by leaving, and with its manager": func(s *scene) {
		m := s.cli("owner", defaults)
		stopManager := s.run(m)
		s.open(m, "a")
		type valueKey struct{}
		why := errors.New("shutting down")
		parent, cancel := context.WithCancelCause(context.WithValue(s.ctx, valueKey{}, "value"))
		child := must(m.Join(parent, "a", cancellation.Participant{}))
		leaver, stayer := s.join(m, "a", "leaver", 0), s.join(m, "a", "stayer", 0)

		cancel(why)
		<-child.Done()
		leaver.Leave()
		s.want(errors.Is(context.Cause(child), why) && child.Value(valueKey{}) == "value", "cause %v", context.Cause(child))
		s.want(leaver.Err() != nil && stayer.Err() == nil, "the leaver has %v and the stayer %v", leaver.Err(), stayer.Err())
		stopManager()
		s.want(s.ended(stayer, "OutOfTouch").Local && m.Check("a") == cancellation.Unknown, "a stopped manager claims to know")
		token := s.ok(m.Get(s.ctx, "a"))
		s.want(token.State == cancellation.Active && len(token.Participants) == 2, "token %+v", token)
	},

	"deleting the Lease cancels, and it goes once settled": func(s *scene) {
		owner, other := s.process("owner", defaults), s.process("other", defaults)
		s.open(owner, "a")
		joined := s.join(other, "a", "worker", 0)
		// The context may miss the outcome: a read can find the Lease gone ahead of the watch.
		var told sync.Map
		defer other.Subscribe(func(t cancellation.Token) { told.Store(t.Outcome, nil) })()
		s.delete("a")
		s.wantEnd(joined, "LeaseDeleted")
		s.ok(owner.Settle(s.ctx, "a", cancellation.Aborted, ""))
		s.want(s.lease(leaseName("a")) == nil, "the Lease stayed")
		s.await("the other process to hear the outcome", func() bool { _, heard := told.Load(cancellation.Aborted); return heard })
		s.await("the other process to see it go", func() bool { return other.Check("a") == cancellation.Absent })
	},

	"a Lease that vanishes gives no verdict, and its successor is another token": func(s *scene) {
		m := s.process("owner", defaults)
		s.open(m, "a")
		old := s.join(m, "a", "worker", 0)
		s.destroy("a")
		s.open(s.cli("cli", defaults), "a")
		fresh := s.join(m, "a", "worker", 0)
		s.want(s.ended(old, "VerdictUnknown").Local && fresh.Err() == nil, "the new context has %v", context.Cause(fresh))
		s.want(errors.Is(old.ReportStopped(s.ctx), cancellation.ErrNotFound), "the old context reported on the new token")
		s.want(!owner.Stopped(s.cancel(m, "a"), "worker"), "the new token's worker counts as stopped")
		s.wantEnd(fresh, cancellation.CauseRequested)
	},

	"stages clean up in order, across a crash": func(s *scene) {
		crasher, m := s.cli("compute", defaults), s.process("storage", defaults)
		crash := s.run(crasher)
		s.open(m, "a", func(spec *cancellation.Spec) {
			spec.Participants = []cancellation.Participant{{Name: "absent", Stage: 1}}
		})
		s.join(crasher, "a", "compute", 1)
		storage := s.join(m, "a", "storage", 2)
		crash()
		token := s.cancel(m, "a")
		s.want(len(token.Late(2)) == 2 && len(token.Late(1)) == 0, "late: %v", token.Late(2))
		s.wantError(storage.WaitForTurn(storage), "absent, compute")

		cleanup, done := storage.Cleanup(patience)
		defer done()
		turn := make(chan error, 1)
		go func() { turn <- storage.WaitForTurn(cleanup) }()
		s.run(crasher)
		s.must(s.join(crasher, "a", "compute", 1).ReportStopped(s.ctx))
		s.want(owner.Stopped(s.join(crasher, "a", "compute", 1).Token(), "compute"), "joining again took the report back")
		s.await("the report to arrive", func() bool { return owner.Stopped(storage.Token(), "compute") })
		s.want(len(turn) == 0, "storage went ahead of the absent participant")
		s.ok(crasher.Update(s.ctx, "a", cancellation.Change{Report: &cancellation.Report{Participant: cancellation.Participant{Name: "absent"}, Stopped: true}}))
		s.must(<-turn)
	},

	"Check and Subscribe serve a host without contexts": func(s *scene) {
		cli, m := s.cli("cli", defaults), s.cli("host", defaults)
		s.open(cli, "active")
		s.open(cli, "settled")
		s.ok(cli.Settle(s.ctx, "settled", cancellation.Aborted, ""))
		var early, late, removed sync.Map
		subscribe := func(seen *sync.Map) func() {
			return m.Subscribe(func(t cancellation.Token) { seen.Store(t.Subject.UID, t.State) })
		}
		state := func(seen *sync.Map, uid types.UID) any {
			state, _ := seen.Load(uid)
			return state
		}
		subscribe(&early)
		s.want(m.Check("active") == cancellation.Unknown, "before Run: %s", m.Check("active"))
		s.run(m)
		subscribe(&late)
		subscribe(&removed)()
		for uid, want := range map[types.UID]cancellation.State{"active": cancellation.Active, "settled": cancellation.Cancelled, "none": cancellation.Absent} {
			s.want(m.Check(uid) == want, "Check(%s) = %s, want %s", uid, m.Check(uid), want)
		}
		s.await("the replay", func() bool { return state(&early, "active") == cancellation.Active })
		s.cancel(cli, "active")
		for _, seen := range []*sync.Map{&early, &late} {
			s.await("the cancel", func() bool { return state(seen, "active") == cancellation.Cancelled })
			s.want(state(seen, "settled") == nil, "a settled token was replayed")
		}
		s.want(state(&removed, "active") == cancellation.Active, "a removed subscriber saw %v", state(&removed, "active"))
	},
}
