package evidence

import (
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay/internal/kube"
)

// nodeRead is one live read of a node.
type nodeRead struct {
	// node and lease are nil if there is none.
	node  *corev1.Node
	lease *coordinationv1.Lease
	// silentFor is how long this process has seen no sign of life.
	silentFor time.Duration
}

func (s nodeRead) renewed() time.Time {
	if s.lease == nil || s.lease.Spec.RenewTime == nil {
		return time.Time{}
	}
	return s.lease.Spec.RenewTime.Time
}

func (s nodeRead) liveness() liveness { return livenessOf(s.node, s.renewed()) }

// written is when the API server, by its own clock, last changed the Lease. It
// is zero if that is not known.
func (s nodeRead) written() (last time.Time) {
	if s.lease != nil {
		for _, entry := range s.lease.ManagedFields {
			if entry.Time != nil && entry.Time.After(last) {
				last = entry.Time.Time
			}
		}
	}
	return last
}

// late reports whether the Lease is known to be late. It never uses the node's clock.
func (s nodeRead) late() bool {
	switch {
	case s.silentFor >= kube.LateAfter(s.lease):
		return true
	case s.node == nil:
		return s.lease == nil
	}
	for _, c := range s.node.Status.Conditions {
		if c.Type == corev1.NodeReady {
			// Unknown outlasts the silence until the kubelet has posted its status.
			return c.Status == corev1.ConditionUnknown && !s.written().After(c.LastTransitionTime.Time)
		}
	}
	return s.lease == nil
}

// lateFor reports whether the Lease is late, or already was when the record was stored.
func (s nodeRead) lateFor(stored *corev1.ConfigMap) bool {
	written := s.written()
	return s.late() || !written.IsZero() && stored.CreationTimestamp.Sub(written) >= kube.LateAfter(s.lease)
}

// silences remembers since when each node has given no sign of life.
type silences struct {
	clock clock.PassiveClock
	mu    sync.Mutex
	nodes map[string]silence
}

type silence struct {
	liveness liveness
	since    time.Time
}

// measure notes a node's signs of life, and returns how long they have been the same.
func (s *silences) measure(node string, now nodeRead) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.node == nil && now.lease == nil {
		delete(s.nodes, node)
		return 0
	}
	if before, ok := s.nodes[node]; !ok || before.liveness != now.liveness() {
		s.nodes[node] = silence{liveness: now.liveness(), since: s.clock.Now()}
	}
	return s.clock.Since(s.nodes[node].since)
}
