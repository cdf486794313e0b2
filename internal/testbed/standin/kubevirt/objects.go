package kubevirt

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

var groupVersion = schema.GroupVersion{Group: "kubevirt.io", Version: "v1"}

// KubeVirt's resources.
var (
	VMs           = groupVersion.WithResource("virtualmachines")
	VMIs          = groupVersion.WithResource("virtualmachineinstances")
	VMIMs         = groupVersion.WithResource("virtualmachineinstancemigrations")
	Installations = groupVersion.WithResource("kubevirts")
	Policies      = schema.GroupVersionResource{Group: "migrations.kubevirt.io", Version: "v1alpha1", Resource: "migrationpolicies"}
)

// Keys that KubeVirt writes.
const (
	LabelComponent    = "kubevirt.io"
	LabelCreatedBy    = "kubevirt.io/created-by"
	LabelMigrationUID = "kubevirt.io/migrationJobUID"
	LabelNodeName     = "kubevirt.io/nodeName"
	LabelTargetNode   = "kubevirt.io/migrationTargetNodeName"
	LabelSchedulable  = "kubevirt.io/schedulable"
	LabelVMIName      = "kubevirt.io/vmi-name"

	AnnotationEvacuation = "kubevirt.io/evacuationMigration"
	AnnotationHeartbeat  = "kubevirt.io/heartbeat"

	FinalizerMigration = "kubevirt.io/migrationJobFinalize"
	FinalizerVM        = "kubevirt.io/virtualMachineControllerFinalize"

	labelStateFor           = "persistent-state-for"
	labelMigrationName      = "kubevirt.io/migrationName"
	annotationDomain        = "kubevirt.io/domain"
	annotationMigrationName = "kubevirt.io/migrationJobName"
)

// The authors of the stand-in's writes.
const (
	authorAPI        = "virt-api"
	authorController = "virt-controller"
	authorHandler    = "virt-handler"
	authorOperator   = "virt-operator"
	authorTestbed    = "testbed"
	authorUser       = "vm-user"
)

// Phases of VMIs and migrations.
const (
	Pending         = "Pending"
	Scheduling      = "Scheduling"
	Scheduled       = "Scheduled"
	PreparingTarget = "PreparingTarget"
	TargetReady     = "TargetReady"
	Running         = "Running"
	Succeeded       = "Succeeded"
	Failed          = "Failed"
)

// Condition is a condition of a VMI or a migration.
type Condition struct {
	Type   string                 `json:"type"`
	Status corev1.ConditionStatus `json:"status"`
	Reason string                 `json:"reason,omitempty"`
	// A real controller's patches test for both times, so they fail if one is missing.
	Probed  *metav1.Time `json:"lastProbeTime,omitempty"`
	Changed *metav1.Time `json:"lastTransitionTime,omitempty"`
}

func conditionStatus(conditions []Condition, kind string) corev1.ConditionStatus {
	if i := slices.IndexFunc(conditions, func(c Condition) bool { return c.Type == kind }); i >= 0 {
		return conditions[i].Status
	}
	return ""
}

func withCondition(conditions []Condition, condition Condition) []Condition {
	if i := slices.IndexFunc(conditions, func(c Condition) bool { return c.Type == condition.Type }); i >= 0 {
		conditions[i] = condition
		return conditions
	}
	return append(conditions, condition)
}

type vmObject struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Running       *bool  `json:"running,omitempty"`
		RunStrategy   string `json:"runStrategy,omitempty"`
		UpdateVolumes string `json:"updateVolumesStrategy,omitempty"`
		Template      struct {
			Metadata metav1.ObjectMeta `json:"metadata"`
			// Spec passes to the VMI unread.
			Spec map[string]any `json:"spec"`
		} `json:"template"`
	} `json:"spec"`
	Status struct {
		Created             bool          `json:"created,omitempty"`
		Ready               bool          `json:"ready,omitempty"`
		PrintableStatus     string        `json:"printableStatus,omitempty"`
		RunStrategy         string        `json:"runStrategy,omitempty"`
		StateChangeRequests []stateChange `json:"stateChangeRequests,omitempty"`
		// The rest is written only with Options.VolumeUpdates.
		DesiredGeneration int64         `json:"desiredGeneration,omitempty"`
		Conditions        []Condition   `json:"conditions,omitempty"`
		VolumeUpdate      *volumeUpdate `json:"volumeUpdateState,omitempty"`
	} `json:"status"`
}

type stateChange struct {
	Action string `json:"action"`
}

// VMI is the part of a VirtualMachineInstance that the stand-in plays.
type VMI struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              instanceSpec `json:"spec"`
	Status            struct {
		Phase              string               `json:"phase,omitempty"`
		Reason             string               `json:"reason,omitempty"`
		NodeName           string               `json:"nodeName,omitempty"`
		EvacuationNodeName string               `json:"evacuationNodeName,omitempty"`
		MigrationMethod    string               `json:"migrationMethod,omitempty"`
		SELinuxContext     string               `json:"selinuxContext,omitempty"`
		ActivePods         map[types.UID]string `json:"activePods,omitempty"`
		Conditions         []Condition          `json:"conditions,omitempty"`
		VolumeStatus       []volumeStatus       `json:"volumeStatus,omitempty"`
		MigratedVolumes    []migratedVolume     `json:"migratedVolumes,omitempty"`
		MigrationState     *MigrationState      `json:"migrationState,omitempty"`
	} `json:"status"`
}

