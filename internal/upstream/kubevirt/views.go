// Package kubevirt holds typed views of KubeVirt's objects: the fields that
// belay reads, as KubeVirt 1.1 to 1.9 write them.
package kubevirt

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
)

// GroupVersion is that of KubeVirt's core API.
var GroupVersion = schema.GroupVersion{Group: "kubevirt.io", Version: "v1"}

// KubeVirt's resources.
var (
	VMs        = kube.Resource[VM]{GVR: GroupVersion.WithResource("virtualmachines"), Kind: "VirtualMachine", Mirror: kube.Everywhere}
	VMIs       = kube.Resource[VMI]{GVR: GroupVersion.WithResource("virtualmachineinstances"), Kind: "VirtualMachineInstance", Mirror: kube.Everywhere}
	Migrations = kube.Resource[Migration]{GVR: GroupVersion.WithResource("virtualmachineinstancemigrations"), Kind: "VirtualMachineInstanceMigration", Mirror: kube.Everywhere}
)

// Labels, annotations and finalizers that KubeVirt writes.
const (
	LabelVMIName      = "kubevirt.io/vmi-name"        // on a migration
	LabelCreatedBy    = "kubevirt.io/created-by"      // on a launcher: the VMI's UID
	LabelMigrationUID = "kubevirt.io/migrationJobUID" // on a target's pods, even after it has won
	LabelComponent    = "kubevirt.io"                 // on a pod: ComponentLauncher or ComponentHotplug

	ComponentLauncher = "virt-launcher"
	ComponentHotplug  = "hotplug-disk"

	AnnotationMigrationName = "kubevirt.io/migrationJobName"    // beside LabelMigrationUID
	AnnotationEvacuation    = "kubevirt.io/evacuationMigration" // on a migration: the node being emptied
	AnnotationHeartbeat     = "kubevirt.io/heartbeat"           // on a Node, by its virt-handler

	FinalizerMigration = "kubevirt.io/migrationJobFinalize"
	// FinalizerSynchronization is on both halves of a migration across clusters.
	FinalizerSynchronization = "synchronization.kubevirt.io/migrationFinalizer"
)

// VM is a VirtualMachine.
type VM struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Running     *bool  `json:"running"`
		RunStrategy string `json:"runStrategy"`
		// UpdateVolumes is "Migration" if a change of claims is to copy the disks.
		UpdateVolumes string `json:"updateVolumesStrategy"`
		Template      struct {
			Spec VMISpec `json:"spec"`
		} `json:"template"`
	} `json:"spec"`
	Status struct {
		Created         bool        `json:"created"`
		Ready           bool        `json:"ready"`
		PrintableStatus string      `json:"printableStatus"`
		Conditions      []Condition `json:"conditions"`
		// DesiredGeneration is the last that virt-controller has acted on, while there is a VMI.
		DesiredGeneration int64 `json:"desiredGeneration"`
		VolumeUpdate      struct {
			Migration struct {
				Volumes []MigratedVolume `json:"migratedVolumes"`
			} `json:"volumeMigrationState"`
		} `json:"volumeUpdateState"`
	} `json:"status"`
}

// VMI is a VirtualMachineInstance.
type VMI struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              VMISpec   `json:"spec"`
	Status            VMIStatus `json:"status"`
}

// VMISpec is a VMI's spec, and a VM's template.
type VMISpec struct {
	Domain struct {
		Memory struct {
			Guest *resource.Quantity `json:"guest"`
		} `json:"memory"`
		Resources struct {
			Requests corev1.ResourceList `json:"requests"`
		} `json:"resources"`
	} `json:"domain"`
	Volumes          []Volume `json:"volumes"`
	UtilityVolumes   []Claim  `json:"utilityVolumes"`
	EvictionStrategy string   `json:"evictionStrategy"`
}

// Volume is one entry of a VMI's spec.volumes.
type Volume struct {
	Name                  string `json:"name"`
	PersistentVolumeClaim Claim  `json:"persistentVolumeClaim"`
	MemoryDump            Claim  `json:"memoryDump"`
	DataVolume            struct {
		Name         string `json:"name"`
		Hotpluggable bool   `json:"hotpluggable"`
	} `json:"dataVolume"`
	Ephemeral struct {
		PersistentVolumeClaim Claim `json:"persistentVolumeClaim"`
	} `json:"ephemeral"`
}

