package longhorn

import (
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/volume"
)

// repair is what a repair decided: one write, or blockers, or neither when done.
type repair struct {
	removeTicket, unlock   string // the node
	clearSpec, clearStatus bool
	deleteEngine           *Engine
	blockers               []belay.Blocker
}

func (r repair) writes() bool {
	return r.removeTicket != "" || r.unlock != "" || r.clearSpec || r.clearStatus || r.deleteEngine != nil
}

// decider is one repair's rule, for a Longhorn volume that has no lock.
type decider func(volume.Report, State) repair

func (decide decider) on(r volume.Report) repair {
	state, isLonghorn := r.Backend.(State)
	if !isLonghorn || state.Presence != Present {
		return repair{blockers: append(r.ClaimBlockers(), belay.Blocker{
			Reason: ReasonRepairRefused, Object: kube.Claims.Ref(r.Claim.Namespace, r.Claim.Name),
			Message: "The claim does not lead to a Longhorn volume.", Remedy: "Check the claim's name and its driver.",
		})}
	}
	for _, a := range r.Attachments {
		if a.Locked {
			return repair{unlock: a.Node}
		}
	}
	return decide(r, state)
}

func (s State) refuse(why, remedy string, causes ...belay.Blocker) repair {
	refusal := belay.Blocker{Reason: ReasonRepairRefused, Object: s.Ref(), Message: why, Remedy: remedy}
	return repair{blockers: append([]belay.Blocker{refusal}, causes...)}
}

func keepOnly(r volume.Report, s State, survivor string) repair {
	kept, _ := r.On(survivor)
	if s.Shared {
		return s.refuse("The volume is shared over NFS, and does not migrate.", "Stop the workloads that should not use it.")
	}
	if len(kept.Pods) == 0 || kept.Leaving || !kept.NodeReady || kept.Fenced || kept.Deleting() || !s.HasTicket(survivor) {
		return s.refuse(fmt.Sprintf("Node %s cannot keep the volume: it must be Ready, and have a pod that stays and a CSI ticket.", survivor),
			"Name the node where the workload is to run.")
	}
	var waiting []belay.Blocker
	var orphans []string
	for _, a := range r.Attachments {
		switch orphaned := a.Object == nil && slices.Contains(s.Published(), a.Node); {
		case a.Node == survivor:
		case orphaned && a.Unused():
			orphans = append(orphans, a.Node)
		case orphaned || len(a.Blockers()) > 0:
			waiting = append(waiting, r.BlockersOn(a.Node)...)
			waiting = append(waiting, a.Blockers()...)
		}
	}
	if len(waiting) > 0 {
		return repair{blockers: slices.Compact(waiting)}
	}
	for _, node := range orphans {
		if heirs := s.HandsOverTo(node); len(heirs) == 0 || slices.Equal(heirs, []string{survivor}) {
			return repair{removeTicket: node}
		}
	}
	// With a second ticket, or while attached, Longhorn would only start again.
	if s.MigrationNode != "" && s.Node == "" && s.Phase == "detached" && len(s.Tickets) == 1 {
		return repair{clearSpec: true}
	}
	return repair{blockers: s.AttachedOnlyTo(survivor)}
}

func clearMigration(r volume.Report, s State) repair {
	if !s.Migrating() {
		return repair{blockers: s.NoMigration()}
	}
	const remedy = "This repair is for a volume that nothing uses. Stop its workload first, or repair it as a stalled migration."
	for _, user := range r.Users {
		if !user.Stopped {
			return s.refuse(fmt.Sprintf("%s uses the volume.", user.Pod), remedy)
		}
	}
	for _, a := range r.Attachments {
		if a.Object != nil || a.InUse && !a.Fenced {
			return s.refuse(fmt.Sprintf("The volume has not left node %s.", a.Node), remedy, a.Blockers()...)
		}
	}
	if len(s.Tickets) > 0 {
		return s.refuse(fmt.Sprintf("The volume has ticket %q.", s.Tickets[0].ID), remedy)
	}
	if s.MigrationNode != "" {
		// Longhorn rolls that back by itself, as no ticket asks for it.
		return repair{blockers: s.NoMigration()}
	}
	return repair{clearStatus: true}
}

func removeExtraEngine(r volume.Report, s State) repair {
	active := s.activeEngines()
	if len(active) < 2 {
		var going []belay.Blocker
		for _, e := range s.Engines {
			if e.Active && e.Deleting {
				going = append(going, s.engineRemains(e))
			}
		}
		return repair{blockers: s.withManagers(going)}
	}
	const remedy = "Stop the workload, or find out by hand which engine serves it."
	if s.Switchover != "" {
		return s.refuse(fmt.Sprintf("Longhorn is moving the engine: switchoverState is %q.", s.Switchover), remedyWait)
	}
	kept, extra, home := active[0], active[1], s.engineNodeFor(s.CurrentNode)
	if kept.Node != home {
		kept, extra = extra, kept
	}
	if len(active) > 2 || home == "" || kept.Node != home || extra.Node == home {
		return s.refuse(fmt.Sprintf("The node that should have the engine, %q, does not tell one extra engine from the one to keep.", home), remedy)
	}
	// With two active engines, Longhorn may give either's node as the engine's.
	if s.backsAFrontend(extra) {
		return s.refuse(fmt.Sprintf("Engine %s seems to be the extra one, but a frontend uses it.", extra.Name), remedy)
	}
	if !slices.ContainsFunc(s.Replicas, func(r Replica) bool { return r.Engine == kept.Name && !r.Deleting }) {
		return s.refuse(fmt.Sprintf("No replica belongs to engine %s, which would be kept.", kept.Name), remedy)
	}
	if extra.Node == "" {
		if extra.Phase != "stopped" {
			return s.refuse(fmt.Sprintf("Engine %s names no node, but is %q.", extra.Name, extra.Phase), remedy)
		}
		return repair{deleteEngine: &extra}
	}
	a, _ := r.On(extra.Node)
	asked := s.Node == extra.Node || slices.ContainsFunc(s.Tickets, func(t Ticket) bool { return t.Node == extra.Node })
	if asked || a.Object != nil || !a.Unused() {
		return s.refuse(fmt.Sprintf("Engine %s is the extra one, but the volume may be in use on its node, %s.", extra.Name, extra.Node),
			"Release that node first. If the guest runs there, stop it.", a.Blockers()...)
	}
	return repair{deleteEngine: &extra}
}
