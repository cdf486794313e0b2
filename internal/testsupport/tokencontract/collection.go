package tokencontract

import (
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
)

const month = 30 * 24 * time.Hour

func (s *scene) gone(uid types.UID) func() bool {
	return func() bool { return s.lease(leaseName(uid)) == nil }
}

var collectionCases = map[string]func(*scene){
	"a settled token is collected after its retention": func(s *scene) {
		m := s.process("owner", defaults)
		for uid, age := range map[types.UID]time.Duration{"recent": 50 * time.Minute, "old": time.Hour - 2*time.Second} {
			s.open(m, uid)
			s.ok(m.Settle(s.ctx, uid, cancellation.Completed, ""))
			s.age(uid, age)
		}
		s.inTime("the old token to go", s.gone("old"))
		s.want(!s.gone("recent")(), "the recent token went too")
	},

	"an abandoned token is collected, but not one whose owner may be away": func(s *scene) {
		cli := s.cli("cli", defaults)
		kept := []types.UID{"away", "committed", "attended"}
		s.open(cli, "away", healthTested)
		s.open(cli, "committed")
		s.ok(cli.Commit(s.ctx, "committed", ""))
		for _, uid := range []types.UID{"attended", "abandoned"} {
			s.open(cli, uid)
			s.cancel(cli, uid)
		}
		for _, uid := range kept {
			s.age(uid, month)
		}
		s.ok(cli.Update(s.ctx, "attended", cancellation.Change{}))
		s.age("abandoned", 7*24*time.Hour-2*time.Second)
		s.process("collector", defaults)
		s.inTime("the abandoned token to go", s.gone("abandoned"))
		for _, uid := range kept {
			l := s.lease(leaseName(uid))
			s.want(l != nil && len(l.Finalizers) == 1, "%s was collected", uid)
		}
	},

	"the finalizer holds a deleted Lease only for its grace": func(s *scene) {
		m := s.process("owner", cancellation.Options{DeletionGrace: 2 * time.Second})
		s.open(m, "a")
		s.ok(m.Commit(s.ctx, "a", ""))
		s.open(m, "newer")
		s.open(m, "garbled")
		s.annotate("newer", "version", "2")
		s.annotate("garbled", "opened", "")
		for _, uid := range []types.UID{"a", "newer", "garbled"} {
			s.delete(uid)
		}
		s.await("the garbled Lease to go", s.gone("garbled"))
		s.inTime("the token to go", s.gone("a"))
		s.inTime("the newer token to go", s.gone("newer"))
	},

	"a cancel by deletion outlasts the grace, until it is settled": func(s *scene) {
		m := s.process("owner", cancellation.Options{DeletionGrace: time.Second})
		s.open(m, "a")
		joined := s.join(m, "a", "worker", 0)
		s.delete("a")
		s.wantEnd(joined, "LeaseDeleted")
		// Two graces pass in turn.
		for range 2 {
			s.open(m, "committed")
			s.ok(m.Commit(s.ctx, "committed", ""))
			s.delete("committed")
			s.inTime("the committed token to go", s.gone("committed"))
		}
		s.wantCause(s.open(m, "a"), "LeaseDeleted")
		s.ok(m.Settle(s.ctx, "a", cancellation.Aborted, ""))
		s.want(s.gone("a")(), "the settled token stayed")
	},

	"a cancel by deletion that nobody attends to is abandoned": func(s *scene) {
		m := s.process("owner", cancellation.Options{AbandonAfter: 2 * time.Second})
		s.open(m, "a", healthTested)
		s.delete("a")
		s.inTime("the token to go", s.gone("a"))
	},

	"an uninstall drops every finalizer and cancels nothing": func(s *scene) {
		m := s.cli("uninstaller", defaults)
		s.open(m, "active")
		s.open(m, "newer")
		s.annotate("newer", "version", "2")
		s.delete("newer")
		s.open(m, "unlabelled")
		s.edit("unlabelled", func(l *coordinationv1.Lease) { l.Labels = nil })
		s.delete("unlabelled")
		s.must(m.DropFinalizers(s.ctx))
		s.want(s.gone("newer")() && s.gone("unlabelled")() && len(s.lease(leaseName("active")).Finalizers) == 0, "a finalizer stayed")
		s.wantState(s.ok(m.Resolve(s.ctx, "active")), cancellation.Active)
	},
}
