package policy

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// Bars reports whether the bar is in force for this very VMI, which a binding can leave
// out, and whether the client may mark it. Any doubt is a no, and so is an answer from
// another binding than the one that a Hold keeps.
func Bars(ctx context.Context, client *kube.Client, vmi *kubevirt.VMI, migration types.UID) bool {
	probe, err := json.Marshal(kube.Fields{"metadata": kube.Fields{
		"uid": vmi.UID, "labels": kube.Fields{LabelBarred: migration}, "annotations": kube.Fields{AnnotationProbe: ""},
	}})
	if err == nil {
		_, err = client.Client.Resource(kubevirt.VMIs.GVR).Namespace(vmi.Namespace).Patch(ctx, vmi.Name, types.MergePatchType, probe,
			metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}, FieldManager: client.Name})
	}
	inForce := Bar.said(err, fmt.Sprintf("with binding '%s' denied request: %s", Bar.Name, Answer))
	client.Logger(ctx).V(1).Info("Probed a policy", "policy", Bar.Name, "vmi", kube.Key(vmi), "inForce", inForce, "answer", err)
	return inForce
}

// Hold is one abort's finalizer on the bar's policy and on its binding. The API server
// enforces a policy until it has gone, and adds no finalizer to one that is being deleted.
// So a bar that is found in force under a hold stays so, unless somebody edits the policy,
// which includes giving the pin back to one that has lost it.
type Hold struct {
	Namespace string
	Migration types.UID
}

// Pin is a finalizer that the manifests give both objects from their creation. A deletion
// that has found an object with no finalizer goes through whatever is added after that
// (kubernetes/kubernetes#77988), so a hold counts only beside the pin.
const Pin = "cancellation.harvesterhci.io/pin"

const holdDomain = ".bar.cancellation.harvesterhci.io/"

func (h Hold) finalizer() string { return h.Namespace + holdDomain + string(h.Migration) }

type heldResource = kube.Resource[unstructured.Unstructured]

// Held are the resources of the two objects, which both have the bar's name.
var Held = []heldResource{
	{GVR: admission.WithResource("validatingadmissionpolicies"), Kind: "ValidatingAdmissionPolicy"},
	{GVR: admission.WithResource("validatingadmissionpolicybindings"), Kind: "ValidatingAdmissionPolicyBinding"},
}

var admission = schema.GroupVersion{Group: "admissionregistration.k8s.io", Version: "v1"}

// Take takes the hold, unless it is taken already. A dry run shows whether it could.
func (h Hold) Take(ctx context.Context, client *kube.Client, dryRun bool) error {
	for _, resource := range Held {
		finalizers, err := patch(ctx, client, resource, "finalizers", h.finalizer(), dryRun)
		if err != nil {
			return err
		}
		if !slices.Contains(finalizers, Pin) {
			return fmt.Errorf("%s lacks the finalizer %s", resource.Ref("", Bar.Name), Pin)
		}
	}
	return nil
}

// Release releases what there is of the hold.
func (h Hold) Release(ctx context.Context, client *kube.Client) error {
	var failures []error
	for _, resource := range Held {
		if _, err := patch(ctx, client, resource, "$deleteFromPrimitiveList/finalizers", h.finalizer(), false); !kube.IsGone(err, Bar.Name) {
			failures = append(failures, kube.UnlessAbsent(err))
		}
	}
	return errors.Join(failures...)
}

// patch has the API server merge the list, so that no abort loses a race to another.
func patch(ctx context.Context, client *kube.Client, resource heldResource, key, finalizer string, dryRun bool) (finalizers []string, err error) {
	opts := metav1.PatchOptions{FieldManager: client.Name}
	if dryRun {
		opts.DryRun = []string{metav1.DryRunAll}
	}
	body, err := json.Marshal(kube.Fields{"metadata": kube.Fields{key: []string{finalizer}}})
	if err != nil {
		return nil, err
	}
	patched, err := client.Client.Resource(resource.GVR).Patch(ctx, Bar.Name, types.StrategicMergePatchType, body, opts)
	if err != nil {
		return nil, resource.Fail("patch", "", Bar.Name, err)
	}
	return patched.GetFinalizers(), nil
}

// Holds returns the holds that are on either object.
func Holds(ctx context.Context, client *kube.Client) (holds []Hold, err error) {
	err = eachHeld(ctx, client, func(_ heldResource, object *unstructured.Unstructured) error {
		for _, hold := range holdsOn(object) {
			if !slices.Contains(holds, hold) {
				holds = append(holds, hold)
			}
		}
		return nil
	})
	return holds, err
}

// Unpin takes the pin off each object that has no hold, if that is being deleted or belay
// is being uninstalled.
func Unpin(ctx context.Context, client *kube.Client, uninstall bool) error {
	return eachHeld(ctx, client, func(resource heldResource, object *unstructured.Unstructured) error {
		finalizers := object.GetFinalizers()
		if !slices.Contains(finalizers, Pin) || len(holdsOn(object)) > 0 || !uninstall && object.GetDeletionTimestamp() == nil {
			return nil
		}
		object = object.DeepCopy() // Other steps may share the read.
		object.SetFinalizers(slices.DeleteFunc(finalizers, func(name string) bool { return name == Pin }))
		// The deletion that follows a patch has no UID precondition, and could hit a successor.
		_, err := client.Client.Resource(resource.GVR).Update(ctx, object, metav1.UpdateOptions{FieldManager: client.Name})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return resource.Fail("update", "", Bar.Name, err)
	})
}

// eachHeld visits those of the two objects that exist. Roles that may not read them see none.
func eachHeld(ctx context.Context, client *kube.Client, visit func(heldResource, *unstructured.Unstructured) error) error {
	for _, resource := range Held {
		object, err := resource.Get(ctx, client, "", Bar.Name)
		if object != nil {
			err = visit(resource, object)
		} else if kube.UnlessAbsent(err) == nil || apierrors.IsForbidden(err) {
			continue
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func holdsOn(object *unstructured.Unstructured) (holds []Hold) {
	for _, finalizer := range object.GetFinalizers() {
		if namespace, migration, ours := strings.Cut(finalizer, holdDomain); ours {
			holds = append(holds, Hold{namespace, types.UID(migration)})
		}
	}
	return holds
}
