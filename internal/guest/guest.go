// Package guest says where a VM's guest runs during and after a live migration, and
// which pods may therefore be stopped. Whatever acts or advises asks it, so that the
// two never disagree. It does no I/O.
package guest

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// ReasonUnlocated is the blocker for a guest that is [Unlocated] or [Unreported].
const ReasonUnlocated belay.Reason = "GuestUnlocated"

// Place is where a migration has left the guest. Every decision to touch a side
// starts from it.
type Place int

// The places.
const (
	// InFlight: the transfer may have begun, so either side may end up with the guest.
	InFlight Place = iota
	// OnSource: the target does not have the guest, and cannot have begun to get it.
	OnSource
	// Switching: the guest runs on the target, but the VMI does not say so yet.
	Switching
	// OnTarget: the VMI names the target.
	OnTarget
	// Unreported: virt-controller failed the migration after the transfer may have
	// begun, and no handler has said how far that got.
	Unreported
	// Unlocated: the reports contradict each other.
	Unlocated
	// Ended: the VMI is final or gone.
	Ended
)

// Known reports whether the place says which side has lost.
func (p Place) Known() bool { return p == OnSource || p == OnTarget || p == Ended }

// Migration is one live migration, as its objects show it.
type Migration struct {
	UID types.UID
	// Object and VMI are nil once they have gone. Read Object first, so that the VMI of
	// a migration that is over shows how it ended.
	Object *kubevirt.Migration
	VMI    *kubevirt.VMI
	// Pods are the VMI's launchers and their hotplug pods.
	Pods []*corev1.Pod
	// Others are the VMI's other unfinished migrations.
	Others []types.UID

	// The rest is what was seen earlier, and may be left out.
	Source, TargetPod string
	CrossCluster      bool
	// Switched means that the guest was seen on the target.
	Switched bool
	// SourceOutlasted means that the source's launcher ran on, under a live handler, for
	// longer after the target's end than one does whose guest has left.
	SourceOutlasted bool
}

func (m Migration) state() *kubevirt.MigrationState { return m.VMI.StateOf(m.UID) }

// Locate goes by the VMI. The migration's phase lags it, and a missing
// startTimestamp proves nothing, since the source reports that after it starts.
func (m Migration) Locate() Place {
	state := m.state()
	switch {
	case m.CrossCluster && m.HasSwitched():
		return OnTarget // The sender's VMI ends when the migration succeeds.
	case m.VMI == nil || m.VMI.Final():
		return Ended
	case m.HasSwitched():
		return OnTarget
	case state == nil:
		return OnSource
	case state.PostCopy() || state.TargetDomainReady != nil || state.Succeeded():
		if state.Failed {
			return Unlocated
		}
		return Switching
	case !m.CrossCluster && m.VMI.Host() != state.SourceNode:
		return Unlocated
	case len(state.TargetPorts) == 0 && (state.Start == nil || state.Failed):
		return OnSource // The source needs the ports to start.
	case !state.Failed:
		return InFlight
	case state.FailedByHandler() || m.SourceOutlasted:
		return OnSource
	}
	return Unreported
}

// HasSwitched reports whether this migration moved the guest, even if a later one
// has moved it again.
func (m Migration) HasSwitched() bool {
	host := m.VMI.Host()
	phaseSucceeded := m.Object != nil && m.Object.Status.Phase == kubevirt.PhaseSucceeded
	if state := m.state(); state != nil && m.CrossCluster {
		return state.Succeeded() || phaseSucceeded
	} else if state != nil && host != "" {
		return host == state.TargetNode
	}
	if phaseSucceeded || m.Switched {
		return true
	}
	if host == "" {
		return false
	}
	// A later migration has overwritten the state, or there never was a handoff.
	// A target that won keeps its label, and is the next migration's source.
	if len(m.Running(func(pod *corev1.Pod) bool { return m.IsTarget(pod) && pod.Spec.NodeName == host })) > 0 {
		return true
	}
	later, launcher := m.VMI.Status.MigrationState, m.TargetLauncher()
	if later == nil {
		return false
	}
	return launcher != nil && later.SourcePod == launcher.Name || m.TargetPod != "" && later.SourcePod == m.TargetPod
}

// MayBeOn reports whether any live report puts the guest, or the memory that it still
// needs, on the node.
func (m Migration) MayBeOn(node string) bool {
	if m.VMI.Host() == "" {
		return false
	}
	other := m.VMI.Status.MigrationState
	return node == m.VMI.Host() ||
		other != nil && other.MigrationUID != m.UID && other.End == nil && node == other.SourceNode
}
