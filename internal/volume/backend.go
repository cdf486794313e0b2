package volume

import (
	"context"
	"errors"

	"github.com/belay-k8s/belay"
)

// ErrBackendAbsent is what a [Backend] returns when its storage system is not
// installed. Its volumes then get the Kubernetes checks alone.
var ErrBackendAbsent = errors.New("the storage system is not installed")

// Backend is the storage system behind one CSI driver. A VolumeAttachment that
// has gone does not prove that its volume is detached; only the backend can.
type Backend interface {
	// Driver returns the CSI driver's name.
	Driver() string
	// Observe returns the state of the volumes with these handles, or of all
	// volumes if none is given, by handle. It leaves out a volume only if that
	// certainly does not exist, and must not make a request per volume when
	// there are many.
	Observe(ctx context.Context, handles ...string) (map[string]BackendState, error)
	// Unpublish withdraws the volume from a node for which no VolumeAttachment
	// will ask the driver to. The caller has proof that nothing there uses it.
	// It must write nothing if the volume has changed since Observe returned seen.
	Unpublish(ctx context.Context, seen BackendState, node string) (belay.Progress, error)
}

// BackendState is a backend's snapshot of one volume. Its methods do no I/O.
type BackendState interface {
	// Ref names the volume in the backend.
	Ref() belay.Ref
	// Nodes returns every node that the volume is tied to, for any reason.
	Nodes() []string
	// Published returns the nodes to which the driver has published the volume.
	Published() []string
	// HandsOverTo returns the nodes that could take the volume over if it were
	// withdrawn from this one, as the target of a live migration does.
	HandsOverTo(node string) []string
	// Detached returns what still ties the volume to the node.
	Detached(node string) []belay.Blocker
	// Diagnose returns what is wrong with the volume, whatever node it is on.
	Diagnose() []belay.Blocker
}
