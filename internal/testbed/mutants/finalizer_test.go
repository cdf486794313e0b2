package mutants_test

var finalizerGuards = []mutant{
	{
		guard: "finalizer: another UID is another object",
		file:  "finalizer/object.go",
		old:   "if live == nil || live.GetUID() != o.UID {", new: "if live == nil {",
		pkg: "finalizer", run: "TestAnObjectWithAnotherUIDCountsAsGone",
	},
	{
		guard: "finalizer: only an allowed name is overridden",
		file:  "finalizer/override.go",
		old:   "if !slices.Contains(e.opts.Allow, name) {", new: "if false && !slices.Contains(e.opts.Allow, name) {",
		pkg: "finalizer", run: "TestOverrideNeedsEveryCondition",
	},
	{
		guard: "finalizer: an override needs its guard",
		file:  "finalizer/override.go",
		old:   "err != nil || len(blockers) > 0 {", new: "err != nil {",
		pkg: "finalizer", run: "TestOverrideNeedsEveryCondition",
	},
	{
		guard: "finalizer: an override waits out the grace",
		file:  "finalizer/override.go",
		old:   "e.opts.Grace); left > 0 {", new: "e.opts.Grace); false {",
		pkg: "finalizer", run: "TestOverrideNeedsEveryCondition",
	},
	{
		guard: "finalizer: only the host's own names are edited freely",
		file:  "finalizer/editor.go",
		old:   "if !e.isOwn(name) {", new: "if false {",
		pkg: "finalizer", run: "TestBadInputIsNamed",
	},
	{
		guard: "finalizer: a stage waits for those before it",
		file:  "finalizer/step.go",
		old:   "if !complete {", new: "if false && !complete {",
		pkg: "finalizer", run: "TestRandomPlansRunInOrder",
	},
	{
		guard: "teardown: claims are released last",
		file:  "finalizer/teardown/decide.go",
		old:   "if len(d.blockers) > 0 || len(d.cancel) > 0 {", new: "if false {",
		pkg: "finalizer/teardown", run: "TestNoDecisionBreaksASafetyRule",
	},
	{
		guard: "teardown: a VMI keeps its finalizers while a pod runs",
		file:  "finalizer/teardown/decide.go",
		old:   "if len(ours.unstopped()) == 0 {", new: "if true {",
		pkg: "finalizer/teardown", run: "TestNoDecisionBreaksASafetyRule",
	},
	{
		guard: "teardown: another VMI's pods do not count",
		file:  "finalizer/teardown/pods.go",
		old:   "&& owner.Name == name", new: "",
		pkg: "finalizer/teardown", run: "TestKubeVirtsFinalizersWaitUntilNoGuestCanRun",
	},
	{
		guard: "teardown: another namespace's tokens stay",
		file:  "finalizer/teardown/operations.go",
		old:   "token.Subject.Namespace == s.vm.Namespace && ", new: "",
		pkg: "internal/testbed/e2e/volume", run: "TestTeardownWaitsForEveryDiskAndCancelsOnlyItsOwnOperations",
	},
	{
		guard: "teardown: a deleted VM's backup goes on",
		file:  "finalizer/teardown/operations.go",
		old:   "== harvester.Backups.Kind", new: "== harvester.Restores.Kind",
		pkg: "internal/testbed/e2e/backup", run: "TestALastBackupOutlivesItsVM",
	},
	{
		guard: "teardown: a silent node may hold the guest",
		file:  "finalizer/teardown/storage.go",
		old:   "silent[name] = evidence == nil ||", new: "silent[name] = evidence != nil &&",
		pkg: "finalizer/teardown", run: "TestKubeVirtsFinalizersWaitUntilNoGuestCanRun",
	},
	{
		guard: "teardown: a migration keeps its finalizer while its VMI exists",
		file:  "finalizer/teardown/guards.go",
		old:   "if vmi != nil {", new: "if false {",
		pkg: "finalizer/teardown", run: "TestKubeVirtsFinalizersWaitUntilNoGuestCanRun",
	},
}
