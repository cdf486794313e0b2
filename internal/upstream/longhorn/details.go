package longhorn

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/kube"
)

// The resources that only an explanation or a fence reads. No mirror keeps anything in this file.
var (
	InstanceManagers = kube.Resource[InstanceManager]{GVR: GroupVersion.WithResource("instancemanagers"), Kind: "InstanceManager.longhorn.io"}
	ShareManagers    = kube.Resource[ShareManager]{GVR: GroupVersion.WithResource("sharemanagers"), Kind: "ShareManager.longhorn.io"}
	BackingImages    = kube.Resource[BackingImage]{GVR: GroupVersion.WithResource("backingimages"), Kind: "BackingImage.longhorn.io"}
	BackupTargets    = kube.Resource[BackupTarget]{GVR: GroupVersion.WithResource("backuptargets"), Kind: "BackupTarget.longhorn.io"}
	Snapshots        = kube.Resource[Snapshot]{GVR: GroupVersion.WithResource("snapshots"), Kind: "Snapshot.longhorn.io"}
	Settings         = kube.Resource[Setting]{GVR: GroupVersion.WithResource("settings"), Kind: "Setting.longhorn.io"}
)

// VolumeDetail is more of a [Volume].
type VolumeDetail struct {
	Spec struct {
		BackingImage string `json:"backingImage"`
		BackupTarget string `json:"backupTargetName"`
		Replicas     int    `json:"numberOfReplicas"`
	} `json:"spec"`
	Status struct {
		Conditions      kube.Conditions `json:"conditions"`
		RestoreRequired bool            `json:"restoreRequired"`
		Standby         bool            `json:"isStandby"`
		LastDegraded    kube.Stamp      `json:"lastDegradedAt"`
		Clone           struct {
			Source string `json:"sourceVolume"`
			State  string `json:"state"`
		} `json:"cloneStatus"`
		Kubernetes struct {
			// LastPodLeft is empty while a pod uses the volume.
			LastPodLeft kube.Stamp `json:"lastPodRefAt"`
		} `json:"kubernetesStatus"`
	} `json:"status"`
}

// InstanceDetail is more of an [Engine] or a [Replica].
type InstanceDetail struct {
	Spec struct {
		DesireState string `json:"desireState"`
		HealthyAt   string `json:"healthyAt"`
		FailedAt    string `json:"failedAt"`
	} `json:"spec"`
	Status struct {
		State          string          `json:"currentState"`
		Conditions     kube.Conditions `json:"conditions"`
		ExpansionError string          `json:"lastExpansionError"`
	} `json:"status"`
}

// BackupDetail is more of a [Backup].
type BackupDetail struct {
	Status struct {
		Error    string     `json:"error"`
		Progress int        `json:"progress"`
		Finished kube.Stamp `json:"backupCreatedAt"`
	} `json:"status"`
}

// InstanceManager runs a node's engines and replicas. Its pod and its
// PodDisruptionBudget have its name.
type InstanceManager struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		NodeID string `json:"nodeID"`
	} `json:"spec"`
	Status struct {
		State    string              `json:"currentState"`
		Engines  map[string]struct{} `json:"instanceEngines"`
		Replicas map[string]Instance `json:"instanceReplicas"`
	} `json:"status"`
}

// Instance is a process as its [InstanceManager] lists it.
type Instance struct {
	Status struct {
		UUID string `json:"uuid"`
	} `json:"status"`
}

// ShareManager exports the volume of its name over NFS.
type ShareManager struct {
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		State string `json:"state"`
	} `json:"status"`
}

// ShareManagerPod names the pod that exports a volume.
func ShareManagerPod(volume string) string { return "share-manager-" + volume }

// BackingImage is the read-only base of the volumes that are made from a VM image.
type BackingImage struct {
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		Files map[string]struct {
			State   string `json:"state"`
			Message string `json:"message"`
		} `json:"diskFileStatusMap"`
	} `json:"status"`
}

// BackupTarget is where backups go. Its URL is left out, as it can hold credentials.
type BackupTarget struct {
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		Conditions kube.Conditions `json:"conditions"`
	} `json:"status"`
}

// Snapshot is one of a volume's own snapshots.
type Snapshot struct {
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		Error string `json:"error"`
	} `json:"status"`
}

// Setting is one of Longhorn's settings.
type Setting struct {
	metav1.ObjectMeta `json:"metadata"`
	Value             string `json:"value"`
}
