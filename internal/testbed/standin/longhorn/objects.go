package longhorn

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Upstream's names.
const (
	Driver      = "driver.longhorn.io"
	Finalizer   = "longhorn.io"
	VolumeLabel = "longhornvolume"
	nodeLabel   = "longhornnode"
	// Manager is the name of the managers' DaemonSet, and the author of their writes.
	Manager = "longhorn-manager"
)

// Longhorn's resources.
var (
	groupVersion = schema.GroupVersion{Group: "longhorn.io", Version: "v1beta2"}

	Volumes     = groupVersion.WithResource("volumes")
	Attachments = groupVersion.WithResource("volumeattachments")
	Engines     = groupVersion.WithResource("engines")
	Replicas    = groupVersion.WithResource("replicas")
	Nodes       = groupVersion.WithResource("nodes")
	Backups     = groupVersion.WithResource("backups")
)

// Ticket types.
const (
	TicketCSI       = "csi-attacher"
	TicketAPI       = "longhorn-api"
	TicketBackup    = "backup-controller"
	TicketSnapshot  = "snapshot-controller"
	TicketRestore   = "volume-restore-controller"
	TicketExpansion = "volume-expansion-controller"
)

// A volume's states and robustness, an instance's states and a replica's modes.
const (
	attached, attaching = "attached", "attaching"
	detached, detaching = "detached", "detaching"
	deleting            = "deleting"

	healthy, degraded, faulted, unknown = "healthy", "degraded", "faulted", "unknown"

	running, stopped, errored = "running", "stopped", "error"

	modeRW, modeWO, modeERR = "RW", "WO", "ERR"
)

// Object is a Longhorn object, with only the fields that the stand-in plays.
type Object[Spec, Status any] struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              Spec   `json:"spec"`
	Status            Status `json:"status"`
}

// Deleting reports whether only a finalizer keeps the object.
func (o *Object[Spec, Status]) Deleting() bool { return o.DeletionTimestamp != nil }

type (
	// Volume is one disk.
	Volume = Object[VolumeSpec, VolumeStatus]
	// Attachment is Longhorn's own VolumeAttachment, which holds the tickets.
	Attachment = Object[AttachmentSpec, AttachmentStatus]
	// Engine serves a volume on one node.
	Engine = Object[EngineSpec, EngineStatus]
	// Replica is a process on one copy of the data.
	Replica = Object[ReplicaSpec, InstanceStatus]
)

// VolumeSpec says where a volume should be attached.
type VolumeSpec struct {
	Size             string `json:"size"`
	AccessMode       string `json:"accessMode"`
	Migratable       bool   `json:"migratable"`
	NumberOfReplicas int    `json:"numberOfReplicas"`
	DataEngine       string `json:"dataEngine,omitempty"`
	Frontend         string `json:"frontend"`
	DisableFrontend  bool   `json:"disableFrontend"`
	NodeID           string `json:"nodeID"`
	MigrationNodeID  string `json:"migrationNodeID"`

	RevisionCounterDisabled bool `json:"revisionCounterDisabled,omitempty"`
}

// VolumeStatus says where Longhorn believes that it is.
type VolumeStatus struct {
	OwnerID                string           `json:"ownerID"`
	State                  string           `json:"state"`
	Robustness             string           `json:"robustness"`
	CurrentNodeID          string           `json:"currentNodeID"`
	CurrentMigrationNodeID string           `json:"currentMigrationNodeID"`
	KubernetesStatus       KubernetesStatus `json:"kubernetesStatus"`
}

// KubernetesStatus leads from a volume back to its PV and PVC.
type KubernetesStatus struct {
	PVName       string `json:"pvName"`
	PVStatus     string `json:"pvStatus"`
	Namespace    string `json:"namespace"`
	PVCName      string `json:"pvcName"`
	LastPVCRefAt string `json:"lastPVCRefAt"`
}

// AttachmentSpec holds a volume's tickets, by ID.
type AttachmentSpec struct {
	Volume  string            `json:"volume"`
	Tickets map[string]Ticket `json:"attachmentTickets"`
}

// AttachmentStatus holds the answers to them.
type AttachmentStatus struct {
	Tickets map[string]TicketStatus `json:"attachmentTicketStatuses"`
}

// Ticket is a request to have the volume on a node.
type Ticket struct {
	ID         string            `json:"id"`
	Type       string            `json:"type"`
	NodeID     string            `json:"nodeID"`
	Parameters map[string]string `json:"parameters"`
	Generation int64             `json:"generation"`
}

func (t Ticket) disablesFrontend() bool { return t.Parameters["disableFrontend"] == "true" }

