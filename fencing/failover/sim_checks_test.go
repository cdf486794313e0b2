package failover

import (
	"slices"
	"time"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
)

// check holds a write to the ground truth. It shares no list with the code.
func (w *world) check(c *simController, m *machine, write write) {
	switch write.verb {
	case markUnknown, addTaint, backdateHeartbeat, markPodUnready, forceDeletePod, releaseVolumes, deleteNode:
		if evidence := m.validEvidence(); evidence == nil || evidence.Strength == fencing.Assumed || len(m.guests) > 0 {
			w.fail("%s %s, with the evidence %v and the guests %v", write.verb, m.name, evidence, m.guests)
		}
		if write.verb == forceDeletePod && write.pod.Name == "instance-manager" && len(m.tickets) > 0 {
			w.fail("the instance manager of %s goes before the tickets %v", m.name, m.tickets)
		}
		if write.verb == forceDeletePod && m.node != nil && (kube.NodeReady(m.node) || !outOfService(m.node)) {
			w.fail("a pod is deleted before %s is marked and tainted", m.name)
		}
	case recordEvidence:
		if m.off {
			return
		}
		if how := w.detectable(c, m, write.fencer); how != "" {
			w.fail("evidence from %s for %s, which has power, though %s", simFencers[write.fencer], m.name, how)
		}
		// Nobody could have known. The lie comes true, so that the other checks can go on.
		w.seen["a lie that cannot be detected"]++
		m.powerOff()
	case saveBeliefs:
		for i, name := range simFencers {
			if write.beliefs.Sources[name].Distrust != "" && !m.told[i].lied {
				w.fail("%s is distrusted for %s, and never lied", name, m.name)
			}
		}
	case powerOn:
		if m.validEvidence() != nil && (c.LeaveOff || slices.ContainsFunc(m.pods, isLauncher) || len(m.attachments) > 0) && w.clock.Since(m.heard) > unknownAfter {
			w.fail("%s is started unasked, or before it is clean", m.name)
		}
	case powerOff:
		if why := w.forbidsPowerOff(c, m, write.fencer); why != "" {
			w.fail("%s is powered off, though %s", m.name, why)
		}
	}
}

// majority reports whether most of the machines that count were heard within the time.
func (w *world) majority(within time.Duration, counts func(*machine) bool) bool {
	lead := 0
	for _, m := range w.machines {
		switch {
		case m.node == nil || !counts(m):
		case w.clock.Since(m.heard) <= within:
			lead++
		default:
			lead--
		}
	}
	return lead > 0
}

func anyMachine(*machine) bool       { return true }
func inControlPlane(m *machine) bool { return m.controlPlane }

// forbidsAnyFence holds for a power-off and for a fence at the storage alike.
func (w *world) forbidsAnyFence(c *simController, m *machine) string {
	// A host that only calls Step sees a renewal up to one wait late.
	lately := c.LookAfter + lockRenewal + tick
	_, annotated := m.node.Annotations[cancellation.AnnotationAbort]
	switch {
	case m.name == c.Self:
		return "the controller runs there"
	case m.node.Spec.Unschedulable:
		return "it is cordoned"
	case kube.NodeReady(m.node) || w.clock.Since(m.heard) < c.LookAfter+c.UnreadyGrace:
		return "it is within its grace"
	case annotated:
		return "it has the abort annotation"
	case !w.majority(lately, anyMachine):
		return "too few nodes are healthy"
	case m.controlPlane && (!w.majority(lately, inControlPlane) || w.planeLock.holder != m.name):
		return "the control plane cannot spare it"
	case m.lock.holder != c.LockHolder || !w.clock.Now().Before(m.lock.until):
		return "its lock is not held"
	case m.journal == nil || m.journal.Outage != m.outage():
		return "no successor would know"
	case w.tokens[m.journal.Token] == nil || w.tokens[m.journal.Token].State != cancellation.Committed:
		return "its token is not committed"
	}
	return ""
}

func (w *world) forbidsPowerOff(c *simController, m *machine, fencer int) string {
	switch why := w.forbidsAnyFence(c, m); {
	case why != "":
		return why
	case !c.PowerOff:
		return "that is not configured"
	case m.faults[fencer] == unreachable:
		return "the fencer cannot be read"
	case w.clock.Since(m.reachable) < c.UnreadyGrace:
		return "a fencer has only just come back"
	case m.beliefs.Sources[simFencers[fencer]].Distrust != "":
		return "the fencer is distrusted"
	case m.faults[fencer] == miswired:
		return "the fencer is another machine's"
	case !slices.Contains(m.journal.Asked, c.Fencers[fencer].Fencer.Name()):
		return "no successor would know"
	}
	return ""
}
