package harvester

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// upgradeTaint is what an upgrade puts on a node to have KubeVirt evacuate it, in
// every release from 1.3. The value matters: Harvester's handler for nodes that are
// down sets the same key with none.
var upgradeTaint = corev1.Taint{Key: "kubevirt.io/drain", Value: "draining", Effect: corev1.TaintEffectNoSchedule}

// Upgrading reports whether Harvester is emptying the node in order to upgrade it.
// It is false for nil.
//
// The upgrade sets its taint once, and waits without limit for the VMs to leave.
// From Harvester 1.7 it also shuts down any VM whose evacuation it sees fail, which
// an aborted one does.
func Upgrading(node *corev1.Node) bool {
	return node != nil && slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
		return upgradeTaint.MatchTaint(&taint) && taint.Value == upgradeTaint.Value
	})
}
