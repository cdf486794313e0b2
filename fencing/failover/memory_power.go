package failover

import (
	"cmp"
	"errors"
	"hash/crc32"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/powersource"
)

// checkPeriod is how often one process reads the sources of a healthy node.
const checkPeriod = 5 * time.Minute

// powerMemory is what this process has seen of one node's power sources.
type powerMemory struct {
	// bootID is the node's, first seen at booted.
	bootID string
	booted time.Time
	// looked is when a fencer was last read, and nextCheck when all are, if the node lives.
	looked, nextCheck time.Time
	// nextCopy is when its addresses are copied for a NetworkFence.
	nextCopy time.Time
	// outlived is since when the node has lived on after a source read off.
	// suspect means that one has read off, so the node needs steps though it renews.
	outlived time.Time
	suspect  bool

	// answers are the fencers' during one outage.
	outage  string
	answers []answers
}

// answers are one fencer's.
type answers struct {
	answered bool
	// Since when it has failed, and read off, without another answer; or zero.
	failing, stopped time.Time
}

// confirmAfter is the least time between the two readings that make evidence: 2 s by default.
func (p policy) confirmAfter() time.Duration { return p.LookAfter / 6 }

// unreachableAfter is how long a source must keep failing before another's off counts without it.
func (p policy) unreachableAfter() time.Duration { return p.LookAfter / 2 }

// alive reports whether the node renews its Lease, and has no evidence.
func (s snapshot) alive(p policy) bool {
	at := s.phase(p)
	return s.node != nil && (at == phaseHealthy || at == phaseReturn)
}

// sawBoot makes a check due if the node has a new boot ID.
func (m *memory) sawBoot(node *corev1.Node) {
	m.edit(node.Name, func(r *nodeState) {
		if bootID := node.Status.NodeInfo.BootID; r.booted.IsZero() || r.bootID != bootID {
			r.bootID, r.booted, r.nextCheck, r.nextCopy = bootID, m.clock.Now(), time.Time{}, time.Time{}
		}
	})
}

// placeBeliefs adds the stored powersource.Record to a snapshot that has been placed.
func (m *memory) placeBeliefs(p policy, s *snapshot, stored powersource.Record) {
	m.sawBoot(s.node)
	s.beliefs = stored.During(s.node.Status.NodeInfo.BootID)
	outlived := s.beliefs.Any(func(source powersource.Source) bool { return source.Outlived(s.renewed) })
	m.edit(s.name, func(r *nodeState) {
		r.suspect = s.beliefs.Any(func(source powersource.Source) bool { return source.ReadOff != "" })
		s.outlivedFor = m.held(&r.outlived, outlived && s.alive(p) && readyStatus(s.node) != corev1.ConditionUnknown)
	})
}

// toRead returns the fencers that a step should read.
func (m *memory) toRead(p policy, s snapshot) (fencers []int) {
	r, at := m.recall(s.name), s.phase(p)
	if at == phaseRelease {
		// A release that stalls gives the machine time to start again.
		stalled := s.node != nil && !s.journal.Cleared && s.fencedFor >= p.LookAfter && m.clock.Since(r.looked) >= 2*p.LookAfter
		if i := p.fencer(s.evidence.Method); stalled && i >= 0 && s.evidence.State == fencing.Off {
			return []int{i}
		}
		return nil
	}
	// A BMC that has lost its power would hold up each step of a fence at the storage.
	if at == phaseFence && s.busy() && m.clock.Since(r.looked) < 2*p.LookAfter && !m.sawStop(s) {
		return nil
	}
	// A node that has just come back first has its power-off withdrawn.
	settled := at == phaseHealthy || s.backFor >= p.LookAfter
	if at == phaseFence || s.alive(p) && settled && m.checkDue(r) {
		for i := range p.Fencers {
			fencers = append(fencers, i)
		}
	}
	return fencers
}

func (m *memory) checkDue(r nodeState) bool { return !m.clock.Now().Before(r.nextCheck) }

// sawStop reports whether any fencer has read off during the node's present outage.
func (m *memory) sawStop(s snapshot) (saw bool) {
	m.edit(s.name, func(r *nodeState) {
		saw = r.outage == s.outage && slices.ContainsFunc(r.answers, func(a answers) bool { return !a.stopped.IsZero() })
	})
	return saw
}

// sawReadings notes the snapshot's readings, which began then, and marks those
// that confirm an earlier one.
func (m *memory) sawReadings(p policy, s *snapshot, began time.Time) {
	m.edit(s.name, func(r *nodeState) {
		r.looked = m.clock.Now()
		if s.alive(p) {
			// Until the check is seen to have gone well, it is repeated at growing intervals.
			r.nextCheck = r.looked.Add(min(max(p.LookAfter, m.clock.Since(r.booted)), checkPeriod))
			r.suspect = r.suspect || slices.ContainsFunc(s.readings, reading.stopped)
			return
		}
		if r.outage != s.outage {
			r.outage, r.answers = s.outage, make([]answers, len(s.readings))
		}
		for i := range s.readings {
			reading, a := &s.readings[i], &r.answers[i]
			if errors.Is(reading.err, fencing.ErrNotManaged) {
				continue
			}
			// Whatever hid the fencer may have hidden the node, which now needs time to
			// renew its Lease. One failed reading in many must not delay a power-off for ever.
			if reading.err == nil && (!a.answered || !a.failing.IsZero() && m.clock.Since(a.failing) >= p.LookAfter) {
				r.calm = time.Time{}
			}
			if reading.err != nil {
				a.failing = cmp.Or(a.failing, began)
				reading.lost = m.clock.Since(a.failing) >= p.LookAfter
				continue
			}
			a.answered, a.failing = true, time.Time{}
			reading.confirmed = reading.stopped() && !a.stopped.IsZero() && began.Sub(a.stopped) >= p.confirmAfter()
			m.held(&a.stopped, reading.stopped())
		}
		// A source that is busy for a moment has not had its time to dissent.
		if slices.ContainsFunc(r.answers, func(a answers) bool { return !a.failing.IsZero() && m.clock.Since(a.failing) < p.unreachableAfter() }) {
			for i := range s.readings {
				s.readings[i].confirmed = false
			}
		}
	})
}

// checked notes that a living node's sources are all believed, and that this is stored.
func (m *memory) checked(p policy, node string) {
	// A PDU serves many nodes and every replica, and may allow one login at a time.
	spread := time.Duration(crc32.ChecksumIEEE([]byte(p.LockHolder+node))%60) * time.Second
	m.edit(node, func(r *nodeState) { r.nextCheck = m.clock.Now().Add(checkPeriod - spread) })
}

// waited notes time spent on a fencer, which is no break in counting the healthy nodes.
func (m *memory) waited(node string, wait time.Duration) {
	m.edit(node, func(r *nodeState) { r.counted = r.counted.Add(wait) })
}
