package annotations

// What the abort of a maintenance records. Both last only until its outcome.
const (
	// MaintenanceWithdrawn is on the Node, and is written with the withdrawal itself.
	MaintenanceWithdrawn = "cancellation.harvesterhci.io/maintenance-withdrawn"
	// RestartedFor is on a VM that the abort has started, and names the node.
	RestartedFor = "cancellation.harvesterhci.io/restarted-for"
)

// MaintenanceOperation names the operation among a Node's tokens.
const MaintenanceOperation = "maintenance"
