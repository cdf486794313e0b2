package volume

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
)

// Attachment is what Kubernetes knows about one volume on one node. It is a
// plain value, and its methods do no I/O.
type Attachment struct {
	Volume Volume
	Node   string
	// Object is the VolumeAttachment, or nil if there is none.
	Object *storagev1.VolumeAttachment
	// Locked means that belay's lock has the VolumeAttachment's name, so that
	// nothing can attach here. It lasts a moment, unless its holder died.
	Locked bool
	// Pods are those on the node that use the volume and have not stopped.
	// While there is one, Kubernetes re-creates a deleted VolumeAttachment. A VM's
	// launcher counts for the disks that were hotplugged into it too.
	Pods []belay.Ref
	// Leaving means that there are Pods, and that all are being deleted.
	Leaving bool
	// InUse means that the node reports the volume as mounted.
	InUse bool
	// NodeReady is false also when NodeGone: there is no Node of that name.
	NodeReady, NodeGone bool
	// OutOfService means that the node has the out-of-service taint, so that
	// Kubernetes detaches without waiting for an unmount. It is no evidence.
	OutOfService bool
	// PluginMissing means that the driver has left the node's CSINode, so that
	// nothing there can unmount. [Reader.Attachments] does not look.
	PluginMissing bool
	// Fenced means that there is evidence that the node has stopped, and that it
	// covers Object. [Reader.Attachments] leaves it to [Attachment.SetEvidence].
	Fenced bool

	// unmounted means that the disk is hotplugged here, and has lost its hotplug pod.
	unmounted bool
}

// SetEvidence sets Fenced from the node's evidence, which may be nil. A node whose
// evidence is older than the VolumeAttachment counts as silent.
func (a *Attachment) SetEvidence(evidence *fencing.Evidence) {
	a.Fenced = evidence != nil && (a.Object == nil || evidence.Covers(a.Object.CreationTimestamp.Time))
	if evidence != nil && !a.Fenced {
		a.NodeReady = false
	}
}

func (a *Attachment) addPod(pod *corev1.Pod) {
	a.Leaving = pod.DeletionTimestamp != nil && (a.Leaving || len(a.Pods) == 0)
	a.Pods = append(a.Pods, kube.Pods.RefTo(pod))
}

// wanted reports whether a pod means to go on using the volume here.
func (a Attachment) wanted() bool { return len(a.Pods) > 0 && !a.Leaving }

// live reports whether the volume is wanted on a node that works.
func (a Attachment) live() bool { return a.wanted() && a.NodeReady && !a.Fenced }

// Ref names the VolumeAttachment, whether or not it exists.
func (a Attachment) Ref() belay.Ref {
	if a.Object != nil {
		return kube.Attachments.RefTo(a.Object)
	}
	return kube.Attachments.Ref("", a.Volume.attachmentName(a.Node))
}

// Deleting reports whether the VolumeAttachment exists and is being deleted.
func (a Attachment) Deleting() bool { return a.Object != nil && a.Object.DeletionTimestamp != nil }

// Unused reports whether it is proven that nothing on the node uses the volume:
// no pod wants it, and the node is fenced, or is Ready and has unmounted it.
// Nothing may be removed from a node without this.
func (a Attachment) Unused() bool {
	return len(a.Pods) == 0 && (a.Fenced || a.NodeReady && !a.InUse)
}

// Blockers returns what keeps the volume on the node. With none, it has left as
// far as Kubernetes knows; the storage system may still hold it there. A silent
// node that had it mounted blocks even after Kubernetes has forced a detach.
func (a Attachment) Blockers() []belay.Blocker {
	blockers := a.lock()
	if a.Deleting() {
		blockers = append(blockers, a.detaching())
	}
	switch {
	case !a.NodeReady && !a.Fenced && (len(a.Pods) > 0 || a.InUse || a.Object != nil && a.NodeGone):
		return append(blockers, a.fencingRequired())
	case len(a.losing()) > 0:
		return append(blockers, a.losing()...)
	case len(a.Pods) > 0:
		return append(blockers, a.podBlockers()...)
	case a.InUse && !a.Fenced:
		return append(blockers, a.mounted())
	case a.Object == nil || a.Deleting():
		return blockers
	case a.InUse && !a.OutOfService:
		return append(blockers, belay.Blocker{
			Reason: ReasonTaintMissing, Object: kube.Nodes.Ref("", a.Node),
			Message: fmt.Sprintf("The node is fenced, but Kubernetes still waits for it to unmount volume %s.", a.Volume.PV),
			Remedy:  fmt.Sprintf("Run `kubectl belay fence %s --failover`, which adds the taint %s.", a.Node, corev1.TaintNodeOutOfService),
		})
	}
	remedy := "Wait a moment. If it lasts, restart kube-controller-manager, which then detaches what no pod wants."
	if a.Fenced {
		remedy = "Wait a moment. If it lasts, check kube-controller-manager, or run `kubectl belay repair attachment volumeattachment/" + a.Ref().Name + "`."
	}
	return append(blockers, belay.Blocker{
		Reason: ReasonDetachPending, Object: a.Ref(),
		Message: fmt.Sprintf("Nothing uses volume %s on node %s, and Kubernetes has yet to detach it.", a.Volume.PV, a.Node),
		Remedy:  remedy,
	})
}

