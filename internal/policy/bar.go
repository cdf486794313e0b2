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
// or a deletion had already found no finalizer (kubernetes/kubernetes#77988).
type Hold struct {
	Namespace string
	Migration types.UID
}

const holdDomain = ".bar.cancellation.harvesterhci.io/"

func (h Hold) finalizer() string { return h.Namespace + holdDomain + string(h.Migration) }

// Held are the resources of the two objects, which both have the bar's name.
var Held = []kube.Resource[metav1.PartialObjectMetadata]{
	{GVR: admission.WithResource("validatingadmissionpolicies"), Kind: "ValidatingAdmissionPolicy"},
	{GVR: admission.WithResource("validatingadmissionpolicybindings"), Kind: "ValidatingAdmissionPolicyBinding"},
}

var admission = schema.GroupVersion{Group: "admissionregistration.k8s.io", Version: "v1"}

// Take takes the hold, unless it is taken already. A dry run shows whether it could.
func (h Hold) Take(ctx context.Context, client *kube.Client, dryRun bool) error {
	for _, resource := range Held {
		if err := h.patch(ctx, client, resource, "finalizers", dryRun); err != nil {
			return err
		}
	}
	return nil
}

// Release releases what there is of the hold.
func (h Hold) Release(ctx context.Context, client *kube.Client) error {
	var failures []error
	for _, resource := range Held {
		if err := h.patch(ctx, client, resource, "$deleteFromPrimitiveList/finalizers", false); !kube.IsGone(err, Bar.Name) {
			failures = append(failures, kube.UnlessAbsent(err))
		}
	}
	return errors.Join(failures...)
}

// patch has the API server merge the list, so that no abort loses a race to another.
func (h Hold) patch(ctx context.Context, client *kube.Client, resource kube.Resource[metav1.PartialObjectMetadata], key string, dryRun bool) error {
	opts := metav1.PatchOptions{FieldManager: client.Name}
	if dryRun {
		opts.DryRun = []string{metav1.DryRunAll}
	}
	body, err := json.Marshal(kube.Fields{"metadata": kube.Fields{key: []string{h.finalizer()}}})
	if err == nil {
		_, err = client.Client.Resource(resource.GVR).Patch(ctx, Bar.Name, types.StrategicMergePatchType, body, opts)
	}
	return resource.Fail("patch", "", Bar.Name, err)
}

// Holds returns the holds that are on either object. Roles that may not read those take none.
func Holds(ctx context.Context, client *kube.Client) (holds []Hold, err error) {
	for _, resource := range Held {
		object, err := resource.Get(ctx, client, "", Bar.Name)
		if kube.UnlessAbsent(err) != nil && !apierrors.IsForbidden(err) {
			return nil, err
		}
		if object == nil {
			continue
		}
		for _, finalizer := range object.Finalizers {
			namespace, migration, ours := strings.Cut(finalizer, holdDomain)
			if hold := (Hold{namespace, types.UID(migration)}); ours && !slices.Contains(holds, hold) {
				holds = append(holds, hold)
			}
		}
	}
	return holds, nil
}
