package harvester

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
)

// Harvester's backups and restores. Neither has a status subresource.
var (
	Backups  = kube.Resource[Backup]{GVR: GroupVersion.WithResource("virtualmachinebackups"), Kind: "VirtualMachineBackup", Mirror: kube.Everywhere}
	Restores = kube.Resource[Restore]{GVR: GroupVersion.WithResource("virtualmachinerestores"), Kind: "VirtualMachineRestore", Mirror: kube.Everywhere}
)

// Annotations that Harvester writes.
const (
	AnnotationRestoreID = "restore.harvesterhci.io/last-restore-uid" // on a restored VM: see RestoreID
	annotationRevised   = "harvesterhci.io/snapRevise"               // on a backup whose snapshots a restore remade
)

// Backup is a VirtualMachineBackup. Its status also holds the VM's Secrets and
// its spec, cloud-init included, and error text that may quote either. None of
// those is declared here, so that none can be passed on.
type Backup struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		// Type is "backup" or "snapshot".
		Type   string `json:"type"`
		Source struct {
			Name string `json:"name"`
		} `json:"source"`
	} `json:"spec"`
	Status BackupStatus `json:"status"`
}

// BackupStatus is what belay reads of a backup's status.
type BackupStatus struct {
	SourceUID  types.UID `json:"sourceUID"`
	ReadyToUse bool      `json:"readyToUse"`
	// CreationTime is when the backup became ready. It stays if it turns unready.
	CreationTime *metav1.Time   `json:"creationTime"`
	Source       *struct{}      `json:"source"`
	Error        *struct{}      `json:"error"`
	Volumes      []VolumeBackup `json:"volumeBackups"`
	Conditions   []Condition    `json:"conditions"`
}

// VolumeBackup is one disk's part of a backup.
type VolumeBackup struct {
	// Name is that of its VolumeSnapshot.
	Name  string `json:"name"`
	Claim struct {
		Metadata struct {
			Name string `json:"name"`
		} `json:"metadata"`
	} `json:"persistentVolumeClaim"`
	LonghornBackup string `json:"longhornBackupName"`
	ReadyToUse     bool   `json:"readyToUse"`
}

// Condition is an entry of status.conditions, without its free text.
type Condition struct {
	Type   string `json:"type"`
	Status string `json:"status"`
}

// Imported reports whether the backup was made from what a backup target holds.
// It then describes a VM without that VM's UID, and starts unready.
func (b *Backup) Imported() bool {
	return b.Status.SourceUID == "" && (b.Status.Source != nil || len(b.Status.Volumes) > 0)
}

// DeletedWith reports whether Harvester deletes this along with a VM of that name.
// It finds a deleted VM's snapshots by the name alone, so the VM may be in any
// namespace.
func (b *Backup) DeletedWith(vm string) bool {
	return b.Spec.Type != "backup" && b.Spec.Source.Name == vm
}

// WasReady reports whether the backup is ready, or ever was: Harvester turns one
// unready again when its target or a storage class goes missing.
func (b *Backup) WasReady() bool {
	_, revised := b.Annotations[annotationRevised]
	return b.Status.ReadyToUse || b.Status.CreationTime != nil || revised ||
		slices.ContainsFunc(b.Status.Conditions, func(c Condition) bool {
			return c.Type == "MetadataReady" || c.Type == "Ready" && c.Status == "True"
		})
}

// Restore is a VirtualMachineRestore.
type Restore struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Target struct {
			Name string `json:"name"`
		} `json:"target"`
		BackupName      string `json:"virtualMachineBackupName"`
		BackupNamespace string `json:"virtualMachineBackupNamespace"`
		NewVM           bool   `json:"newVM"`
	} `json:"spec"`
	Status struct {
		Complete   bool        `json:"complete"`
		Conditions []Condition `json:"conditions"`
	} `json:"status"`
}

// Failing reports whether Harvester has met an error, which it retries for ever.
func (r *Restore) Failing() bool {
	return !r.Status.Complete && slices.Contains(r.Status.Conditions, Condition{Type: "InProgress", Status: "False"})
}

// RestoreID is the value of AnnotationRestoreID on the VM that a restore wrote.
func RestoreID(name string, uid types.UID) string { return name + "-" + string(uid) }
