package mutants_test

var engineGuards = []mutant{
	{
		guard: "engine: a write that nothing confirms is refused",
		file:  "internal/engine/write.go",
		old:   "if write.Confirm == nil {", new: "if write.Confirm = ByPreconditions; false {",
		pkg: "internal/engine", run: "TestAWriteIsSentOnlyOnceConfirmed",
	},
	{
		guard: "engine: a write is confirmed on live reads",
		file:  "internal/engine/write.go",
		old:   "err := kube.NeedLive(ctx)", new: "err := ctx.Err()",
		pkg: "internal/engine", run: "TestOnlyWaitingIsDecidedOnACache",
	},
	{
		guard: "view: a mirror without its watch answers nothing",
		file:  "internal/view/mirror.go",
		old:   "case !m.sound:", new: "case false:",
		pkg: "internal/view", run: "TestReadsAreLiveWhereTheWatchIsRefused",
	},
	{
		guard: "tokens: no verdict or outcome comes from the view",
		file:  "cancellation/write.go",
		old:   "if e.final {", new: "if false {",
		pkg: "cancellation", run: "TestCachedReadsLeadToNothingFinal",
	},
}
