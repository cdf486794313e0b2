package volume

import (
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
)

// orphaned is sound only because the backend is read first: an attach starts
// with its pod and its VolumeAttachment, so those are seen if its ticket is.
func (r Report) orphaned(a Attachment) bool {
	return a.Object == nil && len(a.Pods) == 0 && r.published(a.Node)
}

// unpublished is the converse: Kubernetes believes in an attachment that the
// backend was never asked for, or has lost.
func (r Report) unpublished(a Attachment) bool {
	return a.Object != nil && a.Object.Status.Attached && !a.Deleting() && r.Backend != nil && !r.published(a.Node)
}

func (r Report) disagrees(a Attachment) bool { return r.orphaned(a) || r.unpublished(a) }

// exclusive reports whether the volume serves one node at a time. Access modes
// do not tell: a migratable disk is ReadWriteMany.
func (r Report) exclusive() bool {
	return !r.Shared || r.Backend != nil && slices.ContainsFunc(r.Attachments, func(a Attachment) bool {
		return len(r.Backend.HandsOverTo(a.Node)) > 0
	})
}

// findings returns what a sweep looks for. A live migration is not among them,
// as it has a pod on both nodes.
func (r Report) findings(a Attachment) []belay.Blocker {
	switch {
	case a.Locked:
		return a.lock()
	case len(a.losing()) > 0:
		return a.losing()
	case r.orphaned(a):
		return []belay.Blocker{{
			Reason: ReasonOrphaned, Object: r.Backend.Ref(),
			Message: fmt.Sprintf("The volume is published to node %s, where there is no VolumeAttachment and no pod.", a.Node),
			Remedy:  "Nothing will withdraw it unasked: run `kubectl belay sweep --repair`.",
		}}
	case a.Object == nil:
		return nil
	case a.NodeGone:
		return []belay.Blocker{{
			Reason: ReasonNodeGone, Object: a.Ref(),
			Message: fmt.Sprintf("Volume %s is attached to node %s, which no longer exists.", r.Volume.PV, a.Node),
			Remedy:  fmt.Sprintf("Make sure that the machine is off. Run `kubectl belay fence %s --attest --node-deleted --reason TEXT`, then `kubectl belay sweep --repair`.", a.Node),
		}}
	case !a.wanted() && r.exclusive():
		return r.attachedElsewhere(a)
	}
	return nil
}

// attachedElsewhere names the other node, by preference the workload's.
func (r Report) attachedElsewhere(a Attachment) (found []belay.Blocker) {
	for _, other := range r.Attachments {
		switch {
		case other.Node == a.Node || other.Object == nil:
		case other.wanted():
			return []belay.Blocker{{
				Reason: ReasonAttachedTwice, Object: a.Ref(),
				Message: fmt.Sprintf("Volume %s is used on node %s, but is still attached to node %s.", r.Volume.PV, other.Node, a.Node),
				Remedy:  fmt.Sprintf("Clear the other blockers on node %s, and Kubernetes detaches it there. Leave node %s alone: the workload is there.", a.Node, other.Node),
			}}
		default:
			found = []belay.Blocker{{
				Reason: ReasonAttachedTwice, Object: a.Ref(),
				Message: fmt.Sprintf("Volume %s is attached to nodes %s and %s, and no pod stays on either.", r.Volume.PV, a.Node, other.Node),
				Remedy:  "Clear the other blockers, and Kubernetes detaches it. For a node that is fenced, run `kubectl belay sweep --repair`.",
			}}
		}
	}
	return found
}

// leaving reports whether Kubernetes has asked for the volume to leave the node, or
// has let go of it, and the driver or its backend has yet to finish.
func (r Report) leaving(a Attachment) bool {
	if len(a.Pods) > 0 || a.Object != nil {
		return len(a.Pods) == 0 && a.Deleting()
	}
	return r.Backend != nil && !r.published(a.Node) && len(r.Backend.Detached(a.Node)) > 0
}

// migrator is the state of a backend that migrates volumes live.
type migrator interface{ NoMigration() []belay.Blocker }

// abandonedMigration returns what is left of a migration that no two nodes ask for.
func (r Report) abandonedMigration() []belay.Blocker {
	state, migrates := r.Backend.(migrator)
	asking := slices.DeleteFunc(slices.Clone(r.Attachments), func(a Attachment) bool {
		return a.Object == nil && len(a.Pods) == 0 && !r.published(a.Node)
	})
	if !migrates || len(asking) > 1 {
		return nil
	}
	left := state.NoMigration()
	if len(left) == 0 {
		return nil
	}
	return append(r.Backend.Diagnose(), left...)
}
