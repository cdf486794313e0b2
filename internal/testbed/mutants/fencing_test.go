package mutants_test

const (
	failoverUnit = "fencing/failover"
	failoverE2E  = "internal/testbed/e2e/failover"
)

var fencingGuards = []mutant{
	{
		guard: "fencing: a release takes evidence",
		file:  "fencing/failover/observe.go",
		old:   "\tc.memory.place(c.policy, &s, target)", new: "\ts.evidence = cmp.Or(s.evidence, &fencing.Evidence{Strength: fencing.Attested})\n\tc.memory.place(c.policy, &s, target)",
		pkg: failoverUnit, run: "ExampleController_Step",
	},
	{
		guard: "fencing: only a stopped state is evidence",
		file:  "fencing/failover/fence.go",
		old:   "case !r.stopped():", new: "case r.err != nil || r.State == fencing.Running || r.State == fencing.Unknown:",
		pkg: failoverUnit, run: "TestReadings",
	},
	{
		guard: "fencing: a failed reading is unknown",
		file:  "fencing/failover/belief.go",
		old:   "return r.err == nil && evidence.Stopped(r.State)", new: "return evidence.Stopped(r.State)",
		pkg: failoverUnit, run: "TestReadings",
	},
	{
		guard: "fencing: an off counts only from a source that read on",
		file:  "fencing/failover/belief.go",
		old:   "case source.ReadOn == r.device():", new: "case true:",
		pkg: failoverUnit, run: "TestOnlyABelievedOffIsEvidence",
	},
	{
		guard: "fencing: an off is read twice",
		file:  "fencing/failover/fence.go",
		old:   "case found && !s.readings[stopped].confirmed:", new: "case false:",
		pkg: failoverUnit, run: "TestOnlyABelievedOffIsEvidence",
	},
	{
		guard: "fencing: a source that was caught wrong is distrusted",
		file:  "fencing/failover/belief.go",
		old:   "if s.beliefs.BootID != \"\" {", new: "if false {",
		pkg: failoverUnit, run: "TestAnOffThatANodeOutlives",
	},
	{
		guard: "fencing: a dissent outlasts its source",
		file:  "fencing/failover/belief.go",
		old:   "if s.contradictedBy(r) >= 0 && (", new: "if false && (",
		pkg: failoverUnit, run: "TestADissentOutlastsItsSource",
	},
	{
		guard: "fencing: the grace starts again when a fencer comes back",
		file:  "fencing/failover/memory_power.go",
		old:   "r.calm = time.Time{}", new: "_ = r.calm",
		pkg: failoverUnit, run: "TestTheGraceStartsAgainWhenAFencerComesBack",
	},
	{
		guard: "fencing: no token overrides the abort annotation",
		file:  "fencing/failover/guards.go",
		old:   "if abortAsked(s.node) {", new: "if false {",
		pkg: failoverUnit, run: "TestGuards",
	},
	{
		guard: "fencing: a power-off ends on a sign of life",
		file:  "fencing/failover/power.go",
		old:   "return a.recheck(ctx, w.verb)", new: "return nil",
		pkg: failoverE2E, run: "TestACallHas",
	},
	{
		guard: "fencing: assumed evidence counts only on request",
		file:  "internal/evidence/store.go",
		old:   "if r.Strength == Assumed && !s.opts.AllowAssumed {", new: "if false {",
		pkg: "internal/evidence", run: "TestWhatCountsAsEvidence",
	},
	{
		guard: "fencing: a second heartbeat vetoes evidence",
		file:  "internal/evidence/store.go",
		old:   "return beat != pulse.Silent", new: "return beat != pulse.Silent && false",
		pkg: "internal/evidence", run: "TestWhatCountsAsEvidence",
	},
	{
		guard: "fencing: a sign of life voids evidence",
		file:  "internal/evidence/record.go",
		old:   "return now == r.liveness", new: "return now.NodeUID == r.NodeUID",
		pkg: "internal/evidence", run: "TestSignsOfLife",
	},
	{
		guard: "fencing: a reading older than a sign of life is not stored",
		file:  "internal/evidence/store.go",
		old:   "if !r.notVoided(now) {", new: "if false {",
		pkg: "internal/evidence", run: "TestRefusedEvidence",
	},
	{
		guard: "fencing: evidence waits for a late Lease",
		file:  "internal/evidence/store.go",
		old:   "if !now.lateFor(stored) && ", new: "if false && ",
		pkg: "internal/evidence", run: "TestEvidenceWaitsForALateLease",
	},
	{
		guard: "fencing: evidence covers nothing younger",
		file:  "fencing/evidence.go",
		old:   "e != nil && !created.After(e.Time)", new: "e != nil",
		pkg: "fencing", run: "TestCovers",
	},
	{
		guard: "fencing: an attestation ends with the Lease that holds its name",
		file:  "internal/evidence/attest.go",
		old:   "\t\tr.LeaseUID = now.lease.UID\n", new: "",
		pkg: failoverE2E, run: "TestF29",
	},
	{
		guard: "fencing: a Ready node cannot be attested",
		file:  "internal/evidence/attest.go",
		old:   "case kube.NodeReady(now.node):", new: "case kube.NodeReady(nil):",
		pkg: "internal/evidence", run: "TestRefusedEvidence",
	},
	{
		guard: "fencing: the evidence is read again before force",
		file:  "fencing/failover/act.go",
		old:   "if err == nil && evidence == nil {", new: "if evidence == nil && false {",
		pkg: failoverE2E, run: "TestTheNodeComesBack/after_the_workloads_are_noted",
	},
	{
		guard: "fencing: the node is read again before a power-off",
		file:  "fencing/failover/act.go",
		old:   "case v == commitToken || v == powerOff || v == beginFence:", new: "case v == commitToken || v == beginFence:",
		pkg: failoverE2E, run: "TestTheNodeComesBack/after_the_fencer",
	},
	{
		guard: "fencing: no force on a pod that is younger than the evidence",
		file:  "fencing/failover/pods.go",
		old:   "case !s.evidence.Covers(pod.CreationTimestamp.Time):", new: "case false:",
		pkg: failoverUnit, run: "TestRelease",
	},
	{
		guard: "fencing: the taint goes with its evidence",
		file:  "fencing/failover/fence.go",
		old:   "if p.liftTaintEarly(s) {", new: "if false {",
		pkg: failoverUnit, run: "TestReadings",
	},
	{
		guard: "fencing: the instance manager outlasts the tickets",
		file:  "fencing/failover/release.go",
		old:   "if len(tickets) == 0 && !slices", new: "if !slices",
		pkg: failoverUnit, run: "TestRelease",
	},
	{
		guard: "fencing: the instance manager outlasts a handover",
		file:  "fencing/failover/release.go",
		old:   "if len(s.remains.handovers) > 0 {", new: "if false {",
		pkg: failoverUnit, run: "TestRelease",
	},
	{
		guard: "fencing: no power-off unless configured",
		file:  "fencing/failover/escalate.go",
		old:   "powers := pol.PowerOff && len(usable) > 0", new: "powers := len(usable) > 0",
		pkg: failoverUnit, run: "TestGuards",
	},
	{
		guard: "fencing: no power-off in a storm",
		file:  "fencing/failover/guards.go",
		old:   "return healthy*100 >= all*p.MinHealthyPercent", new: "return true",
		pkg: failoverUnit, run: "TestSimulation",
	},
	{
		guard: "fencing: a silent peer is not healthy",
		file:  "fencing/failover/memory.go",
		old:   "= renews && kube.NodeReady(node)", new: "= (renews || true) && kube.NodeReady(node)",
		pkg: failoverUnit, run: "TestSimulation",
	},
	{
		guard: "fencing: no power-off within the grace period",
		file:  "fencing/failover/guards.go",
		old:   "min(s.unreadyFor, s.calmFor) < p.UnreadyGrace || ", new: "",
		pkg: failoverUnit, run: "TestGuards",
	},
	{
		guard: "fencing: no power-off below quorum",
		file:  "fencing/failover/guards.go",
		old:   "\tout.guardQuorum(s)\n", new: "",
		pkg: failoverUnit, run: "TestSimulation",
	},
	{
		guard: "fencing: no power-off of our own node",
		file:  "fencing/failover/guards.go",
		old:   "if s.name == p.Self {", new: "if false {",
		pkg: failoverUnit, run: "TestSimulation",
	},
	{
		guard: "fencing: no power-off in maintenance",
		file:  "fencing/failover/guards.go",
		old:   "why := p.excluded(s.node); why != \"\"", new: "why := p.excluded(s.node); false",
		pkg: failoverUnit, run: "TestGuards",
	},
	{
		guard: "fencing: no power-off without the lock",
		file:  "fencing/failover/escalate.go",
		old:   "\tp.add(write{verb: takeLocks})\n", new: "",
		pkg: failoverUnit, run: "TestSimulation",
	},
	{
		guard: "fencing: no power-off once called off",
		file:  "fencing/failover/escalate.go",
		old:   "s.token.State == cancellation.Cancelled {", new: "false {",
		pkg: failoverUnit, run: "TestGuards",
	},
	{
		guard: "fencing: only our own taint is lifted",
		file:  "fencing/failover/snapshot.go",
		old:   " && t.Value == ourTaint.Value }", new: " }",
		pkg: failoverUnit, run: "TestReturn",
	},
}
