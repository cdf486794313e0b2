package failover

import (
	"sync"
	"time"

	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay"
)

// recollection is what this process has seen of one node, on its own clock, so
// that no node's clock has to be right. Losing it only lengthens the waits.
type recollection struct {
	// renewTime is the Lease's, first seen at changed. If proven, the change
	// itself was seen.
	renewTime, changed time.Time
	proven             bool

	// Since when each has held without a break, or zero.
	unready, calm, fenced, back time.Time
	// locked is when the node's locks were last renewed, or zero.
	locked time.Time

	// idle means that the last step found nothing to do, and nothing has stirred.
	idle     bool
	stirs    int
	reported []belay.Reason
}

type memory struct {
	clock clock.PassiveClock
	mu    sync.Mutex
	nodes map[string]recollection
}

// edit changes what is remembered of a node, and returns the result.
func (m *memory) edit(node string, change func(*recollection)) recollection {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.nodes[node]
	change(&r)
	m.nodes[node] = r
	return r
}

func (m *memory) recall(node string) recollection {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.nodes[node]
}

func (m *memory) forget(node string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.nodes, node)
}

// sawLease notes the renewTime of a node's Lease.
func (m *memory) sawLease(node string, renewTime time.Time) recollection {
	return m.edit(node, func(r *recollection) {
		if r.changed.IsZero() || !r.renewTime.Equal(renewTime) {
			r.proven = !r.changed.IsZero()
			r.renewTime, r.changed = renewTime, m.clock.Now()
		}
	})
}

// held starts, keeps or stops one of a recollection's timers, and reads it.
func (m *memory) held(since *time.Time, holds bool) time.Duration {
	if !holds {
		*since = time.Time{}
		return 0
	}
	if since.IsZero() {
		*since = m.clock.Now()
	}
	return m.clock.Since(*since)
}
