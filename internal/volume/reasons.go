package volume

import (
	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/guest"
)

// Reasons why a volume stays on a node, beside [belay.ReasonPodRunning] and
// [belay.ReasonFencingRequired].
const (
	ReasonStillMounted  belay.Reason = "StillMounted"
	ReasonPluginMissing belay.Reason = "CSIPluginMissing"
	ReasonTaintMissing  belay.Reason = "OutOfServiceTaintMissing"
	ReasonDetachPending belay.Reason = "DetachPending"
	ReasonDetaching     belay.Reason = "Detaching"
	ReasonDetachFailing belay.Reason = "DetachFailing"
	ReasonWouldHandOver belay.Reason = "WouldHandOver"
	ReasonUnverified    belay.Reason = "DetachUnverified"
)

// What a sweep looks for.
const (
	ReasonNodeGone      belay.Reason = "AttachedNodeGone"
	ReasonOrphaned      belay.Reason = "OrphanedAttachment"
	ReasonAttachedTwice belay.Reason = "AttachedTwice"
	ReasonDiskUnmounted              = guest.ReasonDiskUnmounted
	ReasonLocked        belay.Reason = "AttachmentLocked"
)

// Further reasons that an inspection gives.
const (
	ReasonAttaching            belay.Reason = "Attaching"
	ReasonAttachFailing        belay.Reason = "AttachFailing"
	ReasonNotPublished         belay.Reason = "AttachmentNotPublished"
	ReasonClaimMissing         belay.Reason = "ClaimMissing"
	ReasonClaimUnbound         belay.Reason = "ClaimUnbound"
	ReasonClaimInUse           belay.Reason = "ClaimInUse"
	ReasonPVMissing            belay.Reason = "PersistentVolumeMissing"
	ReasonBackendVolumeMissing belay.Reason = "BackendVolumeMissing"
)
