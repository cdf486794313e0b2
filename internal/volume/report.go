package volume

import (
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/kube"
)

// Report is a snapshot of one volume, from its pods down to its backend. It is a
// plain value, and its methods do no I/O.
type Report struct {
	// Volume has no Handle if its PersistentVolume is missing or not CSI, and
	// no PV if only the backend knows it.
	Volume Volume
	// Claim has no State if no claim belongs to the volume.
	Claim Claim
	// Users are the pods that name the claim, in any phase, and the launchers of a VM
	// into which it was hotplugged.
	Users []User
	// Attachments has an entry, sorted by node, wherever there is a pod, a
	// mount, a VolumeAttachment or a trace in the backend.
	Attachments []Attachment
	// Shared means that the PersistentVolume may be used on many nodes at once.
	Shared bool
	// PVMissing means that a claim or an attachment names a PersistentVolume
	// that does not exist.
	PVMissing bool
	// Backend is nil if the driver has none, or if BackendMissing: the backend
	// was asked, and does not have the volume.
	Backend        BackendState
	BackendMissing bool
}

// User is a pod that names a claim.
type User struct {
	Pod belay.Ref
	// Node is empty until the pod is scheduled.
	Node    string
	Stopped bool
}

// On returns the volume's attachment on the node, if it has any trace there.
func (r Report) On(node string) (Attachment, bool) {
	for _, a := range r.Attachments {
		if a.Node == node {
			return a, true
		}
	}
	return Attachment{}, false
}

// Blockers returns everything that is stuck or under way. A volume that is
// attached just where its pods are has nothing.
func (r Report) Blockers() []belay.Blocker {
	blockers := r.ClaimBlockers()
	for _, a := range r.Attachments {
		blockers = append(blockers, r.BlockersOn(a.Node)...)
	}
	if r.Backend != nil {
		blockers = append(blockers, r.Backend.Diagnose()...)
	}
	return withoutRepeats(blockers)
}

// ClaimBlockers returns the part of Blockers that is about the claim and its
// PersistentVolume.
func (r Report) ClaimBlockers() []belay.Blocker {
	claim := kube.Claims.Ref(r.Claim.Namespace, r.Claim.Name)
	var blockers []belay.Blocker
	switch {
	case r.Claim.State == ClaimMissing:
		blockers = append(blockers, belay.Blocker{
			Reason: ReasonClaimMissing, Object: claim,
			Message: "There is no claim of this name.", Remedy: "Create it, or correct the name.",
		})
	case r.Claim.State == ClaimUnbound:
		blockers = append(blockers, belay.Blocker{
			Reason: ReasonClaimUnbound, Object: claim,
			Message: "The claim is not bound to a volume.", Remedy: "Read its Events: it waits for its provisioner, or for its first pod.",
		})
	case r.PVMissing:
		blockers = append(blockers, r.pvMissing())
	case r.BackendMissing && r.Volume.PV != "":
		blockers = append(blockers, belay.Blocker{
			Reason: ReasonBackendVolumeMissing, Object: kube.Volumes.Ref("", r.Volume.PV),
			Message: fmt.Sprintf("The storage system of driver %s has no volume %q.", r.Volume.Driver, r.Volume.Handle),
			Remedy:  "Check the volumeHandle. If the volume was deleted, restore it from a backup.",
		})
	}
	if pvc := r.Claim.Object; pvc != nil && pvc.DeletionTimestamp != nil {
		blockers = append(blockers, r.terminating(claim)...)
	}
	return blockers
}

func (r Report) pvMissing() belay.Blocker {
	return belay.Blocker{
		Reason: ReasonPVMissing, Object: kube.Volumes.Ref("", r.Volume.PV),
		Message: "The PersistentVolume does not exist, and a driver needs it to attach or detach.",
		Remedy:  "Re-create it with the same name, driver and volumeHandle, and the reclaim policy Retain.",
	}
}

