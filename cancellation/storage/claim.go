package storage

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	volumelonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// The aborts of an expansion and of a clone both delete a claim, and must be able to bring
// it back. So one write first sets the volume to Retain and records the claim on it. Only
// an administrator can edit that record; a token at most says which volume to look at.
const (
	annotationRecord = "cancellation.harvesterhci.io/claim"
	annotationKept   = "cancellation.harvesterhci.io/kept"
)

var statefulSets = kube.Resource[appsv1.StatefulSet]{GVR: appsv1.SchemeGroupVersion.WithResource("statefulsets"), Kind: "StatefulSet"}

type record struct {
	Operation string                               `json:"operation"`
	Policy    corev1.PersistentVolumeReclaimPolicy `json:"reclaimPolicy"`
	// UID and Version are of the one state of the claim that may be deleted.
	UID     types.UID `json:"uid"`
	Version string    `json:"resourceVersion"`
	// Claim is what replaces it.
	Claim *corev1.PersistentVolumeClaim `json:"claim"`
}

// binding is a claim and its volume, as one step sees them.
type binding struct {
	client    *kube.Client
	operation string
	subject   cancellation.Subject
	// claim is nil once it is gone, and successor is then any other of its name.
	claim, successor *corev1.PersistentVolumeClaim
	// volume is nil unless it is Longhorn's, and is or was the claim's.
	volume  *corev1.PersistentVolume
	backend *longhorn.Volume
	// record is the volume's, whoever wrote it.
	record record
}

// observeBinding reads the volume after the claim, and the rest after the volume. Its
// name is needed once the claim has gone.
func observeBinding(ctx context.Context, c *kube.Client, name string, seen operation.Seen[corev1.PersistentVolumeClaim], volumeName string) (*binding, error) {
	b := &binding{client: c, operation: name, subject: seen.Subject, claim: seen.Object}
	if b.claim != nil {
		volumeName = b.claim.Spec.VolumeName
	}
	if volumeName == "" {
		return b, nil
	}
	volume, err := kube.Volumes.Get(ctx, c, "", volumeName)
	if volume == nil || volume.Spec.CSI == nil || volume.Spec.CSI.Driver != volumelonghorn.Driver || b.claim != nil && boundTo(volume) != b.claim.UID {
		return b, err
	}
	b.volume = volume
	if text, ok := volume.Annotations[annotationRecord]; ok {
		if err := json.Unmarshal([]byte(text), &b.record); err != nil || b.record.Claim == nil || b.record.Policy == "" {
			return nil, kube.Invalid(kube.Volumes.RefTo(volume), fmt.Errorf("annotation %s is not as belay wrote it", annotationRecord))
		}
	}
	if b.claim == nil {
		if b.successor, err = kube.Claims.Get(ctx, c, b.subject.Namespace, b.subject.Name); err != nil {
			return nil, err
		}
	}
	if b.backend, err = longhorn.Volumes.Get(ctx, c, c.LonghornNamespace, volume.Spec.CSI.VolumeHandle); b.backend == nil && err == nil {
		err = checkLonghorn(ctx, c)
	}
	return b, err
}

func boundTo(volume *corev1.PersistentVolume) types.UID {
	return ptr.Deref(volume.Spec.ClaimRef, corev1.ObjectReference{}).UID
}

// recorded reports whether this operation has begun to take the claim away.
func (b *binding) recorded() bool {
	uid, _ := leases.SplitUID(b.subject.UID)
	return b.record.Operation == b.operation && b.record.UID == uid && b.record.Claim.Namespace == b.subject.Namespace && b.record.Claim.Name == b.subject.Name
}

