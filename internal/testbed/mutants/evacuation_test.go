package mutants_test

var evacuationGuards = []mutant{
	{
		guard: "evacuation: a drain's deadline does not reach an upgrade's migrations",
		file:  "cancellation/evacuation/decide.go",
		old:   " && mayAdopt(s)", new: "",
		pkg: "cancellation/evacuation", run: "TestDecide",
	},
}
