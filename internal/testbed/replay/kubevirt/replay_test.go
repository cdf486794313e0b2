package kubevirt

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed"
)

// scenario begins with the VM running on node 1. See change for its vocabulary.
type scenario struct {
	timeline, name string
	nodes          int
	runStrategy    string
	script         func(*play)

	// Each order must hold by itself. Writes that race upstream are in different orders.
	orders []string
	never  []string
	end    string
	// outlasted is an attachment that Kubernetes, on a timer that nothing shortens,
	// removed six minutes into the recording.
	outlasted string
	// guest is the node where it really runs at the end, or 0.
	guest int
}

func (s scenario) check(r run) error {
	errs := []error{r.endsAs(s.end, s.outlasted)}
	for _, order := range s.orders {
		errs = append(errs, r.inOrder(order))
	}
	for _, pattern := range s.never {
		if slices.ContainsFunc(r.history, func(c change) bool { return c.matches(pattern) }) {
			errs = append(errs, fmt.Errorf("%q happened", pattern))
		}
	}
	return errors.Join(errs...)
}

func replay(t *testing.T, scenarios ...scenario) {
	t.Parallel()
	for _, s := range scenarios {
		t.Run(s.timeline+" "+s.name, func(t *testing.T) {
			t.Parallel()
			if recorded() != "" {
				if err := s.check(recording(t, s.timeline)); err != nil {
					t.Fatalf("the recording differs from what this test expects: %v", err)
				}
			}
			testbed.Long(t)
			p := newPlay(t, cmp.Or(s.nodes, 2), s.runStrategy)
			s.script(p)
			p.Eventually("the recorded order and end", func() error { return s.check(p.run()) })
			p.pass(0)
			if err := s.check(p.run()); err != nil {
				t.Errorf("the end did not last: %v", err)
			}
			if got, want := p.vm.RunsOn(), append([]string{""}, p.Nodes...)[s.guest]; got != want {
				t.Errorf("the guest runs on %q, want %q", got, want)
			}
		})
	}
}
