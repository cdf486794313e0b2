package longhorn

import (
	"fmt"
	"strings"
)

// ClauseError names the first clause of the rollback predicate that fails.
type ClauseError struct {
	// Clause is 1 to 6. Clauses 1 to 5 mean that the migration is undone, and
	// 6 that Longhorn believes the node is serving.
	Clause int
	Detail string
}

func (e *ClauseError) Error() string {
	return fmt.Sprintf("rollback clause %d fails: %s", e.Clause, e.Detail)
}

// RolledBack returns nil if the volume is cleanly attached to the node alone,
// and otherwise a *ClauseError. It also describes the end of a confirmed
// migration, given the target.
func (s State) RolledBack(node string) error {
	fail := func(clause int, format string, args ...any) error {
		return &ClauseError{Clause: clause, Detail: fmt.Sprintf(format, args...)}
	}
	if s.Volume == nil || s.Attachment == nil {
		return fail(1, "the volume or its attachment object does not exist")
	}
	own := TicketID(s.Volume.Name, node)
	if !s.Satisfied(own) {
		return fail(1, "%s has no satisfied ticket", node)
	}
	for id, ticket := range s.Attachment.Spec.Tickets {
		if id != own && ticket.Type == TicketCSI {
			return fail(1, "%s has a CSI ticket", ticket.NodeID)
		}
	}
	for id := range s.Attachment.Status.Tickets {
		if id != own && strings.HasPrefix(id, "csi-") {
			return fail(1, "the status still lists ticket %s", id)
		}
	}

	spec, status := s.Volume.Spec, s.Volume.Status
	if migrating(spec, status) {
		return fail(2, "migrationNodeID is %q and currentMigrationNodeID is %q", spec.MigrationNodeID, status.CurrentMigrationNodeID)
	}
	if spec.NodeID != node || status.CurrentNodeID != node || status.State != attached {
		return fail(3, "the volume is %s, with nodeID %q and currentNodeID %q", status.State, spec.NodeID, status.CurrentNodeID)
	}
	if len(s.Engines) != 1 {
		return fail(4, "there are %d engines", len(s.Engines))
	}
	engine := s.Engines[0]
	if !engine.Spec.Active || engine.Spec.NodeID != node || engine.Deleting() {
		return fail(4, "engine %s is on %q, active=%t, deleting=%t", engine.Name, engine.Spec.NodeID, engine.Spec.Active, engine.Deleting())
	}
	for _, r := range s.Replicas {
		if !r.Spec.Active || r.Spec.EngineName != engine.Name || r.Spec.MigrationEngineName != "" {
			return fail(5, "replica %s belongs to %s, active=%t", r.Name, r.Spec.EngineName, r.Spec.Active)
		}
	}
	if engine.Status.CurrentState != running || (status.Robustness != healthy && status.Robustness != degraded) {
		return fail(6, "the engine is %s and robustness is %s", engine.Status.CurrentState, status.Robustness)
	}
	return nil
}

// String lists the objects, for a failing test.
func (s State) String() string {
	var b strings.Builder
	if v := s.Volume; v != nil {
		fmt.Fprintf(&b, "volume %s: nodeID=%q migrationNodeID=%q currentNodeID=%q currentMigrationNodeID=%q %s %s owner=%s deleting=%t\n",
			v.Name, v.Spec.NodeID, v.Spec.MigrationNodeID, v.Status.CurrentNodeID, v.Status.CurrentMigrationNodeID,
			v.Status.State, v.Status.Robustness, v.Status.OwnerID, v.Deleting())
	}
	if s.Attachment != nil {
		for id, ticket := range s.Attachment.Spec.Tickets {
			fmt.Fprintf(&b, "ticket %.12s: %s on %s satisfied=%t\n", id, ticket.Type, ticket.NodeID, s.Satisfied(id))
		}
	}
	for _, e := range s.Engines {
		fmt.Fprintf(&b, "engine %s: node=%q active=%t wanted=%s is=%s deleting=%t %v\n",
			e.Name, e.Spec.NodeID, e.Spec.Active, e.Spec.DesireState, e.Status.CurrentState, e.Deleting(), e.Status.ReplicaModeMap)
	}
	for _, r := range s.Replicas {
		fmt.Fprintf(&b, "replica %s: node=%q active=%t wanted=%s is=%s deleting=%t failed=%t engine=%s\n",
			r.Name, r.Spec.NodeID, r.Spec.Active, r.Spec.DesireState, r.Status.CurrentState, r.Deleting(), r.Spec.FailedAt != "", r.Spec.EngineName)
	}
	return b.String()
}
