package longhorn

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
)

// scenario begins with the volume attached to node 1.
type scenario struct {
	// trace is the number of its recording, if it has one.
	trace, name string
	nodes       int
	script      func(*play)
	// Each order must hold by itself. Writes of different controllers that race
	// upstream are in different orders.
	orders [][]change
	never  []change
	end    outcome
	// served is where the volume really does I/O at the end.
	served []int
}

func one(changes ...change) []change { return changes }

func order(parts ...[]change) [][]change { return [][]change{slices.Concat(parts...)} }

func (s scenario) check(r run, short func(string) string) error {
	var errs []error
	for _, want := range s.orders {
		errs = append(errs, r.inOrder(want))
	}
	for _, pattern := range s.never {
		if slices.ContainsFunc(r.history, pattern.matches) {
			errs = append(errs, fmt.Errorf("%v happened", pattern))
		}
	}
	if got := outcomeOf(r.end, short); got != s.end {
		errs = append(errs, fmt.Errorf("it ends\n%q, want\n%q", got, s.end))
	}
	return errors.Join(errs...)
}

func replay(t *testing.T, scenarios ...scenario) {
	t.Parallel()
	for _, s := range scenarios {
		t.Run(strings.TrimSpace(s.trace+" "+s.name), func(t *testing.T) {
			t.Parallel()
			recorded, found := recording(t, s.trace)
			if found {
				if err := s.check(recorded, func(text string) string { return text }); err != nil {
					t.Errorf("the recording differs from what this test expects: %v", err)
				}
			}

			p := newPlay(t, cmp.Or(s.nodes, 3))
			s.script(p)
			end := p.settle()
			p.flushJournal()
			if err := s.check(run{p.history(), end}, p.short); err != nil {
				t.Errorf("%v\n%s", err, end)
			}
			p.servedOn(s.served...)
			if found {
				if got, want := end.RolledBack(p.node(1)), recorded.end.RolledBack("node-1"); clauseOf(got) != clauseOf(want) {
					t.Errorf("RolledBack = %v, but %v in the recording", got, want)
				}
			}
		})
	}
}
