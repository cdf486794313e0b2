package longhorn

import "github.com/belay-k8s/belay/internal/longhorn"

// Reasons why a Longhorn volume is not where it should be.
const (
	// ReasonManagerDown: the manager that must act does not run.
	ReasonManagerDown = longhorn.ReasonManagerDown
	// ReasonVolumeMissing: Longhorn has no volume of a PersistentVolume's handle.
	ReasonVolumeMissing = longhorn.ReasonVolumeMissing
	// ReasonTicketRemains: a CSI ticket that should go is in the spec or the status.
	ReasonTicketRemains = longhorn.ReasonTicketRemains
	// ReasonTicketUnsatisfied: a node that needs the volume has no satisfied ticket.
	ReasonTicketUnsatisfied = longhorn.ReasonTicketUnsatisfied
	// ReasonMigrating: one of the volume's migration fields is set.
	ReasonMigrating = longhorn.ReasonMigrating
	// ReasonNotAttached: the volume is not attached to the node that needs it.
	ReasonNotAttached = longhorn.ReasonNotAttached
	// ReasonStillAttached: the volume is attached to a node that it should leave.
	ReasonStillAttached = longhorn.ReasonStillAttached
	// ReasonEngineRemains: an engine other than the serving one exists.
	ReasonEngineRemains = longhorn.ReasonEngineRemains
	// ReasonFrontendRemains: a v2 volume's block device exists where it should not.
	ReasonFrontendRemains = longhorn.ReasonFrontendRemains
	// ReasonReplicaRemains: a migration's replica exists.
	ReasonReplicaRemains = longhorn.ReasonReplicaRemains
	// ReasonNotServing: no active engine runs, or the volume is faulted or unknown.
	ReasonNotServing = longhorn.ReasonNotServing
	// ReasonRebuilding: a replica is being rebuilt, which holds up a migration's start.
	ReasonRebuilding = longhorn.ReasonRebuilding
	// ReasonRemovalRefused: removing a ticket would do more than the caller intends.
	ReasonRemovalRefused = longhorn.ReasonRemovalRefused
	// ReasonForeignTicket: a ticket that is not the CSI driver's holds the volume.
	ReasonForeignTicket = longhorn.ReasonForeignTicket
	// ReasonMigrationStalled: the source's engine died during a migration.
	ReasonMigrationStalled = longhorn.ReasonMigrationStalled
	// ReasonMigrationLeftover: status.currentMigrationNodeID is set on a volume
	// with no tickets, which keeps it attaching and detaching.
	ReasonMigrationLeftover = longhorn.ReasonMigrationLeftover
	// ReasonTwoActiveEngines: more than one engine is active, which stops every
	// reconcile of the volume.
	ReasonTwoActiveEngines = longhorn.ReasonTwoActiveEngines
	// ReasonRepairRefused: a repair's preconditions do not hold.
	ReasonRepairRefused = longhorn.ReasonRepairRefused
)
