package longhorn

import (
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// Diagnose returns what is wrong with the volume, wherever it should be. A
// healthy volume has nothing, attached or not, and neither has a migration whose
// tickets are both satisfied.
func (s State) Diagnose() []belay.Blocker {
	switch s.Presence {
	case NotInstalled:
		return nil
	case NoSuchVolume:
		return []belay.Blocker{s.missing()}
	}
	var unsatisfied []belay.Blocker
	for _, node := range s.Published() {
		unsatisfied = append(unsatisfied, s.ticketSatisfied(node)...)
	}
	// Longhorn's controllers take and drop their own tickets. One that came
	// through its API has no owner, and stays until someone asks to detach.
	foreign := s.foreignTickets(func(t Ticket) bool { return t.Type == "longhorn-api" || len(unsatisfied) > 0 })
	return slices.Concat(s.managersDown(), s.extraEngines(), s.stuckMigration(), foreign, unsatisfied, s.unhealthy(), s.Rebuilds())
}

func (s State) foreignTickets(matters func(Ticket) bool) []belay.Blocker {
	var blockers []belay.Blocker
	for _, t := range s.Tickets {
		if t.Withdrawn || !s.isForeign(t) || !matters(t) {
			continue
		}
		mode := ""
		if t.FrontendDisabled {
			mode = " in maintenance mode, where no workload can attach"
		}
		blockers = append(blockers, belay.Blocker{
			Reason: ReasonForeignTicket, Object: s.ticketsRef(),
			Message: fmt.Sprintf("Ticket %q, of type %q, asks for the volume on node %s%s.", t.ID, t.Type, t.Node, mode),
			Remedy:  "Let its work finish or, if its client has died, detach it in Longhorn. belay never removes it: real maintenance looks the same.",
		})
	}
	return blockers
}

func (s State) activeEngines() []Engine {
	return slices.DeleteFunc(slices.Clone(s.Engines), func(e Engine) bool { return !e.Active || e.Deleting })
}

// extraEngines tells two active engines from the two engines of a migration.
func (s State) extraEngines() []belay.Blocker {
	active := s.activeEngines()
	if len(active) < 2 || s.Switchover != "" {
		return nil
	}
	home := s.engineNodeFor(s.CurrentNode)
	extra := slices.DeleteFunc(slices.Clone(active), func(e Engine) bool { return e.Node == home })
	if len(extra) == 0 {
		extra = active
	}
	blockers := make([]belay.Blocker, len(extra))
	for i, e := range extra {
		blockers[i] = belay.Blocker{
			Reason: ReasonTwoActiveEngines, Object: lh.Engines.Ref(s.Namespace, e.Name),
			Message: fmt.Sprintf("%d engines are active. This one is on node %q, and the volume's should be on %q.", len(active), e.Node, home),
			Remedy:  fmt.Sprintf("Run `kubectl belay repair extra-engine volume/%s`, which checks that nothing uses it.", s.Name),
		}
	}
	return blockers
}

func (s State) stuckMigration() []belay.Blocker {
	twice := !s.Shared && len(s.Published()) > 1
	switch {
	case s.CurrentMigrationNode != "" && s.MigrationNode == "" && len(s.Tickets) == 0:
		return []belay.Blocker{{
			Reason: ReasonMigrationLeftover, Object: s.Ref(),
			Message: fmt.Sprintf("The volume has no tickets, but its currentMigrationNodeID is %q.", s.CurrentMigrationNode),
			Remedy:  fmt.Sprintf("If it lasts, run `kubectl belay repair leftover-migration volume/%s`. Leave the finalizers alone.", s.Name),
		}}
	case (s.Migrating() || twice) && len(s.Tickets) > 0 && (s.Node == "" || s.Robustness == "faulted" || s.Robustness == "unknown"):
		return []belay.Blocker{{
			Reason: ReasonMigrationStalled, Object: s.Ref(),
			Message: fmt.Sprintf("No engine serves the volume, and its migration cannot end: %s, with CSI tickets on %v.", s.position(), s.Published()),
			Remedy: "Abort the VM's migration, or stop the VM; either launcher may hold the guest, so leave both. " +
				fmt.Sprintf("Once one side is left, run `kubectl belay repair stalled-migration volume/%s --keep NODE`.", s.Name),
		}}
	}
	return nil
}

func (s State) unhealthy() []belay.Blocker {
	var blockers []belay.Blocker
	if s.Robustness == "faulted" || s.Phase == "attached" && s.Robustness == "unknown" {
		blockers = append(blockers, belay.Blocker{
			Reason: ReasonNotServing, Object: s.Ref(),
			Message: fmt.Sprintf("The volume's robustness is %q.", s.Robustness), Remedy: remedyHealth,
		})
	}
	for _, e := range s.Engines {
		if e.Deleting {
			blockers = append(blockers, s.engineRemains(e))
		}
	}
	return blockers
}
