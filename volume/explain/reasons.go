package explain

import (
	"github.com/belay-k8s/belay"
	locate "github.com/belay-k8s/belay/internal/guest"
)

// What KubeVirt's objects can show, beside the reasons of packages volume,
// volume/longhorn and finalizer.
const (
	// ReasonUnschedulable: no node can take a launcher pod.
	ReasonUnschedulable belay.Reason = "PodUnschedulable"
	// ReasonTargetLeftover: a migration has ended or gone, and its losing target
	// pod runs on. No other migration of the VM starts meanwhile.
	ReasonTargetLeftover belay.Reason = "TargetPodLeftover"
	// ReasonAbortPending: a migration was deleted, and KubeVirt has not ended it.
	ReasonAbortPending belay.Reason = "AbortPending"
	// ReasonManualRecovery: the guest ended during a storage migration, and KubeVirt
	// does not start the VM.
	ReasonManualRecovery = locate.ReasonManualRecovery
	// ReasonStateOpen: the VMI shows a migration in flight that no longer exists.
	ReasonStateOpen belay.Reason = "MigrationStateOpen"
	// ReasonOverQuota: a ResourceQuota has no room for a migration's target pod.
	ReasonOverQuota belay.Reason = "OverQuota"
	// ReasonTargetLacksDisk: a migration's target has no pod for a hotplugged disk.
	ReasonTargetLacksDisk belay.Reason = "TargetLacksDisk"
	// ReasonMigrationsFailing: a VM must leave its node, and its migrations keep failing.
	ReasonMigrationsFailing belay.Reason = "MigrationsFailing"
	// ReasonPausedOnError: the guest was paused by an I/O error.
	ReasonPausedOnError belay.Reason = "PausedOnIOError"
)

// What any object can show.
const (
	// ReasonReportsError: the object complains, in its status or in an Event.
	ReasonReportsError belay.Reason = "ReportsError"
	// ReasonNoProgress: nothing complains, and the next step has long been absent.
	ReasonNoProgress belay.Reason = "NoProgress"
	// ReasonContainerFailing: a container cannot start, or keeps crashing.
	ReasonContainerFailing belay.Reason = "ContainerFailing"
	// ReasonComponentDown: a part of KubeVirt or Longhorn that must act does not run.
	ReasonComponentDown belay.Reason = "ComponentDown"
	// ReasonNotFailedOver: a node is fenced, and still holds pods or volumes.
	ReasonNotFailedOver belay.Reason = "NotFailedOver"
)

// What holds a drain, a volume or a backup.
const (
	// ReasonDisruptionBudget: a PodDisruptionBudget refuses an eviction.
	ReasonDisruptionBudget belay.Reason = "DisruptionBudget"
	// ReasonStrayEngine: an instance manager lists a process that no Engine accounts for.
	ReasonStrayEngine belay.Reason = "LonghornStrayEngine"
	// ReasonLastReplica: a node that is being drained has a volume's last healthy replica.
	ReasonLastReplica belay.Reason = "LonghornLastReplica"
	// ReasonReplicaUnschedulable: no disk can take a replica that is needed.
	ReasonReplicaUnschedulable belay.Reason = "LonghornReplicaUnschedulable"
	// ReasonBackupTargetDown: Longhorn cannot use the backup target.
	ReasonBackupTargetDown belay.Reason = "BackupTargetUnavailable"
	// ReasonSnapshotStale: a snapshot's upload has finished, and it is not marked ready.
	ReasonSnapshotStale belay.Reason = "SnapshotStale"
)

// The workflows declare these, and import this package's parent.
const (
	reasonMigrationQueued   belay.Reason = "MigrationQueued"
	reasonNotMigratable     belay.Reason = "NotMigratable"
	reasonExternal          belay.Reason = "ExternalEviction"
	reasonHarvesterRetrying belay.Reason = "HarvesterRetrying"
	reasonVolumeBound       belay.Reason = "VolumeBound"
	reasonNodeNotReady      belay.Reason = "NodeNotReady"
	reasonDistrusted        belay.Reason = "PowerSourceDistrusted"
	reasonUnverified        belay.Reason = "PowerSourceUnverified"
)
