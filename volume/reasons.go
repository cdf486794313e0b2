package volume

import (
	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/guest"
)

// Reasons why a volume stays on a node, beside [belay.ReasonPodRunning] and
// [belay.ReasonFencingRequired].
const (
	// ReasonStillMounted: a Ready node lists the volume in status.volumesInUse.
	ReasonStillMounted belay.Reason = "StillMounted"
	// ReasonPluginMissing: the driver's node plugin has gone, so the volume
	// cannot be unmounted.
	ReasonPluginMissing belay.Reason = "CSIPluginMissing"
	// ReasonTaintMissing: the node is fenced, but without the out-of-service
	// taint Kubernetes waits for it to unmount.
	ReasonTaintMissing belay.Reason = "OutOfServiceTaintMissing"
	// ReasonDetachPending: nothing uses the volume, and Kubernetes has yet to
	// delete the VolumeAttachment.
	ReasonDetachPending belay.Reason = "DetachPending"
	// ReasonDetaching: the VolumeAttachment is being deleted, and waits for the driver.
	ReasonDetaching belay.Reason = "Detaching"
	// ReasonDetachFailing: the driver reports an error when it detaches.
	ReasonDetachFailing belay.Reason = "DetachFailing"
	// ReasonWouldHandOver: releasing this node would hand the volume to one that
	// has no running workload for it.
	ReasonWouldHandOver belay.Reason = "WouldHandOver"
	// ReasonUnverified: no backend can confirm that the volume is detached.
	ReasonUnverified belay.Reason = "DetachUnverified"
)

// What a sweep looks for.
const (
	// ReasonNodeGone: a VolumeAttachment names a node that no longer exists.
	ReasonNodeGone belay.Reason = "AttachedNodeGone"
	// ReasonOrphaned: the storage system has the volume published to a node for
	// which there is neither a VolumeAttachment nor a pod.
	ReasonOrphaned belay.Reason = "OrphanedAttachment"
	// ReasonAttachedTwice: a volume for one node at a time is attached to two,
	// and its workload has left this one.
	ReasonAttachedTwice belay.Reason = "AttachedTwice"
	// ReasonDiskUnmounted: no pod keeps a hotplugged disk on its guest's node.
	ReasonDiskUnmounted = guest.ReasonDiskUnmounted
	// ReasonLocked: the lock that belay holds while it removes an orphan still stands.
	ReasonLocked belay.Reason = "AttachmentLocked"
)

// Further reasons that an inspection gives.
const (
	// ReasonAttaching: a pod waits for the volume to be attached.
	ReasonAttaching belay.Reason = "Attaching"
	// ReasonAttachFailing: the driver reports an error when it attaches.
	ReasonAttachFailing belay.Reason = "AttachFailing"
	// ReasonNotPublished: a VolumeAttachment says "attached", and the storage
	// system has no such request.
	ReasonNotPublished belay.Reason = "AttachmentNotPublished"
	// ReasonClaimMissing: there is no claim of that name.
	ReasonClaimMissing belay.Reason = "ClaimMissing"
	// ReasonClaimUnbound: the claim has no volume yet.
	ReasonClaimUnbound belay.Reason = "ClaimUnbound"
	// ReasonClaimInUse: a pod keeps a deleted claim from going.
	ReasonClaimInUse belay.Reason = "ClaimInUse"
	// ReasonPVMissing: a claim or a VolumeAttachment names a PersistentVolume
	// that does not exist.
	ReasonPVMissing belay.Reason = "PersistentVolumeMissing"
	// ReasonBackendVolumeMissing: the storage system has no volume of a
	// PersistentVolume's handle.
	ReasonBackendVolumeMissing belay.Reason = "BackendVolumeMissing"
)
