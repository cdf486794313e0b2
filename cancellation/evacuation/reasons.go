package evacuation

import "github.com/belay-k8s/belay"

// Reasons why a node is not yet empty, or a cancel does not hold.
const (
	// ReasonEvacuating: the VM's migration is under way, or about to be made.
	ReasonEvacuating belay.Reason = "Evacuating"
	// ReasonRollingBack: an earlier migration of the VM has not been cleaned up.
	ReasonRollingBack belay.Reason = "EarlierMigrationUnsettled"
	// ReasonNotMigratable: KubeVirt says that the VM cannot migrate.
	ReasonNotMigratable belay.Reason = "NotMigratable"
	// ReasonExternal: the VM's eviction strategy leaves it to another controller.
	ReasonExternal belay.Reason = "ExternalEviction"
	// ReasonAttemptEnded: the VM's one migration failed or was aborted.
	ReasonAttemptEnded belay.Reason = "EvacuationAttemptEnded"
	// ReasonWillReturn: what started the evacuation still stands after its cancel.
	ReasonWillReturn belay.Reason = "EvacuationWillReturn"
	// ReasonHoldUnavailable: KubeVirt cannot clear the VM's mark, or refuses to.
	ReasonHoldUnavailable belay.Reason = "HoldUnavailable"
	// ReasonRepeat: a migration evacuates a node that its VM has already left.
	ReasonRepeat belay.Reason = "RepeatEvacuation"
	// ReasonDrainKeyIsCordon: KubeVirt's drain taint is the cordon taint, so each
	// drain triggers evacuations twice.
	ReasonDrainKeyIsCordon belay.Reason = "DrainKeyIsCordon"
)
