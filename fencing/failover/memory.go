package failover

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
)

// nodeState is what this process has seen of one node, on its own clock, so
// that no node's clock has to be right. Losing it only lengthens the waits.
type nodeState struct {
	// renewTime is the Lease's, first seen at changed. If proven, the change
	// itself was seen.
	renewTime, changed time.Time
	proven             bool
	// lateAfter is the kube.LateAfter of the Lease.
	lateAfter time.Duration

	// Since when each has held without a break, or zero.
	unready, calm, fenced, back, lapsed time.Time
	// counted is when the other nodes were last counted.
	counted time.Time
	// locked is when the node's locks were last renewed, or zero.
	locked time.Time
	// refusals are why pods of this release cannot be deleted. The map is never changed.
	refusals map[types.UID]belay.Blocker
	// failed are the pods whose deletion has failed at least once.
	failed []types.UID

	powerMemory

	// idle means that the last step found nothing to do, and nothing has stirred.
	idle  bool
	stirs int
}

// maxObservationGap is the longest gap between two counts of the healthy nodes that is
// no break, beside any time spent waiting for a fencer.
const maxObservationGap = 90 * time.Second

type memory struct {
	clock clock.PassiveClock
	mu    sync.Mutex
	nodes map[string]nodeState
}

func newMemory(clock clock.PassiveClock) *memory {
	return &memory{clock: clock, nodes: map[string]nodeState{}}
}

// edit changes what is remembered of a node, and returns the result.
func (m *memory) edit(node string, change func(*nodeState)) nodeState {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.nodes[node]
	change(&r)
	m.nodes[node] = r
	return r
}

func (m *memory) recall(node string) nodeState {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.nodes[node]
}

func (m *memory) forget(node string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.nodes, node)
}

// saw notes a node's Lease.
func (m *memory) saw(lease *coordinationv1.Lease) {
	if lease.Spec.RenewTime != nil {
		m.edit(lease.Name, func(r *nodeState) { r.lateAfter = kube.LateAfter(lease) })
		m.sawLease(lease.Name, lease.Spec.RenewTime.Time)
	}
}

// sawLease notes the renewTime of a node's Lease.
func (m *memory) sawLease(node string, renewTime time.Time) nodeState {
	return m.edit(node, func(r *nodeState) {
		if r.changed.IsZero() || !r.renewTime.Equal(renewTime) {
			r.proven = !r.changed.IsZero()
			r.renewTime, r.changed = renewTime, m.clock.Now()
		}
	})
}

// place puts the node, which is nil if it was deleted, in a snapshot that has its
// journal and evidence, with how long each state has been seen to hold.
func (m *memory) place(p policy, s *snapshot, target *fencing.Target) {
	s.outage = cmp.Or(s.journal.Outage, outageDeleted)
	if target != nil {
		s.node, s.outage, s.lateAfter = target.Node, target.Outage(), target.LateAfter
		seen := m.sawLease(s.name, target.Renewed)
		s.silentFor, s.renewing = m.clock.Since(seen.changed), seen.proven
	}
	m.edit(s.name, func(r *nodeState) {
		s.holdsLock, s.lockDue = !r.locked.IsZero(), r.locked.IsZero() || m.clock.Since(r.locked) >= lockRenewal
		at := s.phase(p)
		s.unreadyFor = m.held(&r.unready, at == phaseFence && !kube.NodeReady(s.node))
		s.fencedFor = m.held(&r.fenced, at == phaseRelease)
		s.backFor = m.held(&r.back, at == phaseReturn)
		if at != phaseRelease {
			r.refusals, r.failed = nil, nil
		}
		s.refusals = r.refusals
	})
}

// countPeers puts the cluster's nodes in the snapshot. One is healthy only if it
// was seen to renew its Lease just now: Ready lags a partition by most of a minute.
func (m *memory) countPeers(p policy, s *snapshot, nodes []*corev1.Node) {
	s.peers = make([]peer, len(nodes))
	for i, node := range nodes {
		seen := m.recall(node.Name)
		renews := seen.proven && m.clock.Since(seen.changed) < p.forLease(seen.lateAfter).LookAfter
		s.peers[i] = peerOf(node)
		s.peers[i].selected = p.selects(node)
		s.peers[i].healthy = renews && kube.NodeReady(node) && node.Name != s.name
	}
	m.edit(s.name, func(r *nodeState) {
		if m.clock.Since(r.counted) > maxObservationGap {
			r.calm = time.Time{}
		}
		r.counted = m.clock.Now()
		s.calmFor = m.held(&r.calm, p.enough(count(s.peers, isSelected)))
	})
}

// blind notes a failed observation. It may be the API server that is down, and
// then every node needs time to renew its Lease.
func (m *memory) blind(node string) {
	m.edit(node, func(r *nodeState) { r.calm = time.Time{} })
}

// failedBefore notes a failure to delete a pod, and reports whether it is not the first.
func (m *memory) failedBefore(node string, pod types.UID) (again bool) {
	m.edit(node, func(r *nodeState) {
		if again = slices.Contains(r.failed, pod); !again {
			r.failed = append(r.failed, pod)
		}
	})
	return again
}

// refused notes that a pod cannot be deleted.
func (m *memory) refused(node string, pod types.UID, refusal belay.Blocker) {
	m.edit(node, func(r *nodeState) {
		refusals := map[types.UID]belay.Blocker{pod: refusal}
		maps.Copy(refusals, r.refusals)
		r.refusals = refusals
	})
}

// setLocked notes that the node's locks were just taken, or released.
func (m *memory) setLocked(node string, locked bool) {
	m.edit(node, func(r *nodeState) {
		if r.locked = (time.Time{}); locked {
			r.locked = m.clock.Now()
		}
	})
}

// held starts, keeps or stops one of a node's timers, and reads it.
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
