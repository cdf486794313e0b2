package kubevirt

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/kube"
)

// VMIs and the KubeVirt CR, as an evacuation reads them.
var (
	Evacuees      = kube.Resource[Evacuee](VMIs)
	DrainSettings = kube.Resource[DrainSetting](Installations)
)

const (
	// LabelNodeName is on a VMI, and follows its status.nodeName.
	LabelNodeName = "kubevirt.io/nodeName"
	// DefaultDrainTaintKey applies unless the KubeVirt CR names another.
	DefaultDrainTaintKey = "kubevirt.io/drain"
)

// The eviction strategies under which an eviction does not stop the guest.
const (
	EvictLiveMigrate           = "LiveMigrate"
	EvictLiveMigrateIfPossible = "LiveMigrateIfPossible"
	EvictExternal              = "External"
)

// Evacuee is a VMI, with what decides whether a drain moves it.
type Evacuee struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		EvictionStrategy string `json:"evictionStrategy"`
	} `json:"spec"`
	Status struct {
		Phase              string          `json:"phase"`
		NodeName           string          `json:"nodeName"`
		EvacuationNodeName string          `json:"evacuationNodeName"`
		MigrationState     *MigrationState `json:"migrationState"`
		Conditions         []struct {
			Type   string                 `json:"type"`
			Status corev1.ConditionStatus `json:"status"`
			Reason string                 `json:"reason"`
		} `json:"conditions"`
	} `json:"status"`
}

// Ending reports whether the VMI is final or being deleted.
func (e *Evacuee) Ending() bool {
	return e.DeletionTimestamp != nil || (&VMI{Status: VMIStatus{Phase: e.Status.Phase}}).Final()
}

// Marked reports whether an eviction has asked for the VMI to leave its node.
func (e *Evacuee) Marked() bool {
	return e.Status.EvacuationNodeName != "" && e.Status.EvacuationNodeName == e.Status.NodeName
}

// Migratable reports whether the VMI can migrate, and otherwise KubeVirt's
// reason. There is none while the guest starts.
func (e *Evacuee) Migratable() (ok bool, reason string) {
	for _, condition := range e.Status.Conditions {
		if condition.Type == "LiveMigratable" {
			return condition.Status == corev1.ConditionTrue, condition.Reason
		}
	}
	return false, ""
}

// DrainSetting is the KubeVirt CR, with what governs evacuations.
type DrainSetting struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Configuration struct {
			EvictionStrategy string                 `json:"evictionStrategy"`
			Migrations       MigrationConfiguration `json:"migrations"`
		} `json:"configuration"`
	} `json:"spec"`
}

// ErrNoEvacuateCancel means that virt-api lacks the subresource, as it does
// before KubeVirt 1.7.
var ErrNoEvacuateCancel = errors.New("this KubeVirt has no evacuate/cancel")

var vmiSubresources = schema.GroupVersionResource{Group: "subresources.kubevirt.io", Version: "v1", Resource: VMIs.GVR.Resource}

// CancelEvacuation asks virt-api to clear the VMI's mark, provided that it still
// names that node, and checks that it is gone. No migration is aborted.
func CancelEvacuation(ctx context.Context, c *kube.Client, namespace, name, node string) error {
	options := &unstructured.Unstructured{Object: map[string]any{"evacuationNodeName": node}}
	options.SetGroupVersionKind(GroupVersion.WithKind("EvacuateCancelOptions"))
	options.SetName(name)
	// Success has an empty body, which the dynamic client reports as an error, so
	// only the VMI can tell.
	_, failure := c.Client.Resource(vmiSubresources).Namespace(namespace).Update(ctx, options, metav1.UpdateOptions{}, "evacuate", "cancel")
	vmi, err := Evacuees.Get(ctx, c, namespace, name)
	var refusal apierrors.APIStatus
	switch {
	case err != nil || vmi == nil || vmi.Status.EvacuationNodeName != node:
		return err
	case apierrors.IsNotFound(failure):
		return ErrNoEvacuateCancel
	case !errors.As(failure, &refusal):
		failure = errors.New("it is still marked, or was marked again at once")
	}
	return Evacuees.Fail("cancel the evacuation of", namespace, name, failure)
}
