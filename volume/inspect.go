package volume

import (
	"context"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/volume"
)

// Backend is the storage system behind one CSI driver. A VolumeAttachment that has gone
// does not prove that its volume is detached; only the backend can. Its methods are
// Driver, Observe and Unpublish.
type Backend = volume.Backend

// BackendState is what a Backend's Observe returns for one volume.
type BackendState = volume.BackendState

// InspectOptions configure an [Inspector].
type InspectOptions struct {
	// Backends are the storage systems to ask, at most one for each driver.
	Backends []Backend
	// Evidence says which nodes are fenced. Without it, none is.
	Evidence fencing.Reader
}

// Inspector reports on volumes, and writes nothing. The role belay-explain holds what it needs.
type Inspector volume.Inspector

// NewInspector returns an Inspector. It does no I/O.
func NewInspector(host belay.Host, opts InspectOptions) (*Inspector, error) {
	inspector, err := volume.NewInspector(host, volume.InspectOptions(opts))
	return (*Inspector)(inspector), err
}

// All reports on every CSI volume and every VolumeAttachment in the cluster. It
// makes requests per kind of object, not per volume.
func (i *Inspector) All(ctx context.Context) ([]Report, error) {
	reports, err := (*volume.Inspector)(i).All(ctx)
	return each(reports, reportOf), err
}

// Claims reports on the named claims, in the order given. It reads each claim and
// its PersistentVolume by name, so for many use All.
func (i *Inspector) Claims(ctx context.Context, namespace string, names ...string) ([]Report, error) {
	reports, err := (*volume.Inspector)(i).Claims(ctx, namespace, names...)
	return each(reports, reportOf), err
}

// Report is a snapshot of one volume.
type Report struct {
	// Volume has no Handle if its PersistentVolume is missing or not CSI, and
	// no PV if only the backend knows it.
	Volume Volume
	// Attachments has an entry, sorted by node, wherever there is a pod, a
	// mount, a VolumeAttachment or a trace in the backend.
	Attachments []Attachment

	whole volume.Report
}

func reportOf(r volume.Report) Report {
	return Report{Volume: Volume(r.Volume), Attachments: each(r.Attachments, attachmentOf), whole: r}
}

// Blockers returns everything that is stuck or under way, from the pods down to the
// backend. A volume that is attached just where its pods are has nothing.
func (r Report) Blockers() []belay.Blocker { return r.whole.Blockers() }

func each[From, To any](all []From, convert func(From) To) []To {
	converted := make([]To, len(all))
	for i, one := range all {
		converted[i] = convert(one)
	}
	return converted
}
