package longhorn_test

import (
	"fmt"

	"github.com/belay-k8s/belay/internal/longhorn"
)

// A migration from node-1 was aborted, but the target's ticket was left behind.
func ExampleState() {
	state := longhorn.State{
		Namespace: longhorn.DefaultNamespace, Name: "vol", Phase: "attached", Robustness: "healthy",
		Node: "node-1", CurrentNode: "node-1", MigrationNode: "node-2",
		Tickets: []longhorn.Ticket{
			{ID: longhorn.TicketID("vol", "node-1"), Type: longhorn.TicketCSI, Node: "node-1", Satisfied: true},
			{ID: longhorn.TicketID("vol", "node-2"), Type: longhorn.TicketCSI, Node: "node-2"},
		},
		Engines: []longhorn.Engine{{Name: "vol-e-0", Node: "node-1", Active: true, Phase: "running"}},
	}
	for _, blocker := range state.AttachedOnlyTo("node-1") {
		fmt.Println(blocker.Reason)
	}

	actions, _ := state.PlanRemoval("node-2", longhorn.RollBack)
	fmt.Println(actions[0])
	_, refusal := state.PlanRemoval("node-1", longhorn.RollBack)
	fmt.Println(refusal[0].Reason, "as it would", state.EffectOfRemoving("node-1"))
	// Output:
	// LonghornTicketRemains
	// LonghornMigrating
	// remove ticket VolumeAttachment.longhorn.io longhorn-system/vol: of node node-2, to roll back
	// LonghornTicketRemovalRefused as it would commit
}
