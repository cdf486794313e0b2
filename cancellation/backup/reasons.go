package backup

import "github.com/belay-k8s/belay"

// Reasons why a backup or a restore has not settled, beside those of the
// packages belay and cancellation.
const (
	// ReasonFailing: Harvester reports an error, and retries it for ever.
	ReasonFailing belay.Reason = "HarvesterRetrying"
	// ReasonFinalizer: a finalizer holds the deleted backup or restore.
	ReasonFinalizer belay.Reason = "HarvesterFinalizer"
	// ReasonFinishing: every disk has been saved, so the backup is kept.
	ReasonFinishing belay.Reason = "BackupFinishing"
	// ReasonInUse: a restore is reading the backup.
	ReasonInUse belay.Reason = "BackupInUse"
	// ReasonSnapshotRemains: a VolumeSnapshot or its content has yet to go.
	ReasonSnapshotRemains belay.Reason = "SnapshotRemains"
	// ReasonUploadRemains: a Longhorn Backup has yet to go.
	ReasonUploadRemains belay.Reason = "LonghornBackupRemains"
	// ReasonTicketRemains: a ticket still keeps a volume attached for the backup.
	ReasonTicketRemains belay.Reason = "BackupTicketRemains"

	// ReasonCommitted: an abort was asked for, but the restore replaces a VM or
	// its VM has booted.
	ReasonCommitted belay.Reason = "RestoreCommitted"
	// ReasonVMDeletionOff: aborting the restore takes Options.DeleteRestoredVM.
	ReasonVMDeletionOff belay.Reason = "VMDeletionOff"
	// ReasonSnapshotsAtRisk: Harvester would delete VM snapshots along with the
	// restored VM, because they were taken of a VM of the same name.
	ReasonSnapshotsAtRisk belay.Reason = "SnapshotsAtRisk"
	// ReasonMayHaveBooted: the restored VM is not running, but may have run.
	ReasonMayHaveBooted belay.Reason = "RestoredVMMayHaveBooted"
	// ReasonVMRemains: the VM that the restore made has yet to go.
	ReasonVMRemains belay.Reason = "RestoredVMRemains"
	// ReasonDiskRemains: a claim or a volume that the restore made has yet to go.
	ReasonDiskRemains belay.Reason = "RestoredDiskRemains"
)
