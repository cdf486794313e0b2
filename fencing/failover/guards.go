package failover

import (
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/pulse"
)

// Marks that other tools put on a Node.
const (
	labelControlPlane = "node-role.kubernetes.io/control-plane"
	labelMaster       = "node-role.kubernetes.io/master"
	labelEtcd         = "node-role.kubernetes.io/etcd"

	labelExcluded            = "remediation.medik8s.io/exclude-from-remediation"
	taintMaintenance         = "medik8s.io/drain"
	annotationMaintenance    = "harvesterhci.io/maintain-status"
	annotationDrainRequested = "harvesterhci.io/drain-requested"
)

// guards returns what forbids powering the node off now.
func (p policy) guards(s snapshot) []belay.Blocker {
	out, act := plan{node: s.ref()}, "powered off"
	if p.fencesStorage() {
		act = "fenced"
	}
	if s.name == p.Self {
		out.ownNode()
	}
	if why := p.excluded(s.node); why != "" {
		out.block(ReasonExcluded, "Remove that mark, or power the node off yourself and attest that.", "The node is not %s, as it %s.", act, why)
	}
	if abortAsked(s.node) {
		out.block(ReasonCalledOff, "Remove the annotation, or power the node off yourself and attest that.",
			"The power-off is called off by the annotation %s: %q.", cancellation.AnnotationAbort, s.node.Annotations[cancellation.AnnotationAbort])
	}
	if healthy, all := count(s.peers, isSelected); !p.enough(healthy, all) {
		out.block(ReasonTooFewHealthy, "Look for a fault in the network or the API server. Attest any node that you know to be off.",
			"Only %d of %d nodes are healthy, and a power-off takes %d%%.", healthy, all, p.MinHealthyPercent)
	} else if min(s.unreadyFor, s.calmFor) < p.UnreadyGrace || s.silentFor < p.LookAfter {
		// The grace starts again after a storm, as nodes recover one by one, and when
		// a fencer can be reached again.
		out.block(ReasonNodeSilent, "Wait, or cancel the node's token to call the power-off off.",
			"The node is %s once it has been unready for %s while enough others are healthy.", act, p.UnreadyGrace)
	}
	out.guardQuorum(s)
	if p.LeaveIsolatedRunning {
		// Silence must be seen, as it must for the weakest evidence.
		out.vetoed(p, s, fencing.Assumed)
	}
	return out.blockers
}

func (p *plan) ownNode() {
	p.block(ReasonOwnNode, "Run a replica of the controller on another node. If a fencer or an attestation says that this one is off, correct it.",
		"The controller runs on the node, so it neither powers it off nor releases it.")
}

func (p policy) enough(healthy, all int) bool { return healthy*100 >= all*p.MinHealthyPercent }

func isSelected(n peer) bool { return n.selected }

func count(peers []peer, counts func(peer) bool) (healthy, all int) {
	for _, n := range peers {
		if counts(n) {
			all++
			if n.healthy {
				healthy++
			}
		}
	}
	return healthy, all
}

// guardQuorum counts all nodes, selected or not. The node may be unready and
// its etcd member still vote, so the others must be a majority by themselves.
func (p *plan) guardQuorum(s snapshot) {
	const remedy = "Bring back the other control-plane nodes first."
	self := peerOf(s.node)
	votes := func(n peer) bool { return n.etcd }
	if !slices.ContainsFunc(s.peers, votes) {
		votes = func(n peer) bool { return n.controlPlane }
	}
	if healthy, all := count(s.peers, votes); votes(self) && healthy <= all/2 {
		p.block(ReasonQuorum, remedy, "Without it, %d of %d etcd members are healthy, which is no majority.", healthy, all)
	} else if healthy, _ := count(s.peers, func(n peer) bool { return n.controlPlane }); self.controlPlane && healthy == 0 {
		p.block(ReasonQuorum, remedy, "No other control-plane node is healthy.")
	}
}

// peerOf fills in a node's roles.
func peerOf(node *corev1.Node) peer {
	has := func(label string) bool { _, ok := node.Labels[label]; return ok }
	return peer{controlPlane: has(labelControlPlane) || has(labelMaster), etcd: has(labelEtcd)}
}

// excluded says why someone may have meant the node to go silent.
func (p policy) excluded(node *corev1.Node) string {
	switch {
	case !p.selects(node):
		return "no longer matches the node selector"
	case node.Labels[labelExcluded] == "true":
		return "has the label " + labelExcluded
	case node.Annotations[annotationMaintenance] != "":
		return "has the annotation " + annotationMaintenance
	case node.Annotations[annotationDrainRequested] != "":
		return "has the annotation " + annotationDrainRequested
	case slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == taintMaintenance }):
		return "has the taint " + taintMaintenance
	case node.Spec.Unschedulable:
		return "is cordoned"
	}
	return ""
}

// vetoed reports whether the second heartbeat overrules evidence of this
// strength, and says why.
func (p *plan) vetoed(pol policy, s snapshot, strength fencing.Strength) bool {
	switch {
	case pol.store.Heartbeat == nil || errors.Is(s.pulseErr, fencing.ErrNotManaged):
		return false
	case s.pulseErr != nil && strength == fencing.Assumed:
		p.block(ReasonHeartbeatUnknown, "Repair the heartbeat's storage, or power the node off yourself and attest that.", "The node's second heartbeat cannot be read: %v.", s.pulseErr)
	case s.pulseErr != nil || s.pulse == pulse.Silent:
		return false
	case s.pulse == pulse.Alive:
		p.block(ReasonHeartbeatAlive, "Restore the node's network. If a fencer says that it is off, check that fencer's configuration.", "The node still writes its second heartbeat.")
	default:
		p.block(ReasonHeartbeatUnknown, "Wait a moment.", "The node's second heartbeat has not been watched for long enough.")
	}
	return true
}
