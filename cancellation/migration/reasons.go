package migration

import (
	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/guest"
)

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
	// ReasonAwaitingTarget: the target has been handed the migration, and has yet to
	// publish its ports or give up.
	ReasonAwaitingTarget belay.Reason = "AwaitingTarget"
	// ReasonBarred: the VMI still has the label that keeps the target from publishing
	// its ports.
	ReasonBarred belay.Reason = "MigrationBarred"
	// ReasonSourceSilent: as ReasonAwaitingSource, but the report is overdue.
	ReasonSourceSilent belay.Reason = "SourceSilent"
	// ReasonTooLate: the guest has moved, or is moving, to the target.
	ReasonTooLate belay.Reason = "AbortTooLate"
	// ReasonGuestUnlocated: KubeVirt's reports do not say where the guest runs.
	ReasonGuestUnlocated = guest.ReasonUnlocated
	// ReasonDiskUnmounted: no pod keeps a hotplugged disk on the guest's node.
	ReasonDiskUnmounted = guest.ReasonDiskUnmounted
	// ReasonStateRecovery: KubeVirt's recovery Job has to read the persistent TPM or
	// EFI state before the migration can end.
	ReasonStateRecovery belay.Reason = "StateRecoveryJob"
	// ReasonCrossCluster: the migration has a second half elsewhere.
	ReasonCrossCluster belay.Reason = "CrossClusterMigration"
	// ReasonStorageMigration: the migration copies disks, and KubeVirt starts it
	// again until the VM's volumes are put back.
	ReasonStorageMigration belay.Reason = "StorageMigration"
	// ReasonMigrationQueued: KubeVirt has said why it makes no target yet.
	ReasonMigrationQueued belay.Reason = "MigrationQueued"
	// ReasonSparedForUpgrade: a lapse or a deadline would abort the migration, but
	// Harvester is upgrading the node that it leaves.
	ReasonSparedForUpgrade belay.Reason = "SparedForUpgrade"
	// ReasonWorkloadUpdate: KubeVirt's workload updater will replace the migration.
	// It is a warning, and does not hold up the outcome.
	ReasonWorkloadUpdate belay.Reason = "WorkloadUpdateWillReturn"
)
