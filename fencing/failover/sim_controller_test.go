package failover

import (
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// mishap is what may strike in the middle of a plan.
type mishap int

const (
	noMishap mishap = iota
	requestLost
	replyLost
	crashBefore
	crashAfter
	nodeReturns
	mishaps
)

var errLost = errors.New("connection reset")

type simController struct {
	policy
	memory *memory
	// watches is false for a host that only calls Step.
	watches bool
	due     map[string]time.Time
	last    map[string]plan
}

func (w *world) restart(c *simController) {
	c.memory, c.due, c.last = newMemory(w.clock), map[string]time.Time{}, map[string]plan{}
	c.LockHolder += "+"
}

// attend takes the steps that are due. A short wait is no wait at this scale.
func (w *world) attend(c *simController) {
	for _, m := range w.machines {
		if w.apiDown {
			c.memory.blind(m.name)
			continue
		}
		if c.watches {
			c.memory.sawLease(m.name, m.renewed)
		}
		for steps := 0; !w.clock.Now().Before(c.due[m.name]); steps++ {
			decided := w.step(c, m)
			if c.last[m.name] = decided; decided.wait != soon {
				c.due[m.name] = w.clock.Now().Add(max(decided.wait, tick))
			} else if steps > 20 {
				w.fail("a hot loop on %s: %q", m.name, decided.verbs())
				return
			}
		}
	}
}

func (w *world) observe(c *simController, m *machine) snapshot {
	s := snapshot{name: m.name, journal: journal{Node: m.name}, evidence: m.validEvidence(), now: w.clock.Now()}
	if m.journal != nil {
		s.journal, s.stored = *m.journal, &corev1.ConfigMap{}
	}
	s.voidRecord = m.node != nil && m.evidence != nil && s.evidence == nil
	c.memory.place(c.policy, &s, m.target())
	if s.storage.fence = m.fence; m.node != nil && m.fence != nil {
		node := *m.node // A write must not change what the step has read.
		s.node = &node
	}
	if m.node != nil {
		s.renewed = m.renewed
		c.memory.placeBeliefs(c.policy, &s, m.beliefs)
	}
	if fencers := c.memory.toRead(c.policy, s); len(fencers) > 0 {
		for i := range c.Fencers {
			if s.readings = append(s.readings, reading{err: fencing.ErrNotManaged}); slices.Contains(fencers, i) {
				s.readings[i] = w.read(m, i)
			}
		}
		c.memory.sawReadings(c.policy, &s, w.clock.Now())
	}
	if c.fencesStorage() {
		w.observeStorage(c, m, &s)
	}
	at := s.phase(c.policy)
	if at == phaseHealthy {
		return s
	}
	s.remains, s.placement, s.token = m.remains(), &placement{}, w.tokens[s.journal.Token]
	for _, moved := range s.journal.Workloads {
		if slices.Contains(w.homeless, moved.Pod) {
			s.placement.stranded = append(s.placement.stranded, moved.ref())
		}
	}
	if at != phaseFence {
		return s
	}
	if (!s.skippedPower(c.policy) || s.storage.unbegun()) && (!kube.NodeReady(m.node) || c.fencesStorage()) {
		var nodes []*corev1.Node
		for _, other := range w.machines {
			if c.memory.sawLease(other.name, other.renewed); other.node != nil {
				nodes = append(nodes, other.node)
			}
		}
		c.memory.countPeers(c.policy, &s, nodes)
	}
	return s
}

func (w *world) step(c *simController, m *machine) plan {
	s := w.observe(c, m)
	decided := decide(c.policy, s)
	if err := decided.malformed(); err != nil {
		w.fail("%s: %v", m.name, err)
	}
	for _, write := range decided.writes {
		var strikes mishap
		if w.countdown--; w.countdown == 0 {
			strikes = w.mishap
		}
		if strikes == nodeReturns {
			m.powerOn()
			m.cutOff = false
			w.kubelet(m)
		}
		err := errLost
		if strikes != requestLost && strikes != crashBefore {
			err = w.make(c, m, s, write)
		}
		if strikes == crashBefore || strikes == crashAfter {
			w.restart(c)
			return plan{wait: tick}
		}
		var refused blocked
		if errors.As(err, &refused) {
			return plan{wait: tick, blockers: []belay.Blocker{refused.Blocker}}
		} else if err != nil || strikes == replyLost {
			return plan{wait: tick}
		}
	}
	if m.witnessed(s); decided.checked {
		c.memory.checked(c.policy, m.name)
	}
	for _, blocker := range decided.blockers {
		w.seen[string(blocker.Reason)]++
	}
	return decided
}

// make is the model's acting.make, with the live reads that go before it.
func (w *world) make(c *simController, m *machine, s snapshot, write write) error {
	if err := w.makeStorage(c, m, s, write); !errors.Is(err, errNotStorage) {
		return err
	}
	switch v := write.verb; {
	case (v.needsEvidence() || v == releaseVolumes) && m.validEvidence() == nil:
		return kube.ErrChanged
	case (v == commitToken || v == powerOff || v == recordEvidence) && m.outage() != s.outage:
		return kube.ErrChanged
	case w.webhookDown && (v == addTaint || v == removeTaint || v == backdateHeartbeat || v == releaseVolumes):
		return errLost
	}
	w.check(c, m, write)
	w.seen[string(write.verb)]++
	switch token := w.tokens[write.token]; write.verb {
	case saveJournal:
		m.journal = &write.journal
	case saveBeliefs:
		m.beliefs = write.beliefs
	case deleteJournal:
		m.journal = nil
	case openToken:
		if token == nil {
			w.tokens[write.token] = &cancellation.Token{State: cancellation.Active}
		}
	case cancelToken:
		cancel(token)
	case commitToken:
		token.State = cancellation.Committed
	case settleToken:
		if token != nil && write.outcome == cancellation.Aborted {
			cancel(token)
		}
		if token != nil {
			token.Outcome = write.outcome
		}
	case takeLocks:
		return w.lock(c, m)
	case keepLocks:
		_ = w.lock(c, m)
	case releaseLocks:
		w.planeLock.release(m.name)
		m.lock.release(c.LockHolder)
		c.memory.setLocked(m.name, false)
	case powerOff, powerOn:
		w.switchPower(c, m, write)
	case recordEvidence:
		w.record(m, s.readings[write.fencer].Strength)
		m.evidence.Method = simFencers[write.fencer]
	case revokeEvidence:
		m.evidence = nil
	case removeVoid:
		m.evidence = m.validEvidence()
	case markUnknown:
		m.node.Status.Conditions[0].Status = corev1.ConditionUnknown
	case addTaint:
		m.node.Spec.Taints = append(slices.Clone(m.node.Spec.Taints), ourTaint)
	case removeTaint:
		m.node.Spec.Taints = slices.DeleteFunc(slices.Clone(m.node.Spec.Taints), isOurTaint)
	case backdateHeartbeat:
		m.node.Annotations[kubevirt.AnnotationHeartbeat] = staleHeartbeat(s.evidence)
	case markPodUnready:
		write.pod.Status.Conditions[0].Status = corev1.ConditionFalse
	case forceDeletePod:
		m.pods = slices.DeleteFunc(m.pods, func(pod *corev1.Pod) bool { return pod == write.pod })
		if isLauncher(write.pod) {
			w.homeless = append(w.homeless, write.pod.Name)
		}
	case releaseVolumes:
		m.tickets = slices.DeleteFunc(m.tickets, func(name string) bool { return !m.hasPod(name) })
		m.attachments = slices.DeleteFunc(m.attachments, func(name string) bool { return !m.hasPod(name) })
	default:
		w.fail("the model cannot %s", write.verb)
	}
	return nil
}

func cancel(token *cancellation.Token) {
	if token != nil && token.State == cancellation.Active {
		token.State, token.Cause.Kind = cancellation.Cancelled, cancellation.CauseRequested
	}
}

func (l *simLock) take(holder string, now time.Time) bool {
	if l.holder != holder && now.Before(l.until) {
		return false
	}
	*l = simLock{holder, now.Add(lockDuration)}
	return true
}

func (l *simLock) release(holder string) {
	if l.holder == holder {
		*l = simLock{}
	}
}

func (w *world) lock(c *simController, m *machine) error {
	if m.controlPlane && !w.planeLock.take(m.name, w.clock.Now()) || !m.lock.take(c.LockHolder, w.clock.Now()) {
		return blocked{belay.Blocker{Reason: ReasonLocked}}
	}
	c.memory.setLocked(m.name, true)
	return nil
}

func (w *world) switchPower(c *simController, m *machine, write write) {
	switch fault := m.faults[write.fencer]; {
	case fault == unreachable || fault == miswired:
	case write.verb == powerOn:
		m.powerOn()
		m.stopsAt, m.asked[write.fencer] = time.Time{}, false
		name := c.Fencers[write.fencer].Fencer.Name()
		m.journal.Asked = slices.DeleteFunc(slices.Clone(m.journal.Asked), func(asked string) bool { return asked == name })
	case fault == sound:
		m.powerOff()
	default:
		if m.asked[write.fencer] = true; fault == sluggish && m.stopsAt.IsZero() {
			m.stopsAt = w.clock.Now().Add(30 * time.Second)
		}
	}
}
