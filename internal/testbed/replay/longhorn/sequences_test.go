package longhorn

import "fmt"

const (
	firstEngine  = "Engine vol-e-0"
	secondEngine = "Engine vol-e-1"
	original     = "Replica original"
	clone        = "Replica clone"
)

func volume(fields ...string) change { return write("Volume:", fields...) }

// ticket is a write to a node's ticket; part is "spec" or "status".
func ticket(part string, node int, value string) change {
	return write("VolumeAttachment:", fmt.Sprintf("%s[node-%d]=%s", part, node, value))
}

func ticketRemoved(node int) change { return ticket("spec", node, "-") }

var (
	migrationCalledOff = volume("spec.migrationNodeID=-")
	commit             = volume("spec.nodeID=node-2", "spec.migrationNodeID=-")
	bothNodesCleared   = volume("spec.nodeID=-", "spec.migrationNodeID=-")
)

// preparation brings up clones and a second engine, which it does not start.
func preparation(node int) []change {
	target := fmt.Sprint("node-", node)
	return []change{
		volume("spec.migrationNodeID=" + target),
		write(secondEngine, "created", "active=false"),
		write(clone, "created", "active=false"), write(clone, "created"), write(clone, "created"),
		volume("currentMigrationNodeID=" + target),
		write(secondEngine, "nodeID="+target, "desire=running"),
	}
}

func start(node int) []change {
	return append(preparation(node), write(secondEngine, "current=running"), ticket("status", node, "satisfied=true,gen0"))
}

var rollback = []change{
	migrationCalledOff,
	write(secondEngine, "deleting=yes"),
	write(clone, "deleting=yes"),
	volume("currentMigrationNodeID=-"),
}

// switchOver follows a commit.
var switchOver = []change{
	write(firstEngine, "deleting=yes"),
	write(original, "active=false"), write(original, "deleting=yes"),
	write(clone, "active=true"),
	write(secondEngine, "active=true"),
	volume("currentNodeID=node-2", "currentMigrationNodeID=-"),
}

var confirmation = append([]change{commit, volume("ownerID=node-2")}, switchOver...)

func detachment(engine string) []change {
	return []change{
		volume("spec.nodeID=-"),
		write(engine, "nodeID=-", "desire=stopped"),
		volume("state=detaching"),
		write("Replica", "desire=stopped"),
		volume("currentNodeID=-", "state=detached"),
	}
}

// targetLosesPower is what shows before the node is NotReady.
var targetLosesPower = []change{write(clone+" node-2", "deleting=yes"), write(original+" node-2", "failed=yes"), volume("robustness=degraded")}

// End states that several scenarios share.
var (
	onSource = outcome{"attached healthy on node-1", "vol-e-0 running on node-1", "3 running of vol-e-0", "node-1"}
	onTarget = outcome{"attached healthy on node-2", "vol-e-1 running on node-2", "3 running of vol-e-1", "node-2"}

	onSourceDegraded = outcome{"attached degraded on node-1", "vol-e-0 running on node-1", "2 running of vol-e-0, 1 stopped failed of vol-e-0", "node-1"}
	onTargetDegraded = outcome{"attached degraded on node-2", "vol-e-0 running on node-2", "2 running of vol-e-0, 1 stopped failed of vol-e-0", "node-2"}
)

func detachedWith(engine string) outcome {
	return outcome{"detached unknown on none", engine + " stopped on none", "3 stopped of " + engine, ""}
}

func migratingTo(node string) outcome {
	return outcome{
		"attached healthy on node-1, migrating to " + node,
		"vol-e-0 running on node-1, vol-e-1 running inactive on " + node,
		"3 running inactive of vol-e-1, 3 running of vol-e-0",
		"node-1, " + node,
	}
}
