package crash

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/belay-k8s/belay/internal/testbed"
)

// trap counts the writes of all of a run's controllers, and springs once.
type trap struct {
	at     point
	sprung chan struct{}

	mu sync.Mutex
	// counts are by kind and side, with nth left zero.
	counts map[point]int
}

func newTrap(at point) *trap {
	return &trap{at: at, sprung: make(chan struct{}), counts: map[point]int{}}
}

// springs reports whether the writer is to die here. After a write, only those
// that the server accepted count.
func (t *trap) springs(w testbed.Write, after bool) bool {
	if after && !w.OK() {
		return false
	}
	kind := strings.TrimSpace(w.Verb + " " + w.Resource.GroupResource().String() + " " + w.Subresource)
	key := point{kind: kind, after: after}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[key]++
	key.nth = t.counts[key]
	if key == t.at {
		close(t.sprung)
	}
	return key == t.at
}

func (t *trap) struck() bool {
	select {
	case <-t.sprung:
		return true
	default:
		return false
	}
}

// points returns both sides of every write that was accepted, in a fixed order.
func (t *trap) points() []point {
	t.mu.Lock()
	defer t.mu.Unlock()
	var points []point
	for _, key := range slices.SortedFunc(maps.Keys(t.counts), func(a, b point) int { return strings.Compare(a.kind, b.kind) }) {
		for nth := 1; key.after && nth <= t.counts[key]; nth++ {
			points = append(points, point{key.kind, nth, false}, point{key.kind, nth, true})
		}
	}
	return points
}
