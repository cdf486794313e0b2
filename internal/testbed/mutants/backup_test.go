package mutants_test

const backupPackage = "cancellation/backup"

var backupGuards = []mutant{
	{
		guard: "backup: one that was once ready stays",
		file:  "cancellation/backup/backup.go",
		old:   "case b.WasReady():", new: "case false:",
		pkg: backupPackage, run: "TestWhatACancelDoesToABackup",
	},
	{
		guard: "backup: an imported one stays",
		file:  "cancellation/backup/backup.go",
		old:   "case b.Imported():", new: "case false:",
		pkg: backupPackage, run: "TestWhatACancelDoesToABackup",
	},
	{
		guard: "backup: one that a restore reads stays",
		file:  "cancellation/backup/backup.go",
		old:   "case len(s.readers) > 0:", new: "case false:",
		pkg: backupPackage, run: "TestWhatACancelDoesToABackup",
	},
	{
		guard: "backup: a restored VM that has booted stays",
		file:  "cancellation/backup/restore.go",
		old:   "case s.madeVM() && s.booted():", new: "case false:",
		pkg: backupPackage, run: "TestWhatACancelDoesToARestore",
	},
	{
		guard: "backup: only the restore's own VM is deleted",
		file:  "cancellation/backup/restore.go",
		old:   "== harvester.RestoreID(s.subject.Name, s.subject.UID)", new: `!= ""`,
		pkg: backupPackage, run: "TestWhatACancelDoesToARestore",
	},
	{
		guard: "backup: a restored VM stays while its name has snapshots",
		file:  "cancellation/backup/restore.go",
		old:   "len(atRisk) > 0", new: "false",
		pkg: backupPackage, run: "TestAnAbortNeitherDeletesNorAdvisesDeletingAVMWhoseNameHasSnapshots",
	},
}
