package volume

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/volume"
)

// Volume is a CSI volume, as a PersistentVolume names it.
type Volume struct {
	// PV is the PersistentVolume's name.
	PV     string `json:"pv"`
	Driver string `json:"driver"`
	// Handle is the storage system's name for it, which can differ from PV.
	Handle string `json:"handle"`
	// Claim is the claim that the PersistentVolume is bound to, if any.
	Claim types.NamespacedName `json:"claim"`
}

// Claim is a PersistentVolumeClaim, followed to its volume.
type Claim struct {
	types.NamespacedName
	// Object is nil if there is no claim of that name.
	Object *corev1.PersistentVolumeClaim
	// Volume has a Handle only if the claim is bound to a CSI volume.
	Volume Volume
}

// Attachment is what Kubernetes knows about one volume on one node.
type Attachment struct {
	Volume Volume
	Node   string
	// Object is the VolumeAttachment, or nil if there is none.
	Object *storagev1.VolumeAttachment
	// Pods are those on the node that use the volume and have not stopped. A VM's
	// launcher counts for the disks that were hotplugged into it too.
	Pods []belay.Ref
	// InUse means that the node reports the volume as mounted.
	InUse bool
	// Blockers are what keeps the volume on the node. With none, it has left as far as
	// Kubernetes knows; the storage system may still hold it there.
	Blockers []belay.Blocker
}

func attachmentOf(a volume.Attachment) Attachment {
	return Attachment{Volume: Volume(a.Volume), Node: a.Node, Object: a.Object, Pods: a.Pods, InUse: a.InUse, Blockers: a.Blockers()}
}

// Reader follows a few claims to their attachments. It reads objects by name,
// so its cost does not grow with the cluster, and it writes nothing.
type Reader volume.Reader

// NewReader returns a Reader. It does no I/O.
func NewReader(host belay.Host) (*Reader, error) {
	reader, err := volume.NewReader(host)
	return (*Reader)(reader), err
}

// Claims follows each named claim to its volume. An error means unknown.
func (r *Reader) Claims(ctx context.Context, namespace string, names ...string) ([]Claim, error) {
	claims, err := (*volume.Reader)(r).Claims(ctx, namespace, names...)
	return each(claims, func(c volume.Claim) Claim { return Claim{c.NamespacedName, c.Object, Volume(c.Volume)} }), err
}

// Attachments returns the state of each volume on one node, in the order given,
// whether or not it is attached there.
func (r *Reader) Attachments(ctx context.Context, node string, volumes ...Volume) ([]Attachment, error) {
	found, err := (*volume.Reader)(r).Attachments(ctx, node, each(volumes, func(v Volume) volume.Volume { return volume.Volume(v) })...)
	return each(found, attachmentOf), err
}
