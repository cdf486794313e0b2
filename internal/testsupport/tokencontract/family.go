package tokencontract

import (
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
)

var familyCases = map[string]func(*scene){
	"a parent's cancel reaches every descendant, in every process": func(s *scene) {
		cli, m := s.cli("cli", defaults), s.process("worker", defaults)
		s.open(cli, "drain")
		s.open(cli, "child", childOf("drain"), healthTested)
		s.open(cli, "grandchild", childOf("child"))
		s.open(cli, "committed", childOf("drain"))
		s.ok(cli.Commit(s.ctx, "committed", "post-copy"))
		joined := s.join(m, "grandchild", "worker", 0)
		s.cancel(cli, "drain")
		s.wantEnd(joined, cancellation.CauseParent)
		s.wantCause(s.ok(cli.Get(s.ctx, "child")), cancellation.CauseParent)
		s.wantState(s.ok(cli.Resolve(s.ctx, "committed")), cancellation.Committed)
	},

	"a child opened, attached or committed afterwards is cancelled": func(s *scene) {
		m := s.cli("cli", defaults)
		s.open(m, "before", childOf("drain"))
		s.open(m, "drain")
		s.open(m, "orphan")
		s.cancel(m, "drain")
		s.wantCause(s.open(m, "after", childOf("drain")), cancellation.CauseParent)
		s.wantCause(s.ok(m.Update(s.ctx, "orphan", cancellation.Change{Parent: "drain"})), cancellation.CauseParent)
		token, _ := m.Commit(s.ctx, "before", "")
		s.wantCause(token, cancellation.CauseParent)
	},

	"a child's cancel leaves its parent alone": func(s *scene) {
		m := s.process("owner", defaults)
		s.open(m, "drain")
		s.open(m, "child", childOf("drain"))
		s.cancel(m, "child")
		s.wantState(s.ok(m.Resolve(s.ctx, "drain")), cancellation.Active)
	},

	"cycles, second parents and deep nesting are refused": func(s *scene) {
		m := s.cli("cli", defaults)
		generation := func(i int) types.UID { return types.UID(fmt.Sprint("g", i)) }
		s.open(m, generation(0))
		for i := 1; i <= 8; i++ {
			s.open(m, generation(i), childOf(generation(i-1)))
		}
		tooDeep := spec("deep")
		tooDeep.Parent = generation(8)
		_, err := m.Open(s.ctx, tooDeep)
		s.wantError(err, "more than 8 ancestors")
		_, err = m.Update(s.ctx, "g0", cancellation.Change{Parent: "g2"})
		s.wantError(err, "its own ancestor")
		_, err = m.Update(s.ctx, "g2", cancellation.Change{Parent: "g0"})
		s.wantError(err, `already has the parent "g1"`)

		s.annotate("g0", "parent", "g1")
		s.wantState(s.ok(m.Resolve(s.ctx, "g1")), cancellation.Active)
		s.cancel(m, "g0")
		s.wantCause(s.ok(m.Resolve(s.ctx, generation(8))), cancellation.CauseParent)
	},
}
