package volume

import "github.com/belay-k8s/belay"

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
)