// losing names a disk that Kubernetes takes, or has taken, from a running guest.
func (a Attachment) losing() []belay.Blocker {
	if !a.unmounted || !a.live() {
		return nil
	}
	return []belay.Blocker{guest.DiskUnmounted(a.Volume.Claim.Namespace, a.Volume.Claim.Name, a.Node)}
}

func (a Attachment) lock() []belay.Blocker {
	if !a.Locked {
		return nil
	}
	return []belay.Blocker{{
		Reason: ReasonLocked, Object: a.Ref(),
		Message: fmt.Sprintf("It is belay's lock, which keeps volume %s off node %s while a ticket is removed.", a.Volume.Handle, a.Node),
		Remedy:  "Wait a moment. If it lasts, run `kubectl belay sweep --repair`. Do not strip its finalizer: the removal may still be on its way.",
	}}
}

func (a Attachment) detaching() belay.Blocker {
	if failure := a.Object.Status.DetachError; failure != nil {
		blocker := belay.Blocker{
			Reason: ReasonDetachFailing, Object: a.Ref(),
			Message: fmt.Sprintf("Driver %s cannot detach volume %s from node %s: %q.", a.Object.Spec.Attacher, a.Volume.PV, a.Node, failure.Message),
			Remedy:  "Clear the driver's error; its attacher retries. Do not strip the finalizer: that skips the detach.",
		}
		if a.Fenced {
			blocker.Remedy = fmt.Sprintf("The node is fenced: run `kubectl belay repair attachment volumeattachment/%s`, which checks that the storage has detached.", a.Object.Name)
		}
		return blocker
	}
	return belay.Blocker{
		Reason: ReasonDetaching, Object: a.Ref(),
		Message: fmt.Sprintf("Driver %s has yet to detach volume %s from node %s.", a.Object.Spec.Attacher, a.Volume.PV, a.Node),
		Remedy:  "Wait a moment. If it lasts, check the driver's csi-attacher pods. Do not strip the finalizer: that skips the detach.",
	}
}

func (a Attachment) fencingRequired() belay.Blocker {
	state := "is not Ready"
	if a.NodeGone {
		state = "has left the cluster"
	}
	return belay.Blocker{
		Reason: belay.ReasonFencingRequired, Object: kube.Nodes.Ref("", a.Node),
		Message: fmt.Sprintf("The node %s, and may still write to volume %s.", state, a.Volume.PV),
		Remedy:  "Bring the node back, or fence it: power it off and record the evidence, as `kubectl belay fence --attest` does.",
	}
}

func (a Attachment) podBlockers() []belay.Blocker {
	blockers := make([]belay.Blocker, 0, len(a.Pods)+1)
	for _, pod := range a.Pods {
		blocker := belay.Blocker{
			Reason: belay.ReasonPodRunning, Object: pod,
			Message: fmt.Sprintf("The pod keeps volume %s on node %s.", a.Volume.PV, a.Node),
			Remedy:  "Stop or move its workload; for a VM, act on the VM and leave its pods. Do not delete the VolumeAttachment: that pulls the disk from under the pod.",
		}
		if a.Fenced {
			blocker.Remedy = "The node is fenced: force-delete the pod, as a failover does."
		}
		blockers = append(blockers, blocker)
	}
	if a.PluginMissing && a.InUse && !a.Fenced {
		blockers = append(blockers, a.mounted())
	}
	return blockers
}

func (a Attachment) mounted() belay.Blocker {
	if a.PluginMissing {
		return belay.Blocker{
			Reason: ReasonPluginMissing, Object: kube.Nodes.Ref("", a.Node),
			Message: fmt.Sprintf("The node plugin of driver %s is not registered, so nothing can unmount volume %s.", a.Volume.Driver, a.Volume.PV),
			Remedy:  "Bring the plugin's pod back. If a NoExecute taint evicted it, remove the taint or let the plugin tolerate it.",
		}
	}
	return belay.Blocker{
		Reason: ReasonStillMounted, Object: kube.Nodes.Ref("", a.Node),
		Message: fmt.Sprintf("The node still reports volume %s in use.", a.Volume.PV),
		Remedy:  "Wait for the kubelet to unmount it; its log says why it cannot. Detaching a mounted volume can corrupt it.",
	}
}