// TicketStatus says whether a ticket has what it asked for.
type TicketStatus struct {
	ID         string      `json:"id"`
	Satisfied  bool        `json:"satisfied"`
	Conditions []Condition `json:"conditions"`
	Generation int64       `json:"generation"`
}

// Condition is Longhorn's own form of a condition.
type Condition struct {
	Type               string `json:"type"`
	Status             string `json:"status"`
	Reason             string `json:"reason"`
	Message            string `json:"message"`
	LastTransitionTime string `json:"lastTransitionTime"`
}

// InstanceSpec is what engines and replicas have in common.
type InstanceSpec struct {
	VolumeName  string `json:"volumeName"`
	NodeID      string `json:"nodeID"`
	DesireState string `json:"desireState"`
	Active      bool   `json:"active"`

	SalvageRequested        bool `json:"salvageRequested,omitempty"`
	RevisionCounterDisabled bool `json:"revisionCounterDisabled,omitempty"`
}

// InstanceStatus is the state of an engine's or a replica's process.
type InstanceStatus struct {
	OwnerID             string `json:"ownerID"`
	InstanceManagerName string `json:"instanceManagerName"`
	CurrentState        string `json:"currentState"`
	Started             bool   `json:"started"`
	UUID                string `json:"uuid,omitempty"`
	SalvageExecuted     bool   `json:"salvageExecuted,omitempty"`
}

// EngineSpec describes the process that serves the block device.
type EngineSpec struct {
	InstanceSpec      `json:",inline"`
	DisableFrontend   bool              `json:"disableFrontend"`
	ReplicaAddressMap map[string]string `json:"replicaAddressMap"`
}

// EngineStatus adds how the engine sees its replicas.
type EngineStatus struct {
	InstanceStatus `json:",inline"`
	Endpoint       string                   `json:"endpoint"`
	ReplicaModeMap map[string]string        `json:"replicaModeMap"`
	RebuildStatus  map[string]RebuildStatus `json:"rebuildStatus"`
}

// RebuildStatus is the progress of one replica's rebuild.
type RebuildStatus struct {
	IsRebuilding bool   `json:"isRebuilding"`
	State        string `json:"state"`
}

// ReplicaSpec describes one copy of the data. A migration's clone shares its
// original's directory.
type ReplicaSpec struct {
	InstanceSpec        `json:",inline"`
	EngineName          string `json:"engineName"`
	MigrationEngineName string `json:"migrationEngineName,omitempty"`
	DataDirectoryName   string `json:"dataDirectoryName"`
	HealthyAt           string `json:"healthyAt"`
	FailedAt            string `json:"failedAt"`
}

type nodeSpec struct {
	Name            string `json:"name"`
	AllowScheduling bool   `json:"allowScheduling"`
}

type nodeStatus struct {
	Conditions []Condition `json:"conditions"`
}

// TicketID returns the ID of the CSI ticket for a volume on a node, which is
// also the name of Kubernetes' VolumeAttachment.
func TicketID(volume, node string) string {
	return standin.AttachmentName(volume, Driver, node)
}

// State is all of one volume's objects. Volume and Attachment are nil when they
// do not exist; Engines and Replicas are ordered by name and include those
// being deleted. The objects are shared: do not modify them.
type State struct {
	Volume     *Volume
	Attachment *Attachment
	Engines    []*Engine
	Replicas   []*Replica
}

// CSINodes returns the nodes that hold a CSI ticket, in order.
func (s State) CSINodes() []string {
	if s.Attachment == nil {
		return nil
	}
	var nodes []string
	for _, ticket := range s.Attachment.Spec.Tickets {
		if ticket.Type == TicketCSI {
			nodes = append(nodes, ticket.NodeID)
		}
	}
	slices.Sort(nodes)
	return nodes
}

// Satisfied reports whether the ticket exists and its present form is satisfied.
func (s State) Satisfied(id string) bool {
	if s.Attachment == nil {
		return false
	}
	ticket, ok := s.Attachment.Spec.Tickets[id]
	status := s.Attachment.Status.Tickets[id]
	return ok && status.Satisfied && status.Generation == ticket.Generation
}

// availableOn reports whether an engine on the node is said to run with a
// usable replica.
func (s State) availableOn(node string) bool {
	for _, e := range s.Engines {
		if e.Spec.NodeID != node || e.Deleting() || e.Spec.DesireState != running || e.Status.CurrentState != running {
			continue
		}
		for _, mode := range e.Status.ReplicaModeMap {
			if mode == modeRW {
				return true
			}
		}
	}
	return false
}

func migratable(spec VolumeSpec) bool { return spec.Migratable && spec.AccessMode == "rwx" }

func migrating(spec VolumeSpec, status VolumeStatus) bool {
	return spec.MigrationNodeID != "" || status.CurrentMigrationNodeID != ""
}
