package kubevirt

// AnnotationWorkloadUpdate is on a migration that the workload updater made. It has no value.
const AnnotationWorkloadUpdate = "kubevirt.io/workloadUpdateMigration"

// PendingUpdate says why the workload updater wants to migrate the VMI, if it does for
// anything but its volumes.
func (v *VMI) PendingUpdate() string {
	for _, c := range v.Status.Conditions {
		switch {
		case c.Type == "HotVCPUChange": // KubeVirt ignores this one's status.
			return "a change of its CPUs is pending"
		case c.Type == "HotMemoryChange" && c.Status == "True":
			return "a change of its memory is pending"
		case c.Type == "MigrationRequired" && c.Status == "True":
			return "a change of its networks is pending"
		}
	}
	if _, outdated := v.Labels["kubevirt.io/outdatedLauncherImage"]; outdated {
		return "its launcher is of another KubeVirt release"
	}
	return ""
}

// queueConditions are those with which KubeVirt explains a migration that has no target yet.
// The quota's has no message, and the countdown in that of utility volumes is never updated.
var queueConditions = map[string]string{
	"migrationRejectedByResourceQuota": "the namespace's ResourceQuota has no room for the target pod",
	"migrationBlockedByUtilityVolumes": "the VMI has utility volumes, and KubeVirt fails the migration unless they detach soon",
	"migrationBlockedByBackup":         "an incremental backup of the VM is running",
}

// Waits returns what KubeVirt says that a queued migration waits for.
func (m *Migration) Waits() (waits []string) {
	for _, c := range m.Status.Conditions {
		if wait := queueConditions[c.Type]; wait != "" && c.Status == "True" {
			waits = append(waits, wait)
		}
	}
	return waits
}
