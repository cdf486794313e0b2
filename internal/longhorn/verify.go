package longhorn

import (
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

const (
	remedyWait   = "Wait for Longhorn. If it lasts, read the log of the manager that owns the volume."
	remedyHealth = "Check the volume's engine, replicas and instance managers in Longhorn."
)

// AttachedOnlyTo returns what is missing for the volume to be served on the
// survivor, with no trace of a migration. With the source as survivor it
// verifies a rollback; with the target, a confirmed migration. It asks that:
//
//  1. the survivor's ticket is satisfied, and no other CSI ticket is in the spec
//     or the status;
//  2. both migration fields are empty;
//  3. the volume is attached to the survivor, in the spec and the status;
//  4. one engine exists, counting those being deleted: active, and on the survivor
//     or the volume's EngineNode. So does one frontend, if the volume has those;
//  5. every replica is active and belongs to that engine alone;
//  6. that engine runs, and the volume is healthy or degraded. Any frontend
//     runs on the survivor, and has a device for that engine.
//
// Of a Shared volume, which does not migrate, it asks only for the survivor's
// satisfied ticket. If a manager that must act is down, that blocker comes first.
func (s State) AttachedOnlyTo(survivor string) []belay.Blocker {
	switch {
	case s.Presence == NotInstalled:
		return nil
	case s.Presence == NoSuchVolume:
		return []belay.Blocker{s.missing()}
	case s.Shared:
		return s.withManagers(s.ticketSatisfied(survivor))
	}
	others := s.ticketsRemain(func(t Ticket) bool { return t.Withdrawn || t.Node != survivor })
	return s.withManagers(slices.Concat(
		s.ticketSatisfied(survivor), others, s.migrationFields(), s.attachedTo(survivor), s.leftovers(survivor), s.serving(survivor)))
}

// NoMigration returns what is left of a migration, wherever the volume is
// attached and whether or not it is served: clauses 2, 4 and 5 of
// [State.AttachedOnlyTo]. When no side survives, release the target, wait for
// this, and only then release the source; releasing both at once commits.
func (s State) NoMigration() []belay.Blocker {
	return s.withManagers(slices.Concat(s.migrationFields(), s.leftovers(s.Node)))
}

// Detached returns what still ties the volume to the node for a workload: its
// CSI ticket, the attachment, a migration to it, or an engine or frontend there.
// What another kind of ticket asks for, such as a backup's, does not count, and
// neither does an engine that serves another node.
func (s State) Detached(node string) []belay.Blocker {
	id := TicketID(s.Name, node)
	blockers := s.ticketsRemain(func(t Ticket) bool { return !s.isForeign(t) && (t.Node == node || t.ID == id) })
	if s.MigrationNode == node || s.CurrentMigrationNode == node {
		blockers = append(blockers, s.migrationFields()...)
	}
	if slices.ContainsFunc(s.Tickets, func(t Ticket) bool { return s.isForeign(t) && t.Node == node }) {
		return s.withManagers(blockers)
	}
	if s.Node == node || s.CurrentNode == node {
		blockers = append(blockers, belay.Blocker{
			Reason: ReasonStillAttached, Object: s.Ref(),
			Message: fmt.Sprintf("The volume has not left node %s: %s.", node, s.position()), Remedy: remedyWait,
		})
	}
	for _, e := range s.Engines {
		servesAnother := s.CurrentNode != node && s.engineNodeFor(s.CurrentNode) == node
		if e.Node == node && (e.Phase != "stopped" && !servesAnother || !e.Active || e.Deleting) {
			blockers = append(blockers, s.engineRemains(e))
		}
	}
	blockers = append(blockers, s.frontendsRemain(func(f Frontend) bool {
		return f.Node == node && (f.Phase != "stopped" || !f.Active || f.Deleting)
	})...)
	return s.withManagers(blockers)
}

// Rebuilds reports the replicas that are being rebuilt. A rebuild protects the
// data and has nothing to do with a migration, so no check waits for one; but a
// migration cannot start until it ends.
func (s State) Rebuilds() []belay.Blocker {
	var blockers []belay.Blocker
	for _, r := range s.Replicas {
		if r.Rebuilding {
			blockers = append(blockers, belay.Blocker{
				Reason: ReasonRebuilding, Object: lh.Replicas.Ref(s.Namespace, r.Name),
				Message: fmt.Sprintf("The replica on node %s is being rebuilt; no migration of the volume starts until it ends.", r.Node),
				Remedy:  "Let it finish. Deleting the replica only starts the rebuild again.",
			})
		}
	}
	return blockers
}

// withManagers puts the likeliest cause ahead of its symptoms: a stopped manager
// that owns the volume, or that must stop an engine or a replica.
func (s State) withManagers(symptoms []belay.Blocker) []belay.Blocker {
	if len(symptoms) == 0 {
		return nil
	}
	return append(s.managersDown(), symptoms...)
}

func (s State) managersDown() []belay.Blocker {
	nodes := []string{s.Owner}
	for _, e := range s.Engines {
		if e.Deleting {
			nodes = append(nodes, e.Node)
		}
	}
	for _, f := range s.Frontends {
		if f.Deleting {
			nodes = append(nodes, f.Node)
		}
	}
	for _, r := range s.Replicas {
		if r.Deleting {
			nodes = append(nodes, r.Node)
		}
	}
	var blockers []belay.Blocker
	for _, node := range distinct(nodes) {
		if why, down := s.ManagersDown[node]; down {
			blockers = append(blockers, belay.Blocker{
				Reason: ReasonManagerDown, Object: lh.Nodes.Ref(s.Namespace, node),
				Message: fmt.Sprintf("The longhorn-manager on node %s must act on volume %s, but %s.", node, s.Name, why),
				Remedy:  "Bring that manager back. Another takes over only once its pod is gone or its node is not Ready.",
			})
		}
	}
	return blockers
}

func (s State) missing() belay.Blocker {
	return belay.Blocker{
		Reason: ReasonVolumeMissing, Object: s.Ref(),
		Message: "Longhorn has no volume of this name.",
		Remedy:  "Check the PersistentVolume's volumeHandle. If the volume was deleted, restore it from a backup.",
	}
}

func (s State) ticketSatisfied(node string) []belay.Blocker {
	tickets := s.ticketsOn(node)
	if slices.ContainsFunc(tickets, func(t Ticket) bool { return t.Satisfied }) {
		return nil
	}
	blocker := belay.Blocker{
		Reason: ReasonTicketUnsatisfied, Object: s.ticketsRef(),
		Message: fmt.Sprintf("Node %s has no CSI ticket.", node),
		Remedy:  "Check that the node has a VolumeAttachment for the volume, and read its attachError.",
	}
	if len(tickets) > 0 {
		blocker.Message, blocker.Remedy = fmt.Sprintf("The CSI ticket of node %s is not satisfied.", node), remedyWait
		if why := tickets[0].Why; why != "" {
			blocker.Message += fmt.Sprintf(" Longhorn says %q.", why)
		}
	}
	return []belay.Blocker{blocker}
}

func (s State) ticketsRemain(unwanted func(Ticket) bool) []belay.Blocker {
	var blockers []belay.Blocker
	for _, t := range s.Tickets {
		if !t.isCSI() || !unwanted(t) {
			continue
		}
		blocker := belay.Blocker{
			Reason: ReasonTicketRemains, Object: s.ticketsRef(),
			Message: fmt.Sprintf("Node %s still has CSI ticket %s.", t.Node, t.ID),
			Remedy:  "It goes with the VolumeAttachment of that name. If there is none, the ticket is orphaned, and `kubectl belay sweep --repair` removes it.",
		}
		if s.Presence == NoSuchVolume {
			blocker.Remedy = "The volume has gone, and garbage collection removes its tickets. If it lasts, check Longhorn's managers."
		}
		if t.Withdrawn {
			blocker.Message, blocker.Remedy = fmt.Sprintf("CSI ticket %s was withdrawn, but is still in the status.", t.ID), remedyWait
		}
		blockers = append(blockers, blocker)
	}
	return blockers
}

func (s State) migrationFields() []belay.Blocker {
	if !s.Migrating() {
		return nil
	}
	return []belay.Blocker{{
		Reason: ReasonMigrating, Object: s.Ref(),
		Message: fmt.Sprintf("The volume is migrating: migrationNodeID is %q and currentMigrationNodeID is %q.", s.MigrationNode, s.CurrentMigrationNode),
		Remedy:  "Longhorn ends the migration once one CSI ticket is left. Do not clear the fields: with two tickets it starts again.",
	}}
}

func (s State) attachedTo(node string) []belay.Blocker {
	if s.Node == node && s.CurrentNode == node && s.Phase == "attached" {
		return nil
	}
	return []belay.Blocker{{
		Reason: ReasonNotAttached, Object: s.Ref(),
		Message: fmt.Sprintf("The volume is not attached to node %s: %s.", node, s.position()), Remedy: remedyWait,
	}}
}

func (s State) position() string {
	return fmt.Sprintf("its state is %q, nodeID %q and currentNodeID %q", s.Phase, s.Node, s.CurrentNode)
}

// engineOn returns the active engine on the node, or anywhere if that is empty.
func (s State) engineOn(node string) (Engine, bool) {
	for _, e := range s.Engines {
		if e.Active && !e.Deleting && (node == "" || e.Node == node || e.Node == "") {
			return e, true
		}
	}
	return Engine{}, false
}

// leftovers returns the engines, frontends and replicas that do not serve the node.
func (s State) leftovers(node string) []belay.Blocker {
	var blockers []belay.Blocker
	kept, found := s.engineOn(s.engineNodeFor(node))
	for _, e := range s.Engines {
		if !found || e.Name != kept.Name {
			blockers = append(blockers, s.engineRemains(e))
		}
	}
	device, _ := s.frontendOn(node)
	blockers = append(blockers, s.frontendsRemain(func(f Frontend) bool { return f.Name != device.Name })...)
	for _, r := range s.Replicas {
		if !r.Active || r.Engine != kept.Name || r.MigrationEngine != "" {
			blockers = append(blockers, belay.Blocker{
				Reason: ReasonReplicaRemains, Object: lh.Replicas.Ref(s.Namespace, r.Name),
				Message: fmt.Sprintf("The replica on node %s is inactive, or is tied to an engine that is to go.", r.Node),
				Remedy:  "Wait for Longhorn. Do not delete it: a migration's replicas share their data with the live ones.",
			})
		}
	}
	return blockers
}

func (s State) engineRemains(e Engine) belay.Blocker {
	state := "still exists"
	if e.Deleting {
		state = "is still being deleted"
	}
	return belay.Blocker{
		Reason: ReasonEngineRemains, Object: lh.Engines.Ref(s.Namespace, e.Name),
		Message: fmt.Sprintf("The engine on node %q %s.", e.Node, state),
		Remedy:  "Wait for Longhorn. On a dead node it goes once the node is not Ready. Do not strip its finalizer: the process would stay.",
	}
}

func (s State) serving(node string) []belay.Blocker {
	home := s.engineNodeFor(node)
	e, found := s.engineOn(home)
	message := fmt.Sprintf("No active engine is on node %s.", home)
	if found && e.Node == home {
		if e.Phase == "running" && (s.Robustness == "healthy" || s.Robustness == "degraded") {
			return s.frontendServes(node, e)
		}
		message = fmt.Sprintf("The engine on node %s is %q, and the volume's robustness is %q.", home, e.Phase, s.Robustness)
	}
	return []belay.Blocker{{Reason: ReasonNotServing, Object: s.Ref(), Message: message, Remedy: remedyHealth}}
}
