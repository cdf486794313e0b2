package volume

import (
	"context"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/volume"
)

// ReleaseOptions configure a [Releaser]. With the zero value it only watches
// Kubernetes detach, and reports.
type ReleaseOptions struct {
	// Backends verify each release, at most one for each driver.
	Backends []Backend
	// Evidence says which nodes are fenced. Without it, a volume is released
	// only from a Ready node that has unmounted it.
	Evidence fencing.Reader
	// DeleteAttachments deletes a fenced node's unused VolumeAttachment instead of waiting
	// for Kubernetes to. It needs delete on volumeattachments.
	DeleteAttachments bool
	// RemoveOrphans withdraws from the backend what was published for a
	// VolumeAttachment that has gone without a detach, and releases any lock that
	// an earlier removal has left.
	RemoveOrphans bool
	// FinalizerGrace is how long [Releaser.RemoveFinalizer] leaves a deleted
	// VolumeAttachment to its attacher. The default is a minute.
	FinalizerGrace time.Duration
	// DryRun returns the actions without making them.
	DryRun bool
}

// Releaser takes volumes off nodes that no longer use them. It never stops a pod.
//
// A step makes requests per kind of object, as [Inspector.All] does, and needs the
// same RBAC; only a volume that is about to be written is read again on its own.
// It is safe for concurrent use. Keep it between steps: it remembers a refused
// write, and waits before trying it again.
type Releaser volume.Releaser

// NewReleaser returns a Releaser. It does no I/O.
func NewReleaser(host belay.Host, opts ReleaseOptions) (*Releaser, error) {
	releaser, err := volume.NewReleaser(host, volume.ReleaseOptions(opts))
	return (*Releaser)(releaser), err
}

// Step releases the volumes of a node, which may have been deleted. It is done
// when none has a pod, a VolumeAttachment or a trace in its backend there.
func (r *Releaser) Step(ctx context.Context, node string) (belay.Progress, error) {
	return (*volume.Releaser)(r).Step(ctx, node)
}

// Sweep looks through the cluster for attachments whose node is gone, orphans in
// a backend, volumes attached twice with no migration, hotplugged disks that have
// lost their pod, and detaches and migrations that have yet to finish. It returns
// each as a blocker, and repairs those that the options allow and that are proven
// unused. It is done when it finds none. Given nodes, it keeps to what is on those.
//
// RequeueAfter is a second while something is on its way out, and longer when all
// that is left waits for a person.
func (r *Releaser) Sweep(ctx context.Context, nodes ...string) (belay.Progress, error) {
	return (*volume.Releaser)(r).Sweep(ctx, nodes...)
}

// RemoveFinalizer frees a deleted VolumeAttachment whose driver cannot confirm a detach
// that has in fact happened. It removes the attacher's finalizer and no other, and leaves
// an Event. The grace must have passed, the node must be fenced, no pod may want the
// volume there, and the backend must show it detached.
func (r *Releaser) RemoveFinalizer(ctx context.Context, attachment string) (belay.Progress, error) {
	return (*volume.Releaser)(r).RemoveFinalizer(ctx, attachment)
}
