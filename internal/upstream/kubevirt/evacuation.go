package kubevirt

import (
	"context"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/kube"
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

// Ending reports whether the VMI is final or being deleted.
func (v *VMI) Ending() bool {
	return v.DeletionTimestamp != nil || v.Final()
}

// Marked reports whether an eviction has asked for the VMI to leave its node.
func (v *VMI) Marked() bool {
	return v.Status.EvacuationNodeName != "" && v.Status.EvacuationNodeName == v.Status.NodeName
}

// Migratable reports whether the VMI can migrate, and otherwise KubeVirt's
// reason. There is none while the guest starts.
func (v *VMI) Migratable() (ok bool, reason string) {
	for _, condition := range v.Status.Conditions {
		if condition.Type == "LiveMigratable" {
			return condition.Status == "True", condition.Reason
		}
	}
	return false, ""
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
	vmi, err := VMIs.Get(ctx, c, namespace, name)
	var refusal apierrors.APIStatus
	switch {
	case err != nil || vmi == nil || vmi.Status.EvacuationNodeName != node:
		return err
	case apierrors.IsNotFound(failure):
		return ErrNoEvacuateCancel
	case !errors.As(failure, &refusal):
		failure = errors.New("it is still marked, or was marked again at once")
	}
	return VMIs.Fail("cancel the evacuation of", namespace, name, failure)
}
