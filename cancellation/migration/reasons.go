package migration

import "github.com/belay-k8s/belay"

// Reasons why a migration has not settled, beside those of the packages belay,
// cancellation, volume and volume/longhorn.
const (
	// ReasonMigrationRunning: KubeVirt has not finished with the migration.
	ReasonMigrationRunning belay.Reason = "MigrationRunning"
	// ReasonMigrationFinalizer: KubeVirt's finalizer holds the deleted migration.
	ReasonMigrationFinalizer belay.Reason = "MigrationFinalizer"
	// ReasonAwaitingSource: the transfer may have begun, and the source has yet
	// to report how it ended.
	ReasonAwaitingSource belay.Reason = "AwaitingSource"
	// ReasonSourceSilent: as ReasonAwaitingSource, but the report is overdue.
	ReasonSourceSilent belay.Reason = "SourceSilent"
	// ReasonTooLate: the guest has moved, or is moving, to the target.
	ReasonTooLate belay.Reason = "AbortTooLate"
	// ReasonGuestUnlocated: KubeVirt's reports do not agree on where the guest runs.
	ReasonGuestUnlocated belay.Reason = "GuestUnlocated"
	// ReasonCrossCluster: the migration has a second half elsewhere.
	ReasonCrossCluster belay.Reason = "CrossClusterMigration"
	// ReasonStorageMigration: the migration copies disks, and KubeVirt starts it
	// again until the VM's volumes are put back.
	ReasonStorageMigration belay.Reason = "StorageMigration"
	// ReasonStepTimedOut: a step's requests took over ten seconds together.
	ReasonStepTimedOut belay.Reason = "StepTimedOut"
)