// Claim names a PersistentVolumeClaim in the VMI's namespace.
type Claim struct {
	ClaimName    string `json:"claimName"`
	Hotpluggable bool   `json:"hotpluggable"`
}

// VMIStatus is a VMI's status.
type VMIStatus struct {
	Phase              string           `json:"phase"`
	NodeName           string           `json:"nodeName"`
	EvacuationNodeName string           `json:"evacuationNodeName"`
	MigrationMethod    string           `json:"migrationMethod"`
	MigrationState     *MigrationState  `json:"migrationState"`
	MigratedVolumes    []MigratedVolume `json:"migratedVolumes"`
	Volumes            []VolumeStatus   `json:"volumeStatus"`
	Conditions         []Condition      `json:"conditions"`
}

// VolumeStatus is what KubeVirt reports of one entry of spec.volumes.
type VolumeStatus struct {
	Name string `json:"name"`
	// Target is the device in the guest.
	Target string `json:"target"`
}

// Condition is one of a VM, a VMI or a migration.
type Condition struct {
	Type    string `json:"type"`
	Status  string `json:"status"`
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

// MigratedVolume is a disk that a storage migration copies to another claim.
type MigratedVolume struct {
	Name        string    `json:"volumeName"`
	Source      ClaimInfo `json:"sourcePVCInfo"`
	Destination ClaimInfo `json:"destinationPVCInfo"`
}

// ClaimInfo is KubeVirt's summary of a claim.
type ClaimInfo struct {
	ClaimName string              `json:"claimName"`
	Capacity  corev1.ResourceList `json:"capacity"`
	Requests  corev1.ResourceList `json:"requests"`
}

// Final reports whether the VMI has ended.
func (v *VMI) Final() bool { return v.Status.Phase == "Succeeded" || v.Status.Phase == "Failed" }

// Host returns the node where KubeVirt says that the guest runs, or "" for a VMI that
// is nil or has ended.
func (v *VMI) Host() string {
	if v == nil || v.Final() {
		return ""
	}
	return v.Status.NodeName
}

// MovesStorage reports whether a storage migration is wanted or under way. The list of
// migrated volumes does not tell: a migration across clusters fills it too, for good.
func (v *VMI) MovesStorage() bool {
	return v != nil && slices.ContainsFunc(v.Status.Conditions, func(c Condition) bool { return c.Type == "VolumesChange" && c.Status == "True" })
}

// MigrationBytes returns the size by which KubeVirt scales its timeout, less any
// ephemeral disks, which it measures inside the pod.
func (v *VMI) MigrationBytes() int64 {
	bytes := v.Spec.Domain.Resources.Requests.Memory().Value()
	if guest := v.Spec.Domain.Memory.Guest; guest != nil {
		bytes = guest.Value()
	}
	for _, moved := range v.Status.MigratedVolumes {
		bytes += min(moved.Source.Requests.Storage().Value(), moved.Source.Capacity.Storage().Value())
	}
	return bytes
}

// StateOf returns the VMI's migration state if it carries the migration's UID.
// Otherwise it describes an earlier or a later migration, and says nothing of
// this one.
func (v *VMI) StateOf(migration types.UID) *MigrationState {
	if v == nil {
		return nil
	}
	return v.Status.MigrationState.of(migration)
}

// MigrationState is what KubeVirt's handlers report about one migration.
type MigrationState struct {
	MigrationUID types.UID `json:"migrationUid"`
	SourceNode   string    `json:"sourceNode"`
	SourcePod    string    `json:"sourcePod"`
	TargetNode   string    `json:"targetNode"`
	Mode         string    `json:"mode"`

	// TargetPorts, once published, let the source start the transfer at any moment.
	TargetPorts       map[string]int `json:"targetDirectMigrationNodePorts"`
	Start             *metav1.Time   `json:"startTimestamp"`
	End               *metav1.Time   `json:"endTimestamp"`
	TargetDomainReady *metav1.Time   `json:"targetNodeDomainReadyTimestamp"`

	// Completed does not mean success: some releases set it beside Failed.
	Completed      bool   `json:"completed"`
	Failed         bool   `json:"failed"`
	FailureReason  string `json:"failureReason"`
	AbortRequested bool   `json:"abortRequested"`
	AbortStatus    string `json:"abortStatus"`

	SourceStateClaim string `json:"sourcePersistentStatePVCName"`
	TargetStateClaim string `json:"targetPersistentStatePVCName"`

	PolicyName    string                  `json:"migrationPolicyName"`
	Configuration *MigrationConfiguration `json:"migrationConfiguration"`
}

// MigrationConfiguration is the KubeVirt CR's spec.configuration.migrations, and
// the copy that a handoff freezes in the VMI.
type MigrationConfiguration struct {
	CompletionTimeoutPerGiB *int64 `json:"completionTimeoutPerGiB"`
	ProgressTimeout         *int64 `json:"progressTimeout"`
	AllowPostCopy           *bool  `json:"allowPostCopy"`
	AllowWorkloadDisruption *bool  `json:"allowWorkloadDisruption"`
	NodeDrainTaintKey       string `json:"nodeDrainTaintKey"`
}

// PostCopy reports whether the guest already runs on the target, with part of
// its memory still on the source.
func (s *MigrationState) PostCopy() bool { return s != nil && s.Mode == "PostCopy" }

// Succeeded reports whether the transfer ended with the guest on the target.
func (s *MigrationState) Succeeded() bool { return s != nil && s.Completed && !s.Failed }

// FailedByHandler reports whether the failure is the word of a virt-handler, which has
// seen the guest. From 1.8.3 virt-controller records one too, for any migration that it
// has given up: it sets Completed, and gives no reason, or from 1.9 always the same one.
// Handlers give a reason ever since the state has named the source pod.
func (s *MigrationState) FailedByHandler() bool {
	byController := s.FailureReason == "Target pod is down" || s.FailureReason == "" && s.SourcePod != ""
	return s.Failed && (!byController || !s.Completed || s.AbortStatus == "Succeeded")
}

func (s *MigrationState) of(migration types.UID) *MigrationState {
	if s == nil || s.MigrationUID != migration {
		return nil
	}
	return s
}

// Phase is a migration's status.phase.
type Phase string

// The phases of a migration, in order. It starts with none.
const (
	PhasePending         Phase = "Pending"
	PhaseScheduling      Phase = "Scheduling"
	PhaseScheduled       Phase = "Scheduled"
	PhasePreparingTarget Phase = "PreparingTarget"
	PhaseTargetReady     Phase = "TargetReady"
	PhaseRunning         Phase = "Running"
	PhaseSucceeded       Phase = "Succeeded"
	PhaseFailed          Phase = "Failed"
)

// Migration is a VirtualMachineInstanceMigration.
type Migration struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		VMIName string `json:"vmiName"`
		SendTo  *Peer  `json:"sendTo,omitempty"`
		Receive *Peer  `json:"receive,omitempty"`
	} `json:"spec"`
	Status struct {
		Phase          Phase           `json:"phase,omitempty"`
		MigrationState *MigrationState `json:"migrationState,omitempty"`
		Transitions    []Transition    `json:"phaseTransitionTimestamps,omitempty"`
		Conditions     []Condition     `json:"conditions,omitempty"`
	} `json:"status"`
}

// Transition is when a migration entered a phase.
type Transition struct {
	Phase Phase       `json:"phase"`
	Time  metav1.Time `json:"phaseTransitionTimestamp"`
}

// Peer links the two halves of a migration across clusters or namespaces.
type Peer struct {
	MigrationID string `json:"migrationID"`
}

// Final reports whether KubeVirt has finished with the migration. Its pods and
// volumes may remain.
func (m *Migration) Final() bool {
	return m.Status.Phase == PhaseSucceeded || m.Status.Phase == PhaseFailed
}

// State returns the copy of the VMI's state that a final migration keeps.
// KubeVirt 1.1 copies another migration's too, so the UID is checked.
func (m *Migration) State() *MigrationState {
	if m == nil {
		return nil
	}
	return m.Status.MigrationState.of(m.UID)
}
