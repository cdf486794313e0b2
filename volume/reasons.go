package volume

import "github.com/belay-k8s/belay/internal/volume"

// Reasons why a volume stays on a node, beside belay.ReasonPodRunning and
// belay.ReasonFencingRequired.
const (
	// ReasonStillMounted: a Ready node lists the volume in status.volumesInUse.
	ReasonStillMounted = volume.ReasonStillMounted
	// ReasonPluginMissing: the driver's node plugin has gone, so the volume
	// cannot be unmounted.
	ReasonPluginMissing = volume.ReasonPluginMissing
	// ReasonTaintMissing: the node is fenced, but without the out-of-service
	// taint Kubernetes waits for it to unmount.
	ReasonTaintMissing = volume.ReasonTaintMissing
	// ReasonDetachPending: nothing uses the volume, and Kubernetes has yet to
	// delete the VolumeAttachment.
	ReasonDetachPending = volume.ReasonDetachPending
	// ReasonDetaching: the VolumeAttachment is being deleted, and waits for the driver.
	ReasonDetaching = volume.ReasonDetaching
	// ReasonDetachFailing: the driver reports an error when it detaches.
	ReasonDetachFailing = volume.ReasonDetachFailing
	// ReasonWouldHandOver: releasing this node would hand the volume to one that
	// has no running workload for it.
	ReasonWouldHandOver = volume.ReasonWouldHandOver
	// ReasonUnverified: no backend can confirm that the volume is detached.
	ReasonUnverified = volume.ReasonUnverified
)

// What a sweep looks for.
const (
	// ReasonNodeGone: a VolumeAttachment names a node that no longer exists.
	ReasonNodeGone = volume.ReasonNodeGone
	// ReasonOrphaned: the storage system has the volume published to a node for
	// which there is neither a VolumeAttachment nor a pod.
	ReasonOrphaned = volume.ReasonOrphaned
	// ReasonAttachedTwice: a volume for one node at a time is attached to two,
	// and its workload has left this one.
	ReasonAttachedTwice = volume.ReasonAttachedTwice
	// ReasonDiskUnmounted: no pod keeps a hotplugged disk on its guest's node.
	ReasonDiskUnmounted = volume.ReasonDiskUnmounted
	// ReasonLocked: the lock that belay holds while it removes an orphan still stands.
	ReasonLocked = volume.ReasonLocked
)

// Further reasons that an inspection gives.
const (
	// ReasonAttaching: a pod waits for the volume to be attached.
	ReasonAttaching = volume.ReasonAttaching
	// ReasonAttachFailing: the driver reports an error when it attaches.
	ReasonAttachFailing = volume.ReasonAttachFailing
	// ReasonNotPublished: a VolumeAttachment says "attached", and the storage
	// system has no such request.
	ReasonNotPublished = volume.ReasonNotPublished
	// ReasonClaimMissing: there is no claim of that name.
	ReasonClaimMissing = volume.ReasonClaimMissing
	// ReasonClaimUnbound: the claim has no volume yet.
	ReasonClaimUnbound = volume.ReasonClaimUnbound
	// ReasonClaimInUse: a pod keeps a deleted claim from going.
	ReasonClaimInUse = volume.ReasonClaimInUse
	// ReasonPVMissing: a claim or a VolumeAttachment names a PersistentVolume
	// that does not exist.
	ReasonPVMissing = volume.ReasonPVMissing
	// ReasonBackendVolumeMissing: the storage system has no volume of a
	// PersistentVolume's handle.
	ReasonBackendVolumeMissing = volume.ReasonBackendVolumeMissing
)
