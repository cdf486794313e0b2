// Package longhorn holds typed views of Longhorn's objects: the fields that
// belay reads, as Longhorn 1.5 to 1.12 write them.
package longhorn

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/kube"
)

// GroupVersion is that of Longhorn's API.
var GroupVersion = schema.GroupVersion{Group: "longhorn.io", Version: "v1beta2"}

// Longhorn's resources.
var (
	Volumes     = kube.Resource[Volume]{GVR: GroupVersion.WithResource("volumes"), Kind: "Volume.longhorn.io", Mirror: kube.OneNamespace}
	Attachments = kube.Resource[Attachment]{GVR: GroupVersion.WithResource("volumeattachments"), Kind: "VolumeAttachment.longhorn.io", Mirror: kube.OneNamespace}
	Engines     = kube.Resource[Engine]{GVR: GroupVersion.WithResource("engines"), Kind: "Engine.longhorn.io", Mirror: kube.OneNamespace}
	Frontends   = kube.Resource[Frontend]{GVR: GroupVersion.WithResource("enginefrontends"), Kind: "EngineFrontend.longhorn.io", Mirror: kube.OneNamespace}
	Replicas    = kube.Resource[Replica]{GVR: GroupVersion.WithResource("replicas"), Kind: "Replica.longhorn.io", Mirror: kube.OneNamespace}
	Nodes       = kube.Resource[Node]{GVR: GroupVersion.WithResource("nodes"), Kind: "Node.longhorn.io", Mirror: kube.OneNamespace}
)

// Labels that Longhorn writes.
const (
	LabelVolume = "longhornvolume" // on an engine, a frontend or a replica: its volume's name
	LabelApp    = "app"            // on a manager's pod: AppManager
	AppManager  = "longhorn-manager"
)

// Sharded reports whether a PersistentVolume's storage is erasure-coded shards, which
// belay does not read. They can outlive their Volume.
func Sharded(pv *corev1.PersistentVolume) bool {
	return pv.Spec.CSI != nil && pv.Spec.CSI.VolumeAttributes["dataLayout.type"] == "sharded"
}

// Conditions is a status.conditions.
type Conditions = kube.Conditions

// Volume is a volumes.longhorn.io, named by a PersistentVolume's volumeHandle.
type Volume struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		AccessMode      string `json:"accessMode"`
		DataEngine      string `json:"dataEngine"`
		DataLocality    string `json:"dataLocality"`
		Migratable      bool   `json:"migratable"`
		NodeID          string `json:"nodeID"`
		MigrationNodeID string `json:"migrationNodeID"`
		// Size is in bytes, and DataSource is set for a clone.
		Size       string `json:"size"`
		DataSource string `json:"dataSource"`
	} `json:"spec"`
	Status struct {
		State                  string `json:"state"`
		Robustness             string `json:"robustness"`
		OwnerID                string `json:"ownerID"`
		CurrentNodeID          string `json:"currentNodeID"`
		CurrentMigrationNodeID string `json:"currentMigrationNodeID"`
		CurrentEngineNodeID    string `json:"currentEngineNodeID"`
		SwitchoverState        string `json:"switchoverState"`
		ExpansionRequired      bool   `json:"expansionRequired"`
		Clone                  struct {
			State string `json:"state"`
		} `json:"cloneStatus"`
	} `json:"status"`
}

// Attachment is Longhorn's own VolumeAttachment: one per volume, of the same
// name, holding every request to attach it.
type Attachment struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Tickets map[string]Ticket `json:"attachmentTickets"`
	} `json:"spec"`
	Status struct {
		Tickets map[string]TicketStatus `json:"attachmentTicketStatuses"`
	} `json:"status"`
}

// Ticket is one request to attach a volume.
type Ticket struct {
	Type       string            `json:"type"`
	NodeID     string            `json:"nodeID"`
	Parameters map[string]string `json:"parameters"`
	Generation int64             `json:"generation"`
}

// TicketStatus is Longhorn's answer to a ticket.
type TicketStatus struct {
	Satisfied  bool       `json:"satisfied"`
	Conditions Conditions `json:"conditions"`
	Generation int64      `json:"generation"`
}

// Engine is the process that serves a volume on one node.
type Engine struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		VolumeName string `json:"volumeName"`
		NodeID     string `json:"nodeID"`
		Active     bool   `json:"active"`
	} `json:"spec"`
	Status struct {
		CurrentState   string            `json:"currentState"`
		OwnerID        string            `json:"ownerID"`
		ReplicaModeMap map[string]string `json:"replicaModeMap"`
	} `json:"status"`
}

// Frontend is the block device of a v2 volume on one node, from Longhorn 1.12.
type Frontend struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		VolumeName string `json:"volumeName"`
		NodeID     string `json:"nodeID"`
		EngineName string `json:"engineName"`
		Active     bool   `json:"active"`
	} `json:"spec"`
	Status struct {
		CurrentState string `json:"currentState"`
		OwnerID      string `json:"ownerID"`
		Endpoint     string `json:"endpoint"`
	} `json:"status"`
}

// Replica is one copy of a volume's data or, during a migration, a second
// process on the same copy.
type Replica struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		VolumeName          string `json:"volumeName"`
		NodeID              string `json:"nodeID"`
		Active              bool   `json:"active"`
		EngineName          string `json:"engineName"`
		MigrationEngineName string `json:"migrationEngineName"`
	} `json:"spec"`
}

// Node is Longhorn's record of a Kubernetes node, of the same name.
type Node struct {
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		Conditions Conditions `json:"conditions"`
	} `json:"status"`
}