// remove plans the next write that takes the claim away, unless something uses it.
func (b *binding) remove(ctx context.Context, u *operation.Undo, why string) error {
	if deleting(b.claim) {
		remains(u, kube.Claims, b.claim, "Stop whatever has begun to use it.")
		return nil
	}
	if err := b.refuseIfUsed(ctx, u); err != nil {
		return err
	}
	switch {
	case len(u.Blockers) > 0:
		b.giveUp(u)
	case b.volume == nil || b.recorded() && b.record.Version == b.claim.ResourceVersion && b.volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain:
		u.Writes = append(u.Writes, operation.Write{Action: belay.Action{Verb: "delete", Object: b.subject.Ref(), Detail: why}, Do: b.deleteClaim})
	case b.record.UID == b.claim.UID && !b.recorded():
		u.Block(ReasonAwaited, b.subject.Ref(), fmt.Sprintf("The abort of its %s has begun.", b.record.Operation), "Let that end.")
	default:
		return b.retain(ctx, u, why)
	}
	return nil
}

func (b *binding) refuseIfUsed(ctx context.Context, u *operation.Undo) error {
	const remedy = "Let the operation finish, or take the claim away from it."
	if owner := metav1.GetControllerOf(b.claim); owner != nil {
		u.Block(ReasonRefused, b.subject.Ref(), fmt.Sprintf("The abort deletes the claim, which belongs to %s %s.", owner.Kind, owner.Name), remedy)
	}
	pods, err := kube.Pods.List(ctx, b.client, b.claim.Namespace, kube.All)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		if slices.Contains(kube.PodClaims(pod), b.claim.Name) {
			u.Block(ReasonRefused, kube.Pods.RefTo(pod), "The abort deletes the claim, which this pod uses.", remedy)
		}
	}
	sets, err := statefulSets.List(ctx, b.client, b.claim.Namespace, kube.All)
	if err != nil {
		return err
	}
	for _, set := range sets {
		if makesClaim(set, b.claim.Name) {
			u.Block(ReasonRefused, statefulSets.RefTo(set), "The abort deletes the claim, which this StatefulSet could replace with an empty one.", remedy)
		}
	}
	vms, err := kubevirt.VMs.List(ctx, b.client, b.claim.Namespace, kube.All)
	for _, vm := range vms {
		if slices.Contains(vm.Spec.Template.Spec.Claims(), b.claim.Name) {
			u.Block(ReasonRefused, kubevirt.VMs.RefTo(vm), "The abort deletes the claim, which this VM names.", remedy)
		}
	}
	return kube.UnlessAbsent(err)
}

// makesClaim ignores the number of replicas, which can change at any time.
func makesClaim(set *appsv1.StatefulSet, name string) bool {
	return slices.ContainsFunc(set.Spec.VolumeClaimTemplates, func(template corev1.PersistentVolumeClaim) bool {
		ordinal, ok := strings.CutPrefix(name, template.Name+"-"+set.Name+"-")
		_, err := strconv.ParseUint(ordinal, 10, 32)
		return ok && err == nil
	})
}

func (b *binding) retain(ctx context.Context, u *operation.Undo, why string) error {
	claim := &corev1.PersistentVolumeClaim{Spec: *b.claim.Spec.DeepCopy(), ObjectMeta: metav1.ObjectMeta{
		Namespace: b.claim.Namespace, Name: b.claim.Name, Labels: b.claim.Labels, Annotations: maps.Clone(b.claim.Annotations), OwnerReferences: b.claim.OwnerReferences,
	}}
	maps.DeleteFunc(claim.Annotations, func(key, _ string) bool {
		return key == annotations.AbortReason || strings.HasPrefix(key, "pv.kubernetes.io/") // The binder's marks.
	})
	claim.Spec.Resources.Requests = b.volume.Spec.Capacity
	// Admission comes before the check of the name. A quota has room once the claim has gone.
	if _, err := kube.Claims.DryRunCreate(ctx, b.client, claim); err != nil && !apierrors.IsAlreadyExists(err) && !strings.Contains(err.Error(), "exceeded quota") {
		return err
	}
	text, err := json.Marshal(record{
		Operation: b.operation, Policy: cmp.Or(b.record.Policy, b.volume.Spec.PersistentVolumeReclaimPolicy), UID: b.claim.UID, Version: b.claim.ResourceVersion, Claim: claim,
	})
	u.Patch(described(kube.Volumes), b.volume, recordPatch(string(text), corev1.PersistentVolumeReclaimRetain), "to retain it, and then delete its claim: "+why)
	return err
}

