package longhorn

import "github.com/belay-k8s/belay"

// Reasons why a Longhorn volume is not where it should be. Package volume/longhorn describes each.
const (
	ReasonManagerDown       belay.Reason = "LonghornManagerDown"
	ReasonVolumeMissing     belay.Reason = "LonghornVolumeMissing"
	ReasonTicketRemains     belay.Reason = "LonghornTicketRemains"
	ReasonTicketUnsatisfied belay.Reason = "LonghornTicketUnsatisfied"
	ReasonMigrating         belay.Reason = "LonghornMigrating"
	ReasonNotAttached       belay.Reason = "LonghornNotAttached"
	ReasonStillAttached     belay.Reason = "LonghornStillAttached"
	ReasonEngineRemains     belay.Reason = "LonghornEngineRemains"
	ReasonFrontendRemains   belay.Reason = "LonghornFrontendRemains"
	ReasonReplicaRemains    belay.Reason = "LonghornReplicaRemains"
	ReasonNotServing        belay.Reason = "LonghornNotServing"
	ReasonRebuilding        belay.Reason = "LonghornRebuilding"
	ReasonRemovalRefused    belay.Reason = "LonghornTicketRemovalRefused"
	ReasonForeignTicket     belay.Reason = "LonghornForeignTicket"
	ReasonMigrationStalled  belay.Reason = "LonghornMigrationStalled"
	ReasonMigrationLeftover belay.Reason = "LonghornMigrationLeftover"
	ReasonTwoActiveEngines  belay.Reason = "LonghornTwoActiveEngines"
	ReasonRepairRefused     belay.Reason = "LonghornRepairRefused"
)