type instanceSpec struct {
	Architecture string `json:"architecture,omitempty"`
	Domain       struct {
		Devices struct {
			Disks        []map[string]any `json:"disks,omitempty"`
			PodInterface *bool            `json:"autoattachPodInterface,omitempty"`
			TPM          *tpm             `json:"tpm,omitempty"`
		} `json:"devices"`
		Machine   map[string]string `json:"machine,omitempty"`
		Resources map[string]any    `json:"resources,omitempty"`
		Memory    struct {
			Guest *resource.Quantity `json:"guest,omitempty"`
		} `json:"memory"`
	} `json:"domain"`
	EvictionStrategy string            `json:"evictionStrategy,omitempty"`
	NodeSelector     map[string]string `json:"nodeSelector,omitempty"`
	Volumes          []volume          `json:"volumes,omitempty"`
}

type tpm struct {
	Persistent bool `json:"persistent,omitempty"`
}

type volume struct {
	Name       string           `json:"name"`
	Claim      *volumeSource    `json:"persistentVolumeClaim,omitempty"`
	DataVolume *volumeSource    `json:"dataVolume,omitempty"`
	Ephemeral  *ephemeralSource `json:"ephemeral,omitempty"`
}

type volumeSource struct {
	ClaimName    string `json:"claimName,omitempty"`
	Name         string `json:"name,omitempty"`
	Hotpluggable bool   `json:"hotpluggable,omitempty"`
}

type ephemeralSource struct {
	Claim volumeSource `json:"persistentVolumeClaim"`
}

// source returns the volume's claim, if it has one.
func (v volume) source() (claim string, hotplug bool) {
	switch {
	case v.Claim != nil:
		return v.Claim.ClaimName, v.Claim.Hotpluggable
	case v.DataVolume != nil:
		return v.DataVolume.Name, v.DataVolume.Hotpluggable
	case v.Ephemeral != nil:
		return v.Ephemeral.Claim.ClaimName, false
	}
	return "", false
}

type volumeStatus struct {
	Name    string         `json:"name"`
	Target  string         `json:"target"`
	Phase   string         `json:"phase,omitempty"`
	Claim   *volumeSource  `json:"persistentVolumeClaimInfo,omitempty"`
	Hotplug *hotplugStatus `json:"hotplugVolume,omitempty"`
}

type hotplugStatus struct {
	PodName string    `json:"attachPodName"`
	PodUID  types.UID `json:"attachPodUID"`
}

// Final reports whether the VMI has ended.
func (v *VMI) Final() bool { return v.Status.Phase == Succeeded || v.Status.Phase == Failed }

// migrating is KubeVirt's own test: a transfer has a start and no end.
func (v *VMI) migrating() bool {
	state := v.Status.MigrationState
	return state != nil && state.Start != nil && state.End == nil
}

func (v *VMI) migratable() bool {
	return conditionStatus(v.Status.Conditions, "LiveMigratable") == corev1.ConditionTrue
}

func (v *VMI) stateOf(migration types.UID) *MigrationState {
	if state := v.Status.MigrationState; state != nil && state.MigrationUID == migration {
		return state
	}
	return nil
}

// MigrationState is a VMI's status.migrationState.
type MigrationState struct {
	MigrationUID         types.UID      `json:"migrationUid,omitempty"`
	SourceNode           string         `json:"sourceNode,omitempty"`
	SourcePod            string         `json:"sourcePod,omitempty"`
	TargetNode           string         `json:"targetNode,omitempty"`
	TargetPod            string         `json:"targetPod,omitempty"`
	TargetAttachmentPod  types.UID      `json:"targetAttachmentPodUID,omitempty"`
	TargetAddress        string         `json:"targetNodeAddress,omitempty"`
	TargetPorts          map[string]int `json:"targetDirectMigrationNodePorts,omitempty"`
	TargetDomainDetected bool           `json:"targetNodeDomainDetected,omitempty"`
	TargetDomainReady    *metav1.Time   `json:"targetNodeDomainReadyTimestamp,omitempty"`
	Start                *metav1.Time   `json:"startTimestamp,omitempty"`
	End                  *metav1.Time   `json:"endTimestamp,omitempty"`
	Mode                 string         `json:"mode,omitempty"`
	Completed            bool           `json:"completed,omitempty"`
	Failed               bool           `json:"failed,omitempty"`
	FailureReason        string         `json:"failureReason,omitempty"`
	AbortRequested       bool           `json:"abortRequested,omitempty"`
	AbortStatus          string         `json:"abortStatus,omitempty"`
	SourceStateClaim     string         `json:"sourcePersistentStatePVCName,omitempty"`
	TargetStateClaim     string         `json:"targetPersistentStatePVCName,omitempty"`
	PolicyName           string         `json:"migrationPolicyName,omitempty"`
	Configuration        *Configuration `json:"migrationConfiguration,omitempty"`
}

// VMIM is a VirtualMachineInstanceMigration.
type VMIM struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		VMIName           string            `json:"vmiName"`
		AddedNodeSelector map[string]string `json:"addedNodeSelector,omitempty"`
	} `json:"spec"`
	Status struct {
		Phase          string            `json:"phase,omitempty"`
		Conditions     []Condition       `json:"conditions,omitempty"`
		Transitions    []phaseTransition `json:"phaseTransitionTimestamps,omitempty"`
		MigrationState *MigrationState   `json:"migrationState,omitempty"`
	} `json:"status"`
}

type phaseTransition struct {
	Phase string      `json:"phase"`
	Time  metav1.Time `json:"phaseTransitionTimestamp"`
}

// Final reports whether KubeVirt has finished with the migration.
func (m *VMIM) Final() bool { return m.Status.Phase == Succeeded || m.Status.Phase == Failed }

// started reports whether the migration has left the queue.
func (m *VMIM) started() bool { return m.Status.Phase != "" && m.Status.Phase != Pending }