func recordPatch(record any, policy corev1.PersistentVolumeReclaimPolicy) kube.Fields {
	return kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{annotationRecord: record}}, "spec": kube.Fields{"persistentVolumeReclaimPolicy": policy}}
}

// deleteClaim orphans what the claim owns, as Harvester's snapshots of it.
func (b *binding) deleteClaim(ctx context.Context) error {
	return kube.Claims.Orphan(ctx, b.client, b.claim)
}

// giveUp drops the record of a claim that stays. Another process may be about to delete it
// as recorded, so the claim is changed first, which makes that deletion fail.
func (b *binding) giveUp(u *operation.Undo) {
	switch {
	case !b.recorded():
	case b.record.Version == b.claim.ResourceVersion:
		u.Patch(described(kube.Claims), b.claim, kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{annotationKept: b.record.Version}}}, "so that no deletion can still land")
	default:
		b.forget(u)
	}
}

// sealed holds back the outcome of an abort that leaves the claim until the volume has been
// changed. Another process may be about to write a record, which nobody would then remove.
func (b *binding) sealed(token cancellation.Token, status operation.Status) operation.Status {
	mark := string(b.subject.UID)
	if status.Finished == "" || token.State != cancellation.Cancelled || b.claim == nil || b.volume == nil || b.volume.Annotations[annotationKept] == mark {
		return status
	}
	return operation.Status{Undo: func(context.Context) (u operation.Undo, _ error) {
		u.Patch(described(kube.Volumes), b.volume, kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{annotationKept: mark}}}, "so that no record can still land")
		return u, nil
	}}
}

func (b *binding) forget(u *operation.Undo) {
	u.Patch(described(kube.Volumes), b.volume, recordPatch(nil, b.record.Policy), "to set its reclaim policy back to "+string(b.record.Policy))
}

// restore plans the next write that gives the volume the claim of its record.
func (b *binding) restore(u *operation.Undo) {
	ref, phase := b.volume.Spec.ClaimRef, b.volume.Status.Phase
	switch {
	case b.successor != nil && b.successor.UID == boundTo(b.volume) && phase == corev1.VolumeBound && b.successor.Status.Phase == corev1.ClaimBound:
		b.forget(u)
	case b.successor != nil && b.successor.Spec.VolumeName != b.volume.Name && b.successor.UID != boundTo(b.volume):
		u.Block(ReasonRefused, b.subject.Ref(), fmt.Sprintf("Another claim has taken the name, so volume %s is retained without one.", b.volume.Name),
			"Move any data off that claim, and delete it.")
	case ref != nil && (ref.Namespace != b.subject.Namespace || ref.Name != b.subject.Name):
		u.Block(ReasonRefused, kube.Volumes.RefTo(b.volume), "It has been given to another claim.",
			fmt.Sprintf("Remove its annotation %s, and set its reclaim policy back to %s.", annotationRecord, b.record.Policy))
	case boundTo(b.volume) != "" && (b.successor == nil || b.successor.UID != ref.UID):
		// The name stays, so that no other claim can take the volume.
		u.Patch(described(kube.Volumes), b.volume, kube.Fields{"spec": kube.Fields{"claimRef": kube.Fields{"uid": nil, "resourceVersion": nil}}}, "to reserve it for its new claim")
	case b.successor == nil && phase == corev1.VolumeAvailable:
		u.Writes = append(u.Writes, operation.Write{
			Action: belay.Action{Verb: "create", Object: b.subject.Ref(), Detail: "again, for volume " + b.volume.Name},
			Do: func(ctx context.Context) error {
				_, err := kube.Claims.Create(ctx, b.client, b.record.Claim)
				if apierrors.IsAlreadyExists(err) {
					return kube.ErrChanged
				}
				return err
			},
		})
	default:
		u.Block(ReasonAwaited, kube.Volumes.RefTo(b.volume), "Kubernetes has yet to bind it to its new claim.", "Check kube-controller-manager.")
	}
}
