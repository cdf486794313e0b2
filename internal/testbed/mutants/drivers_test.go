package mutants_test

var driverGuards = []mutant{
	{
		guard: "drivers: PoweringOff is not off",
		file:  "fencing/redfish/system.go",
		old:   "reading.State = fencing.Stopping", new: "reading.State = fencing.Off",
		pkg: "fencing/redfish", run: "TestOnlyOffCounts",
	},
	{
		guard: "drivers: an exit code alone is not off",
		file:  "fencing/agent/command.go",
		old:   ` && strings.Contains(output, "Status: OFF")`, new: "",
		pkg: "fencing/agent", run: "TestStatus",
	},
	{
		guard: "drivers: a VM's host must be Ready or fenced",
		file:  "fencing/instance/kubevirt.go",
		old:   "err != nil || !fenced", new: "err != nil && !fenced",
		pkg: "fencing/instance", run: "TestKubeVirtLookup",
	},
	{
		guard: "drivers: seeder's result must be of this silence",
		file:  "fencing/seeder/inventory.go",
		old:   " || req.Outage != outage", new: "",
		pkg: "fencing/seeder", run: "TestEveryStage",
	},
	{
		guard: "drivers: seeder's complete job must settle",
		file:  "fencing/seeder/inventory.go",
		old:   "case now.Sub(ended) < settle:", new: "case now.Sub(ended) < 0:",
		pkg: "fencing/seeder", run: "TestCompleteJobIsOffOnlyOnceItHasSettled",
	},
	{
		guard: "drivers: a Secret supplies only credentials",
		file:  "fencing/agent/command.go",
		old:   "checkCredentials(c.secrets)", new: "checkCredentials(nil)",
		pkg: "fencing/agent", run: "TestSecretSuppliesOnlyCredentials",
	},
	{
		guard: "drivers: a pinned certificate is compared",
		file:  "fencing/redfish/transport.go",
		old:   "!bytes.Equal(got[:], b.pin())", new: "bytes.Equal(got[:], nil)",
		pkg: "fencing/redfish", run: "TestTrust",
	},
	{
		guard: "drivers: a VM that a Node only claims is not halted",
		file:  "fencing/instance/snapshot.go",
		old:   " || nameBased(uuid)", new: "",
		pkg: "fencing/instance", run: "TestNodeCannotHaveAnyVMHalted",
	},
	{
		guard: "drivers: a remediation must be later than the last sign of life",
		file:  "fencing/medik8s/judge.go",
		old:   " || !r.CreationTimestamp.After(s.lastHeard)", new: "",
		pkg: "fencing/medik8s", run: "TestReading",
	},
}