// terminating follows kubernetes.io/pvc-protection, which counts every scheduled
// pod, even one that has finished.
func (r Report) terminating(claim belay.Ref) []belay.Blocker {
	var blockers []belay.Blocker
	for _, user := range r.Users {
		if user.Node == "" {
			continue
		}
		blocker := belay.Blocker{
			Reason: ReasonClaimInUse, Object: user.Pod,
			Message: fmt.Sprintf("The pod uses claim %s, which is being deleted.", claim.Name),
			Remedy:  "Stop the workload that owns the pod. Keep the claim's finalizers: they protect a disk in use.",
		}
		if user.Stopped {
			blocker.Remedy = "The pod has finished: delete it."
		}
		blockers = append(blockers, blocker)
	}
	if len(blockers) > 0 {
		return blockers
	}
	return []belay.Blocker{{
		Reason: finalizer.ReasonFinalizerPending, Object: claim,
		Message: fmt.Sprintf("No pod uses the claim, which waits for the finalizers %q.", r.Claim.Object.Finalizers),
		Remedy:  "Check the controllers that own them.",
	}}
}

// BlockersOn returns the part of Blockers that is about one node: why the volume
// has not arrived there if a pod wants it, and otherwise why it has not left.
func (r Report) BlockersOn(node string) []belay.Blocker {
	a, found := r.On(node)
	switch {
	case !found:
		return nil
	case a.live() && (a.Locked || a.unmounted):
		return append(a.lock(), a.losing()...)
	case a.live() && !a.Deleting():
		return r.arriving(a)
	}
	return append(r.findings(a), r.holding(a)...)
}

func (r Report) arriving(a Attachment) []belay.Blocker {
	switch {
	case r.unpublished(a):
		return []belay.Blocker{{
			Reason: ReasonNotPublished, Object: a.Ref(),
			Message: fmt.Sprintf("Kubernetes shows volume %s attached to node %s, but the storage system has no such request.", r.Volume.PV, a.Node),
			Remedy:  "The attacher will not ask again. Stop the workload that uses the volume there, and start it once this VolumeAttachment has gone. For a VM, abort its migration or stop the VM, and leave its pods.",
		}}
	case !r.attachable(a) || a.Object != nil && a.Object.Status.Attached:
		return nil
	case a.Object != nil && a.Object.Status.AttachError != nil:
		return []belay.Blocker{{
			Reason: ReasonAttachFailing, Object: a.Ref(),
			Message: fmt.Sprintf("Driver %s cannot attach volume %s to node %s: %q.", r.Volume.Driver, r.Volume.PV, a.Node, a.Object.Status.AttachError.Message),
			Remedy:  "Clear the driver's error; its attacher retries.",
		}}
	}
	return []belay.Blocker{{
		Reason: ReasonAttaching, Object: a.Ref(),
		Message: fmt.Sprintf("%s waits for volume %s to be attached to node %s.", a.Pods[0], r.Volume.PV, a.Node),
		Remedy:  "Wait a moment. If it lasts, clear what holds the volume elsewhere, or check the driver's csi-attacher pods.",
	}}
}

// attachable is false if nothing shows that the driver attaches its volumes:
// some, such as NFS, only mount them.
func (r Report) attachable(a Attachment) bool {
	return a.InUse || a.Locked || r.Backend != nil || slices.ContainsFunc(r.Attachments, func(a Attachment) bool { return a.Object != nil })
}

// holding returns what keeps the volume on the node, at every layer.
func (r Report) holding(a Attachment) []belay.Blocker {
	if !r.attachable(a) {
		return nil
	}
	blockers := a.Blockers()
	if r.PVMissing && a.Object != nil {
		blockers = append(blockers, r.pvMissing())
	}
	// Until Kubernetes lets go, the backend is right to hold on.
	if r.Backend == nil || len(blockers) > 0 && !a.Deleting() {
		return blockers
	}
	held := r.Backend.Detached(a.Node)
	if r.orphaned(a) && !a.Unused() && !a.NodeReady {
		blockers = append(blockers, a.fencingRequired())
	}
	return append(blockers, held...)
}

func (r Report) published(node string) bool {
	return r.Backend != nil && slices.Contains(r.Backend.Published(), node)
}

func withoutRepeats(blockers []belay.Blocker) []belay.Blocker {
	seen := make(map[belay.Blocker]bool, len(blockers))
	return slices.DeleteFunc(blockers, func(b belay.Blocker) bool {
		repeated := seen[b]
		seen[b] = true
		return repeated
	})
}
