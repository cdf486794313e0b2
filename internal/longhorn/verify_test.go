package longhorn_test

import (
	"slices"
	"testing"

	"github.com/belay-k8s/belay"
	. "github.com/belay-k8s/belay/internal/longhorn" //nolint:revive // The tables name many reasons.
	"github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

type reasons = []belay.Reason

func want(t *testing.T, what string, blockers []belay.Blocker, reasons ...belay.Reason) {
	t.Helper()
	if got := volumetest.Reasons(blockers); !slices.Equal(got, reasons) {
		t.Errorf("%s: got %v, want %v", what, blockers, reasons)
	}
}

func csi(node string) Ticket {
	return Ticket{ID: TicketID("vol", node), Type: TicketCSI, Node: node, Satisfied: true}
}

func attached() State {
	return State{
		Namespace: DefaultNamespace, Name: "vol", Phase: "attached", Robustness: "healthy", Node: "a", CurrentNode: "a", Owner: "a",
		Tickets:  []Ticket{csi("a")},
		Engines:  []Engine{{Name: "e-0", Node: "a", Active: true, Phase: "running"}},
		Replicas: []Replica{{Name: "r-0", Node: "a", Engine: "e-0", Active: true}},
	}
}

func migrating(s *State) {
	s.MigrationNode, s.CurrentMigrationNode = "b", "b"
	s.Tickets = append(s.Tickets, csi("b"))
	s.Engines = append(s.Engines, Engine{Name: "e-1", Node: "b", Phase: "running"})
	s.Replicas = append(s.Replicas, Replica{Name: "r-1", Node: "a", Engine: "e-1"})
}

func TestEachClauseOfARollbackCounts(t *testing.T) {
	for name, test := range map[string]struct {
		edit              func(*State)
		only, noMigration reasons
	}{
		"rolled back":        {edit: func(*State) {}},
		"degraded":           {edit: func(s *State) { s.Robustness = "degraded" }},
		"rebuilding":         {edit: func(s *State) { s.Replicas[0].Rebuilding = true }},
		"a backup's ticket":  {edit: func(s *State) { s.Tickets = append(s.Tickets, Ticket{ID: "b", Type: "backup-controller", Node: "b"}) }},
		"idle manager down":  {edit: func(s *State) { s.ManagersDown = map[string]string{"a": "it has no pod"} }},
		"not installed":      {edit: func(s *State) { *s = State{Presence: NotInstalled} }},
		"no volume":          {edit: func(s *State) { *s = State{Presence: NoSuchVolume} }, only: reasons{ReasonVolumeMissing}},
		"1: no ticket":       {edit: func(s *State) { s.Tickets = nil }, only: reasons{ReasonTicketUnsatisfied}},
		"1: unsatisfied":     {edit: func(s *State) { s.Tickets[0].Satisfied = false }, only: reasons{ReasonTicketUnsatisfied}},
		"1: target's ticket": {edit: func(s *State) { s.Tickets = append(s.Tickets, csi("b")) }, only: reasons{ReasonTicketRemains}},
		"1: status only": {
			edit: func(s *State) { s.Tickets = append(s.Tickets, Ticket{ID: csi("b").ID, Withdrawn: true}) },
			only: reasons{ReasonTicketRemains},
		},
		"2: spec":      {func(s *State) { s.MigrationNode = "b" }, reasons{ReasonMigrating}, reasons{ReasonMigrating}},
		"2: status":    {func(s *State) { s.CurrentMigrationNode = "b" }, reasons{ReasonMigrating}, reasons{ReasonMigrating}},
		"3: status":    {edit: func(s *State) { s.CurrentNode = "b" }, only: reasons{ReasonNotAttached}},
		"3: spec":      {edit: func(s *State) { s.Node = "" }, only: reasons{ReasonNotAttached}},
		"3: detaching": {edit: func(s *State) { s.Phase = "detaching" }, only: reasons{ReasonNotAttached}},
		"4: terminating engine": {
			func(s *State) { s.Engines = append(s.Engines, Engine{Name: "e-1", Node: "b", Deleting: true}) },
			reasons{ReasonEngineRemains}, reasons{ReasonEngineRemains},
		},
		"5: inactive":         {func(s *State) { s.Replicas[0].Active = false }, reasons{ReasonReplicaRemains}, reasons{ReasonReplicaRemains}},
		"5: another engine's": {func(s *State) { s.Replicas[0].Engine = "e-1" }, reasons{ReasonReplicaRemains}, reasons{ReasonReplicaRemains}},
		"5: v2 data engine":   {func(s *State) { s.Replicas[0].MigrationEngine = "e-1" }, reasons{ReasonReplicaRemains}, reasons{ReasonReplicaRemains}},
		"6: dead source":      {edit: func(s *State) { s.Engines[0].Phase = "unknown" }, only: reasons{ReasonNotServing}},
		"6: faulted":          {edit: func(s *State) { s.Robustness = "faulted" }, only: reasons{ReasonNotServing}},
		"the owner is down": {
			func(s *State) { s.MigrationNode, s.ManagersDown = "b", map[string]string{"a": "it has no pod"} },
			reasons{ReasonManagerDown, ReasonMigrating}, reasons{ReasonManagerDown, ReasonMigrating},
		},
		"a bystander is down": {
			func(s *State) { s.MigrationNode, s.ManagersDown = "b", map[string]string{"c": "it has no pod"} },
			reasons{ReasonMigrating}, reasons{ReasonMigrating},
		},
		"shared over NFS": {edit: func(s *State) { s.Shared, s.Tickets = true, append(s.Tickets, csi("b")) }},
	} {
		s := attached()
		test.edit(&s)
		want(t, name+": AttachedOnlyTo", s.AttachedOnlyTo("a"), test.only...)
		want(t, name+": NoMigration", s.NoMigration(), test.noMigration...)
	}
}

func TestAConfirmedMigrationIsNoRollback(t *testing.T) {
	if blockers := attached().AttachedOnlyTo("b"); len(blockers) == 0 {
		t.Error("a volume on node a passed as attached to node b")
	}
}

func TestEffectOfRemovingATicket(t *testing.T) {
	for name, test := range map[string]struct {
		edit func(*State)
		node string
		want Effect
	}{
		"the target's":                     {migrating, "b", RollBack},
		"the source's":                     {migrating, "a", Commit},
		"the only one":                     {func(*State) {}, "a", Detach},
		"the source's, before the start":   {func(s *State) { s.Tickets = append(s.Tickets, csi("b")) }, "a", Commit},
		"the source's, during a rollback":  {func(s *State) { migrating(s); s.Tickets = s.Tickets[:1] }, "a", Commit},
		"the target's, the source's gone":  {func(s *State) { migrating(s); s.Tickets = s.Tickets[1:] }, "b", Detach},
		"the target's, once confirmed":     {func(s *State) { s.Node, s.Tickets = "b", []Ticket{csi("b")} }, "b", Detach},
		"one of two, with the volume down": {func(s *State) { migrating(s); s.Node, s.CurrentNode = "", "" }, "b", Detach},
		"one client's of an NFS volume":    {func(s *State) { s.Shared, s.Tickets = true, append(s.Tickets, csi("b")) }, "b", Detach},
	} {
		s := attached()
		test.edit(&s)
		if got := s.EffectOfRemoving(test.node); got != test.want {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
		for _, intent := range []Effect{RollBack, Detach, Commit} {
			actions, blockers := s.PlanRemoval(test.node, intent)
			if allowed := intent >= test.want; allowed != (len(actions) == 1) || allowed != (len(blockers) == 0) {
				t.Errorf("%s, meaning to %v: got %v and %v", name, intent, actions, blockers)
			}
		}
	}
}

func TestOnlyTheDriversOwnTicketIsRemoved(t *testing.T) {
	s := attached()
	s.Tickets = append(s.Tickets, Ticket{ID: "csi-by-another-client", Type: TicketCSI, Node: "b"})
	actions, blockers := s.PlanRemoval("b", Commit)
	want(t, "PlanRemoval", blockers, ReasonForeignTicket)
	if len(actions) > 0 || !slices.Equal(s.Published(), []string{"a"}) || s.EffectOfRemoving("a") != Commit {
		t.Errorf("got actions %v, published %v, and %v for the source", actions, s.Published(), s.EffectOfRemoving("a"))
	}
}

func TestDetached(t *testing.T) {
	s := attached()
	migrating(&s)
	want(t, "the source", s.Detached("a"), ReasonTicketRemains, ReasonStillAttached, ReasonEngineRemains)
	want(t, "the target", s.Detached("b"), ReasonTicketRemains, ReasonMigrating, ReasonEngineRemains)
	want(t, "a third node", s.Detached("c"))

	s = attached()
	s.Tickets = []Ticket{{ID: "backup-1", Type: "backup-controller", Node: "a"}}
	want(t, "attached for a backup", s.Detached("a"))
	s.Tickets = append(s.Tickets, Ticket{ID: csi("a").ID, Withdrawn: true})
	want(t, "with a ticket in the status", s.Detached("a"), ReasonTicketRemains)
}

func TestDiagnose(t *testing.T) {
	for name, test := range map[string]struct {
		edit func(*State)
		want reasons
	}{
		"attached":           {func(*State) {}, nil},
		"detached":           {func(s *State) { *s = State{Phase: "detached", Robustness: "unknown"} }, nil},
		"migrating":          {migrating, nil},
		"two active engines": {func(s *State) { migrating(s); s.Engines[1].Active = true }, reasons{ReasonTwoActiveEngines}},
		"source dead":        {func(s *State) { migrating(s); s.Robustness = "unknown" }, reasons{ReasonMigrationStalled, ReasonNotServing}},
		"leftover field":     {func(s *State) { *s = State{CurrentMigrationNode: "b"} }, reasons{ReasonMigrationLeftover}},
		"rebuilding":         {func(s *State) { s.Replicas[0].Rebuilding = true }, reasons{ReasonRebuilding}},
		"owner down":         {func(s *State) { s.ManagersDown = map[string]string{"a": "it has no pod"} }, reasons{ReasonManagerDown}},
		"maintenance":        {func(s *State) { s.Tickets = []Ticket{{ID: "ui", Type: "longhorn-api", Node: "a"}} }, reasons{ReasonForeignTicket}},
		"a harmless backup":  {func(s *State) { s.Tickets = append(s.Tickets, Ticket{ID: "b", Type: "backup-controller", Node: "a"}) }, nil},
		"a restore in the way": {
			func(s *State) {
				s.Tickets[0].Satisfied = false
				s.Tickets = append(s.Tickets, Ticket{ID: "r", Type: "volume-restore-controller", Node: "b"})
			},
			reasons{ReasonForeignTicket, ReasonTicketUnsatisfied},
		},
	} {
		s := attached()
		test.edit(&s)
		want(t, name, s.Diagnose(), test.want...)
	}
}
