package backups

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// The resources of a backup. Uploads are Longhorn's Backups.
var (
	Backups   = schema.GroupVersionResource{Group: "harvesterhci.io", Version: "v1beta1", Resource: "virtualmachinebackups"}
	Restores  = Backups.GroupVersion().WithResource("virtualmachinerestores")
	Snapshots = schema.GroupVersionResource{Group: "snapshot.storage.k8s.io", Version: "v1", Resource: "volumesnapshots"}
	Contents  = Snapshots.GroupVersion().WithResource("volumesnapshotcontents")
	Uploads   = longhorn.Backups

	vms = kubevirt.VMs
)

// object has only the fields that the stand-in plays.
type object[Spec, Status any] = longhorn.Object[Spec, Status]

type (
	backup   = object[backupSpec, backupStatus]
	restore  = object[restoreSpec, restoreStatus]
	snapshot = object[snapshotSpec, snapshotStatus]
	content  = object[contentSpec, contentStatus]
	upload   = object[uploadSpec, uploadStatus]
	machine  = object[machineSpec, machineStatus]
)

type backupSpec struct {
	Source corev1.TypedLocalObjectReference `json:"source"`
	Type   string                           `json:"type"`
}

type backupStatus struct {
	SourceUID    types.UID      `json:"sourceUID,omitempty"`
	ReadyToUse   bool           `json:"readyToUse"`
	CreationTime *metav1.Time   `json:"creationTime,omitempty"`
	Target       *backupTarget  `json:"backupTarget,omitempty"`
	Source       *backupSource  `json:"source,omitempty"`
	Volumes      []volumeBackup `json:"volumeBackups,omitempty"`
	Secrets      []secretBackup `json:"secretBackups,omitempty"`
	Error        *failure       `json:"error,omitempty"`
	Conditions   conditions     `json:"conditions,omitempty"`
}

type backupTarget struct {
	Endpoint string `json:"endpoint"`
}

type backupSource struct {
	Spec machineSpec `json:"spec"`
}

type volumeBackup struct {
	Name       string      `json:"name"`
	VolumeName string      `json:"volumeName"`
	Driver     string      `json:"csiDriverName"`
	Claim      claimSource `json:"persistentVolumeClaim"`
	Upload     string      `json:"longhornBackupName,omitempty"`
	ReadyToUse bool        `json:"readyToUse"`
	Error      *failure    `json:"error,omitempty"`
}

type claimSource struct {
	Metadata struct {
		Name string `json:"name"`
	} `json:"metadata"`
	Spec corev1.PersistentVolumeClaimSpec `json:"spec"`
}

type secretBackup struct {
	Name string            `json:"name"`
	Data map[string][]byte `json:"data"`
}

type failure struct {
	Message string `json:"message"`
}

type condition struct {
	Type    string `json:"type"`
	Status  string `json:"status"`
	Message string `json:"message,omitempty"`
}

type conditions []condition

const inProgress, ready, metadataReady = "InProgress", "Ready", "MetadataReady"

func (c conditions) get(kind string) condition {
	if i := slices.IndexFunc(c, func(old condition) bool { return old.Type == kind }); i >= 0 {
		return c[i]
	}
	return condition{}
}

func (c conditions) hold(kind string) bool { return c.get(kind).Status == "True" }

func (c *conditions) set(kind string, holds bool, message string) {
	updated := condition{Type: kind, Status: "False", Message: message}
	if holds {
		updated.Status = "True"
	}
	if i := slices.IndexFunc(*c, func(old condition) bool { return old.Type == kind }); i >= 0 {
		(*c)[i] = updated
	} else {
		*c = append(*c, updated)
	}
}

type restoreSpec struct {
	Target          corev1.TypedLocalObjectReference `json:"target"`
	BackupName      string                           `json:"virtualMachineBackupName"`
	BackupNamespace string                           `json:"virtualMachineBackupNamespace"`
	NewVM           bool                             `json:"newVM"`
}

type restoreStatus struct {
	Complete       bool            `json:"complete"`
	Volumes        []volumeRestore `json:"restores,omitempty"`
	DeletedVolumes []string        `json:"deletedVolumes,omitempty"`
	Conditions     conditions      `json:"conditions,omitempty"`
}

type volumeRestore struct {
	VolumeName string      `json:"volumeName"`
	Snapshot   string      `json:"volumeBackupName"`
	Claim      claimSource `json:"persistentVolumeClaimSpec"`
}

type snapshotSpec struct {
	Class  string `json:"volumeSnapshotClassName"`
	Source struct {
		Claim string `json:"persistentVolumeClaimName"`
	} `json:"source"`
}

type snapshotStatus struct {
	Content    string   `json:"boundVolumeSnapshotContentName,omitempty"`
	ReadyToUse bool     `json:"readyToUse"`
	Error      *failure `json:"error,omitempty"`
}

type contentSpec struct {
	Class  string `json:"volumeSnapshotClassName"`
	Source struct {
		Handle string `json:"volumeHandle"`
	} `json:"source"`
	Snapshot corev1.ObjectReference `json:"volumeSnapshotRef"`
}

type contentStatus struct {
	Handle     string   `json:"snapshotHandle,omitempty"`
	ReadyToUse bool     `json:"readyToUse"`
	Error      *failure `json:"error,omitempty"`
}

type uploadSpec struct {
	SnapshotName string `json:"snapshotName"`
}

type uploadStatus struct {
	State string `json:"state"`
}

type machineSpec struct {
	RunStrategy string `json:"runStrategy"`
	Template    struct {
		Spec struct {
			Domain  map[string]any  `json:"domain"`
			Volumes []machineVolume `json:"volumes"`
		} `json:"spec"`
	} `json:"template"`
}

type machineVolume struct {
	Name      string                                    `json:"name"`
	Claim     *corev1.PersistentVolumeClaimVolumeSource `json:"persistentVolumeClaim,omitempty"`
	CloudInit *cloudInit                                `json:"cloudInitNoCloud,omitempty"`
}

type cloudInit struct {
	UserData string                       `json:"userData,omitempty"`
	Secret   *corev1.LocalObjectReference `json:"secretRef,omitempty"`
}

type machineStatus struct {
	Ready bool `json:"ready,omitempty"`
}
