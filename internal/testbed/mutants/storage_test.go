package mutants_test

var storageGuards = []mutant{
	{
		guard: "storage: a believed power source goes first",
		file:  "fencing/failover/storage_admit.go",
		old:   "r.err == nil && p.PowerOff || r.err != nil && !r.lost", new: "r.err != nil && !r.lost",
		pkg: failoverUnit, run: "TestAStorageFenceBegins",
	},
	{
		guard: "storage: no fence begins on a node that is back",
		file:  "fencing/failover/storage.go",
		old:   " && w.Outage == s.outage && !abortAsked(s.node)", new: "",
		pkg: failoverUnit, run: "TestAStorageFenceIsTended",
	},
	{
		guard: "storage: survivors that may disagree are not mixed",
		file:  "internal/longhorn/fence_decide.go",
		old:   "agreed := len(kept) == 1 ||", new: "agreed := len(kept) > 0 ||",
		pkg: "internal/longhorn", run: "TestSimulationOfAFence",
	},
	{
		guard: "storage: the cut-off replica is disowned",
		file:  "internal/longhorn/fence_decide.go",
		old:   "case stray >= 0:", new: "case false:",
		pkg: "internal/longhorn", run: "TestSimulationOfAFence",
	},
	{
		guard: "fencing: the tickets are read again before an instance manager goes",
		file:  "fencing/failover/act.go",
		old:   "len(tickets)+len(now.remains.handovers) > 0", new: "len(tickets) < 0",
		pkg: failoverE2E, run: "TestTheTicketsAreReadJustBefore",
	},
}
