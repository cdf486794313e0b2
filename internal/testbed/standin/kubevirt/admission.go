package kubevirt

import (
	"context"
	"fmt"
	"net/http"
	"reflect"
	"slices"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

func (k *KubeVirt) admit(context.Context) (err error) {
	const create, update = registrationv1.Create, registrationv1.Update
	on := func(resource string, operations ...registrationv1.OperationType) []registrationv1.RuleWithOperations {
		return []registrationv1.RuleWithOperations{standin.Rule(groupVersion.Group, resource, operations...)}
	}
	k.webhooks, err = k.world.Admit(
		// One call does the work of upstream's two, since VMIs are written often.
		standin.Webhook{Name: "virtualmachineinstances-mutator.kubevirt.io", Mutating: true, Rules: on(VMIs.Resource, create, update), Handle: k.admitVMI},
		standin.Webhook{Name: "migrations-mutator.kubevirt.io", Mutating: true, Rules: on(VMIMs.Resource, create), Handle: mutateMigration},
		standin.Webhook{Name: "migration-create-validator.kubevirt.io", Rules: on(VMIMs.Resource, create), Handle: k.admitMigration},
		standin.Webhook{Name: "migration-update-validator.kubevirt.io", Rules: on(VMIMs.Resource, update), Handle: admitMigrationUpdate},
		standin.Webhook{Name: "virtualmachine-validator.kubevirt.io", Rules: on(VMs.Resource, create, update)},
		standin.Webhook{
			Name: "virt-launcher-eviction-interceptor.kubevirt.io", Handle: k.admitEviction,
			Rules: []registrationv1.RuleWithOperations{standin.Rule("", "pods/eviction", create)},
		},
	)
	return err
}

func refuse(code int32, format string, args ...any) error {
	return &apierrors.StatusError{ErrStatus: metav1.Status{Code: code, Message: fmt.Sprintf(format, args...)}}
}

func addFinalizer(obj metav1.Object, finalizer string) {
	if !slices.Contains(obj.GetFinalizers(), finalizer) {
		obj.SetFinalizers(append(obj.GetFinalizers(), finalizer))
	}
}

func (k *KubeVirt) admitVMI(_ context.Context, request *standin.Request) error {
	vmi, old := request.Object, request.Old
	if request.Operation == admissionv1.Create {
		addFinalizer(vmi, k.VMIFinalizer())
		return unstructured.SetNestedField(vmi.Object, Pending, "status", "phase")
	}
	// Upstream's schema prunes this null, which a real controller writes and then does not expect.
	if moved, _, _ := unstructured.NestedFieldNoCopy(vmi.Object, "status", "migratedVolumes"); moved == nil {
		unstructured.RemoveNestedField(vmi.Object, "status", "migratedVolumes")
	}
	if slices.Contains([]string{authorAPI, authorController, authorHandler}, request.UserInfo.Username) {
		return nil
	}
	// Anyone else's change of status is undone, and the request succeeds.
	vmi.Object["status"] = old.Object["status"]
	if !reflect.DeepEqual(vmi.Object["spec"], old.Object["spec"]) {
		return refuse(http.StatusUnprocessableEntity, "update of VMI object is restricted")
	}
	for _, label := range []string{LabelCreatedBy, LabelMigrationUID, LabelNodeName, LabelTargetNode, LabelSchedulable} {
		if vmi.GetLabels()[label] != old.GetLabels()[label] {
			return refuse(http.StatusUnprocessableEntity, "modification of the following reserved kubevirt.io/ labels on a VMI object is prohibited")
		}
	}
	return nil
}

func vmiNameOf(migration *unstructured.Unstructured) string {
	name, _, _ := unstructured.NestedString(migration.Object, "spec", "vmiName")
	return name
}

func mutateMigration(_ context.Context, request *standin.Request) error {
	addFinalizer(request.Object, FinalizerMigration)
	request.Object.SetLabels(labels.Merge(request.Object.GetLabels(), labels.Set{LabelVMIName: vmiNameOf(request.Object)}))
	return nil
}

// admitMigration lists and then admits. As upstream, two at once can both pass.
func (k *KubeVirt) admitMigration(ctx context.Context, request *standin.Request) error {
	name := vmiNameOf(request.Object)
	vmi, err := k.vmis.read(ctx, request.Namespace, name)
	switch {
	case apierrors.IsNotFound(err):
		return refuse(http.StatusBadRequest, "the VMI %q does not exist", key(request.Namespace, name))
	case err != nil:
		return err
	case vmi.Final():
		return refuse(http.StatusBadRequest, "Cannot migrate VMI in finalized state.")
	case conditionStatus(vmi.Status.Conditions, "LiveMigratable") == corev1.ConditionFalse:
		return refuse(http.StatusBadRequest, "Cannot migrate VMI, Reason: DisksNotLiveMigratable")
	}
	others, err := k.migrations.client(authorAPI, request.Namespace).List(ctx, metav1.ListOptions{LabelSelector: LabelVMIName + "=" + name})
	if err != nil {
		return err
	}
	for i := range others.Items {
		if other, err := decode[VMIM](&others.Items[i]); err != nil || !other.Final() {
			return refuse(http.StatusBadRequest,
				"in-flight migration detected. Active migration job (%s) is currently already in progress for VMI %s.", other.UID, name)
		}
	}
	return nil
}

func admitMigrationUpdate(_ context.Context, request *standin.Request) error {
	old, err := decode[VMIM](request.Old)
	switch {
	case err != nil:
		return err
	case !reflect.DeepEqual(request.Object.Object["spec"], request.Old.Object["spec"]):
		return refuse(http.StatusUnprocessableEntity, "update of Migration object's spec is restricted")
	case !old.Final() && request.Object.GetLabels()[LabelVMIName] != old.Labels[LabelVMIName]:
		return refuse(http.StatusUnprocessableEntity, "selector label can't be changed on an in-flight migration")
	}
	return nil
}

// admitEviction marks the VMI for evacuation, and refuses the eviction.
func (k *KubeVirt) admitEviction(ctx context.Context, request *standin.Request) error {
	pod, err := k.world.As(authorAPI).Kube.CoreV1().Pods(request.Namespace).Get(ctx, request.Name, metav1.GetOptions{})
	if err != nil {
		return ignoreGone(err)
	}
	vmi := k.vmis.get(k.podKey(pod))
	if vmi == nil || podDown(pod) {
		return nil
	}
	if !isLauncher(pod) {
		return refuse(http.StatusTooManyRequests, "cannot evict hotplug pod: %s associated with running vmi: %s", pod.Name, vmi.Name)
	}
	if vmi, err = k.vmis.read(ctx, vmi.Namespace, vmi.Name); err != nil {
		return refuse(http.StatusTooManyRequests, "kubevirt failed getting the vmi: %v", err)
	}
	message := fmt.Sprintf("Eviction triggered evacuation of VMI %q", ownKey(vmi))
	switch strategy := vmi.Spec.EvictionStrategy; {
	case strategy == "LiveMigrate" && !vmi.migratable():
		message = fmt.Sprintf("VMI %s is configured with an eviction strategy but is not live-migratable", vmi.Name)
	case strategy != "External" && !movesOnEviction(vmi):
		return nil
	case vmi.Status.EvacuationNodeName != "":
		message = "Evacuation in progress: " + message
	case vmi.Status.NodeName != pod.Spec.NodeName:
		message = "Eviction request for target Pod"
	case !ptr.Deref(request.DryRun, false):
		patch := fmt.Appendf(nil, `{"status":{"evacuationNodeName":%q}}`, pod.Spec.NodeName)
		if _, err := k.vmis.keep(k.vmis.client(authorAPI, vmi.Namespace).Patch(ctx, vmi.Name, types.MergePatchType, patch, metav1.PatchOptions{})); err != nil {
			message = fmt.Sprintf("kubevirt failed marking the vmi for eviction: %v", err)
		}
	}
	return refuse(http.StatusTooManyRequests, "%s", message)
}
