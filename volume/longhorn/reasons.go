package longhorn

import "github.com/belay-k8s/belay"

// Reasons why a Longhorn volume is not where it should be.
const (
	// ReasonManagerDown: the manager that must act does not run.
	ReasonManagerDown belay.Reason = "LonghornManagerDown"
	// ReasonVolumeMissing: Longhorn has no volume of a PersistentVolume's handle.
	ReasonVolumeMissing belay.Reason = "LonghornVolumeMissing"
	// ReasonTicketRemains: a CSI ticket that should go is in the spec or the status.
	ReasonTicketRemains belay.Reason = "LonghornTicketRemains"
	// ReasonTicketUnsatisfied: a node that needs the volume has no satisfied ticket.
	ReasonTicketUnsatisfied belay.Reason = "LonghornTicketUnsatisfied"
	// ReasonMigrating: one of the volume's migration fields is set.
	ReasonMigrating belay.Reason = "LonghornMigrating"
	// ReasonNotAttached: the volume is not attached to the node that needs it.
	ReasonNotAttached belay.Reason = "LonghornNotAttached"
	// ReasonStillAttached: the volume is attached to a node that it should leave.
	ReasonStillAttached belay.Reason = "LonghornStillAttached"
	// ReasonEngineRemains: an engine other than the serving one exists.
	ReasonEngineRemains belay.Reason = "LonghornEngineRemains"
	// ReasonFrontendRemains: a v2 volume's block device exists where it should not.
	ReasonFrontendRemains belay.Reason = "LonghornFrontendRemains"
	// ReasonReplicaRemains: a migration's replica exists.
	ReasonReplicaRemains belay.Reason = "LonghornReplicaRemains"
	// ReasonNotServing: no active engine runs, or the volume is faulted or unknown.
	ReasonNotServing belay.Reason = "LonghornNotServing"
	// ReasonRebuilding: a replica is being rebuilt, which holds up a migration's start.
	ReasonRebuilding belay.Reason = "LonghornRebuilding"
	// ReasonRemovalRefused: removing a ticket would do more than the caller intends.
	ReasonRemovalRefused belay.Reason = "LonghornTicketRemovalRefused"
	// ReasonForeignTicket: a ticket that is not the CSI driver's holds the volume.
	ReasonForeignTicket belay.Reason = "LonghornForeignTicket"
	// ReasonMigrationStalled: the source's engine died during a migration.
	ReasonMigrationStalled belay.Reason = "LonghornMigrationStalled"
	// ReasonMigrationLeftover: status.currentMigrationNodeID is set on a volume
	// with no tickets, which keeps it attaching and detaching.
	ReasonMigrationLeftover belay.Reason = "LonghornMigrationLeftover"
	// ReasonTwoActiveEngines: more than one engine is active, which stops every
	// reconcile of the volume.
	ReasonTwoActiveEngines belay.Reason = "LonghornTwoActiveEngines"
	// ReasonRepairRefused: a repair's preconditions do not hold.
	ReasonRepairRefused belay.Reason = "LonghornRepairRefused"
)
