package explain

import (
	"github.com/belay-k8s/belay"
	locate "github.com/belay-k8s/belay/internal/guest"
)

// What KubeVirt's objects can show, beside the reasons of packages volume,
// volume/longhorn and finalizer.
const (
	// ReasonUnschedulable: no node can take a launcher pod.
	ReasonUnschedulable belay.Reason = "PodUnschedulable"
	// ReasonTargetLeftover: a migration has ended or gone, and its losing target
	// pod runs on. No other migration of the VM starts meanwhile.
	ReasonTargetLeftover belay.Reason = "TargetPodLeftover"
	// ReasonAbortPending: a migration was deleted, and KubeVirt has not ended it.
	ReasonAbortPending belay.Reason = "AbortPending"
	// ReasonManualRecovery: the guest ended during a storage migration, and KubeVirt
	// does not start the VM.
	ReasonManualRecovery = locate.ReasonManualRecovery
	// ReasonStateOpen: the VMI shows a migration in flight that no longer exists.
	ReasonStateOpen belay.Reason = "MigrationStateOpen"
)
