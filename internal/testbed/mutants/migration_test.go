package mutants_test

const migrationE2E = "internal/testbed/e2e/migration"

var migrationGuards = []mutant{
	{
		guard: "migration: a barred target is stopped only while the policy is in force",
		file:  "cancellation/migration/bar.go",
		old:   "} else if s.barWorks && s.ending() {", new: "} else if s.wantsBar() && s.ending() {",
		pkg: "cancellation/migration", run: "TestWhatTheBarAllows",
	},
	{
		guard: "migration: the policy is held before the deletion",
		file:  "cancellation/migration/bar.go",
		old:   "!stopping || p.opts.DryRun)", new: "true)",
		pkg: "cancellation/migration", run: "TestThePolicyIsHeldUntilTheTargetHasStopped",
	},
	{
		guard: "migration: the policy is probed just before the deletion",
		file:  "cancellation/migration/bar.go",
		old:   "refusal == nil && policy.Bars(", new: "refusal == nil || policy.Bars(",
		pkg: "cancellation/migration", run: "TestThePolicyIsHeldUntilTheTargetHasStopped",
	},
	{
		guard: "migration: a hold counts only beside the pin",
		file:  "internal/policy/bar.go",
		old:   "if !slices.Contains(finalizers, Pin) {", new: "if len(finalizers) == 0 {",
		pkg: "cancellation/migration", run: "TestADeletionThatFoundNoFinalizerHarmsNoGuest",
	},
	{
		guard: "migration: no bar where it would start the recovery Job",
		file:  "internal/guest/pods.go",
		old:   "!separate(m.state()) && ", new: "",
		pkg: "cancellation/migration", run: "TestWhatTheBarAllows",
	},
	{
		guard: "migration: a token that time cancelled aborts nothing during an upgrade",
		file:  "cancellation/migration/plan.go",
		old:   "if s.spared(at) {", new: "if false {",
		pkg: "cancellation/migration", run: "TestTimeAbortsNothingOnANodeThatIsBeingUpgraded",
	},
	{
		guard: "migration: no lapse during an upgrade",
		file:  "cancellation/migration/health.go",
		old:   "case s.upgrading():", new: "case false:",
		pkg: "cancellation/migration", run: "TestALapse",
	},
	{
		guard: "migration: the target is the loser, not the source",
		file:  "internal/guest/pods.go",
		old:   "		if m.MayBeOn(pod.Spec.NodeName) && !m.CrossCluster {\n			return false\n		}\n		switch at {\n		case OnSource:\n			return m.IsTarget(pod)",
		new:   "		switch at {\n		case OnSource:\n			return !m.IsTarget(pod)",
		pkg:   migrationE2E, run: "TestAbortNeedsNoRunningController",
	},
	{
		guard: "migration: published ports protect the target",
		file:  "internal/guest/guest.go",
		old:   "len(state.TargetPorts) == 0 && (", new: "(",
		pkg: "cancellation/migration", run: "TestWhatACancelMayTouch",
	},
	{
		guard: "migration: post-copy protects the target",
		file:  "internal/guest/guest.go",
		old:   "case state.PostCopy() || ", new: "case ",
		pkg: "cancellation/migration", run: "TestWhatACancelMayTouch",
	},
	{
		guard: "migration: only a handler knows where the guest is",
		file:  "internal/guest/guest.go",
		old:   "case state.FailedByHandler() ||", new: "case state.Failed ||",
		pkg: "cancellation/migration", run: "TestWhatACancelMayTouch",
	},
	{
		guard: "migration: a target that can still publish its ports stays",
		file:  "internal/guest/pods.go",
		old:   " && (state == nil || state.Failed || !m.TargetRuns())", new: " && (state == nil || m.UID != \"\")",
		pkg: "cancellation/migration", run: "TestWhatACancelMayTouch",
	},
	{
		guard: "migration: a token's heartbeats stop no pod",
		file:  "internal/guest/pods.go",
		old:   "m.SourceOutlasted = false", new: "",
		pkg: "cancellation/migration", run: "TestAnUnreportedFailureIsSettled",
	},
	{
		guard: "migration: an overwritten state ends no doubt",
		file:  "internal/guest/pods.go",
		old:   "OnSource && m.HostHasLauncher() && ", new: "OnSource && ",
		pkg: "cancellation/migration", run: "Test.*/so,_and_then_overwritten",
	},
	{
		guard: "migration: force takes evidence",
		file:  "cancellation/migration/observe.go",
		old:   "\tif p.opts.Evidence == nil {", new: "\tif !p.nodes[node].ready {\n\t\treturn &fencing.Evidence{Time: p.now}\n\t}\n\tif p.opts.Evidence == nil {",
		pkg: migrationE2E, run: "TestADeadTargetNeedsFencing/evidence_in",
	},
	{
		guard: "migration: the VMI is read again before a write",
		file:  "cancellation/migration/act.go",
		old:   "vmi.ResourceVersion != seen.ResourceVersion", new: "vmi.UID != seen.UID",
		pkg: migrationE2E, run: "TestTheVMIIsReadAgainBeforeAWrite",
	},
	{
		guard: "migration: a live object must own the victim",
		file:  "cancellation/migration/compute.go",
		old:   "if s.linked && ", new: "if ",
		pkg: "cancellation/migration", run: "TestWhatACancelMayTouch",
	},
	{
		guard: "migration: only its own state counts",
		file:  "internal/upstream/kubevirt/views.go",
		old:   "s == nil || s.MigrationUID != migration", new: "s == nil",
		pkg: "cancellation/migration", run: "TestWhatACancelMayTouch",
	},
	{
		guard: "a deletion has a UID precondition",
		file:  "internal/kube/write.go",
		old:   "{UID: ptr.To(seen.GetUID()), ResourceVersion: version}", new: "{ResourceVersion: version}",
		pkg: migrationE2E, run: "TestAbortNeedsNoRunningController",
	},
	{
		guard: "a cached read justifies no write",
		file:  "internal/kube/write.go",
		old:   "if err := NeedLive(ctx); err != nil {", new: "if err := ctx.Err(); err != nil {",
		pkg: "internal/kube", run: "TestEveryDestructiveWriteIsGuarded",
	},
	{
		guard: "an error is not gone",
		file:  "internal/kube/errors.go",
		old:   `return ok && missing != "" && missing == name`, new: "return ok || missing == name",
		pkg: "internal/kube", run: "TestOnlyA404ForThatNameMeansGone",
	},
}
