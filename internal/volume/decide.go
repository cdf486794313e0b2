package volume

import (
	"fmt"

	"github.com/belay-k8s/belay"
)

// allowedWrites are the writes that the host has asked for.
type allowedWrites struct{ deleteAttachments, removeOrphans bool }

// removal is a write that takes a volume off a node.
type removal int

const (
	removeNothing removal = iota
	removeAttachment
	removeOrphan
	removeLock
)

// candidate returns the write that the attachment's own node allows.
func (p allowedWrites) candidate(r Report, a Attachment) removal {
	switch {
	case p.removeOrphans && a.Locked:
		return removeLock
	case r.Volume.Handle == "" || !a.Unused():
		return removeNothing
	case p.removeOrphans && r.orphaned(a):
		return removeOrphan
	// Without its PersistentVolume, a deleted attachment can never finish. On a node that
	// runs, nothing keeps a pod from mounting the volume just before the deletion lands.
	case p.deleteAttachments && a.Fenced && a.Object != nil && !a.Deleting() && r.Volume.PV != "":
		return removeAttachment
	}
	return removeNothing
}

// decide returns the write to make on the node, or why the other nodes forbid it.
// Taking a migrating volume off its source commits the migration, so that needs a
// workload on a working target.
func (p allowedWrites) decide(r Report, node string) (removal, []belay.Blocker) {
	a, _ := r.On(node)
	write := p.candidate(r, a)
	if write == removeNothing || write == removeLock || r.Backend == nil {
		return write, nil
	}
	for _, name := range r.Backend.HandsOverTo(node) {
		if successor, _ := r.On(name); !successor.live() || successor.Object == nil || successor.Deleting() || !r.published(name) {
			return removeNothing, []belay.Blocker{{
				Reason: ReasonWouldHandOver, Object: r.Backend.Ref(),
				Message: fmt.Sprintf("Releasing node %s would hand the volume over to node %s, where no workload is ready for it.", node, name),
				Remedy:  fmt.Sprintf("If node %s is not Ready, bring it back or fence it. Otherwise abort the migration, and let it roll back.", name),
			}}
		}
	}
	return write, nil
}

// detachProven returns what stands between a deleted VolumeAttachment and the
// removal of its attacher's finalizer, which skips the driver's detach for good.
func detachProven(r Report, node string) []belay.Blocker {
	a, _ := r.On(node)
	switch {
	case !a.Fenced:
		blocker := a.fencingRequired()
		if a.NodeReady {
			blocker.Message = fmt.Sprintf("The node is not fenced, so the driver must detach volume %s itself.", r.Volume.PV)
			blocker.Remedy = "Clear the driver's error; its attacher retries."
		}
		return []belay.Blocker{blocker}
	case len(a.Pods) > 0:
		return a.podBlockers()
	case r.Backend != nil:
		return r.Backend.Detached(node)
	case r.BackendMissing:
		return nil
	}
	return []belay.Blocker{unverified(a.Ref(), r.Volume.Driver)}
}

func unverified(attachment belay.Ref, driver string) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonUnverified, Object: attachment,
		Message: fmt.Sprintf("No backend can confirm that driver %s has detached the volume.", driver),
		Remedy:  "Give belay a backend for that driver, or let the driver finish.",
	}
}
