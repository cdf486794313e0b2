package volume

import (
	"cmp"
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// Reader follows a few claims to their attachments. It reads objects by name where
// it can, and writes nothing.
type Reader struct {
	client   *kube.Client
	podsOnly bool
}

// NewReader returns a Reader. It does no I/O.
func NewReader(host belay.Host) (*Reader, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	return &Reader{client: client}, nil
}

// PodsOnly returns a Reader that reads no VMIs, and so takes a hotplugged disk to be
// unused once no pod names it. It is for a caller that knows where the guest runs.
func (r *Reader) PodsOnly() *Reader { return &Reader{client: r.client, podsOnly: true} }

// Claims follows each named claim to its volume. A claim that is missing,
// unbound or not CSI says so in its State; an error means unknown.
//
// It needs get on persistentvolumeclaims and persistentvolumes.
func (r *Reader) Claims(ctx context.Context, namespace string, names ...string) ([]Claim, error) {
	return kube.Each(names, func(name string) (Claim, error) {
		pvc, err := getNamed(ctx, r.client, kube.Claims, namespace, name)
		var pv *corev1.PersistentVolume
		if pvc != nil && pvc.Spec.VolumeName != "" {
			pv, err = getNamed(ctx, r.client, kube.Volumes, "", pvc.Spec.VolumeName)
		}
		if err != nil {
			return Claim{}, err
		}
		return Follow(types.NamespacedName{Namespace: namespace, Name: name}, pvc, pv), nil
	})
}

// getNamed is Get for a name that a tenant wrote, which may be one that no object has
// and no request may hold.
func getNamed[T any](ctx context.Context, client *kube.Client, kind kube.Resource[T], namespace, name string) (*T, error) {
	if name != "" && len(validation.IsDNS1123Subdomain(name)) > 0 {
		return nil, nil
	}
	return kind.Get(ctx, client, namespace, name)
}

// Volumes returns the CSI volumes that the claims are bound to, and those that are left of
// claims that have gone. A claim can go before its volume is detached, as the loser's claim
// for a VM's TPM state does.
//
// To find the latter it lists all persistentvolumes.
func (r *Reader) Volumes(ctx context.Context, namespace string, names ...string) ([]Volume, error) {
	claims, err := r.Claims(ctx, namespace, names...)
	volumes := Bound(claims)
	gone := slices.DeleteFunc(claims, func(c Claim) bool { return c.State != ClaimMissing })
	if len(gone) == 0 || err != nil {
		return volumes, err
	}
	pvs, err := kube.Volumes.List(ctx, r.client, "", kube.All)
	for _, pv := range pvs {
		// Without a UID, it is only reserved for a claim to come.
		if ref := pv.Spec.ClaimRef; ref != nil && ref.UID != "" && ref.Namespace == namespace && slices.ContainsFunc(gone, func(c Claim) bool { return c.Name == ref.Name }) {
			if v, isCSI := FromPV(pv); isCSI {
				volumes = append(volumes, v)
			}
		}
	}
	return volumes, err
}

// Attachments returns the state of each volume on one node, in the order given,
// whether or not it is attached there.
//
// It needs get on volumeattachments and nodes, and list on pods and, where a VM
// runs, on virtualmachineinstances.
func (r *Reader) Attachments(ctx context.Context, node string, volumes ...Volume) ([]Attachment, error) {
	if node == "" {
		return nil, errors.New("read attachments: the node's name is empty")
	}
	if len(volumes) == 0 {
		return nil, nil
	}
	// Attachments first: one that is seen was made for a pod that is seen too, or
	// has gone. The other way round, one that is just starting would look unused.
	objects, err := kube.Each(volumes, func(v Volume) (*storagev1.VolumeAttachment, error) {
		return kube.Attachments.Get(ctx, r.client, "", v.attachmentName(node))
	})
	if err != nil {
		return nil, err
	}
	return r.join(ctx, node, volumes, objects)
}

// Attached returns the state of each volume wherever it has a VolumeAttachment.
//
// It needs what Attachments does, and list on volumeattachments.
func (r *Reader) Attached(ctx context.Context, volumes ...Volume) ([]Attachment, error) {
	if len(volumes) == 0 {
		return nil, nil
	}
	all, err := kube.Attachments.List(ctx, r.client, "", kube.All)
	objects, onNode := map[string][]*storagev1.VolumeAttachment{}, map[string][]Volume{}
	for _, object := range all {
		if i := slices.IndexFunc(volumes, func(v Volume) bool { return v.PV == kube.VolumeOf(object) }); i >= 0 {
			node := object.Spec.NodeName
			objects[node], onNode[node] = append(objects[node], object), append(onNode[node], volumes[i])
		}
	}
	found, failure := kube.Each(sets.List(sets.KeySet(onNode)), func(node string) ([]Attachment, error) {
		return r.join(ctx, node, onNode[node], objects[node])
	})
	return slices.Concat(found...), cmp.Or(err, failure)
}

// Node returns the state of each VolumeAttachment and lock on a node.
//
// It needs what Attachments does, and list on volumeattachments and persistentvolumes.
func (r *Reader) Node(ctx context.Context, node string) ([]Attachment, error) {
	objects, err := kube.Attachments.List(ctx, r.client, "", kube.All)
	objects = slices.DeleteFunc(objects, func(object *storagev1.VolumeAttachment) bool {
		lock, locked := lh.LockIn(object)
		return locked && lock.Node != node || !locked && object.Spec.NodeName != node
	})
	if len(objects) == 0 {
		return nil, err
	}
	pvs, err := kube.Volumes.List(ctx, r.client, "", kube.All)
	if err != nil {
		return nil, err
	}
	byName := make(map[string]Volume, len(pvs))
	for _, pv := range pvs {
		byName[pv.Name], _ = FromPV(pv)
	}
	volumes := make([]Volume, len(objects))
	for i, object := range objects {
		volumes[i] = cmp.Or(byName[kube.VolumeOf(object)], Volume{PV: kube.VolumeOf(object)})
		if lock, locked := lh.LockIn(object); locked {
			volumes[i] = Volume{Driver: lh.Driver, Handle: lock.Volume}
		}
	}
	return r.join(ctx, node, volumes, objects)
}

// join adds the node and its pods to each volume's VolumeAttachment there, which may be nil.
func (r *Reader) join(ctx context.Context, node string, volumes []Volume, objects []*storagev1.VolumeAttachment) ([]Attachment, error) {
	namespaces := sets.New[string]()
	for _, v := range volumes {
		namespaces.Insert(v.Claim.Namespace)
	}
	c := &cluster{}
	if namespaces.Delete("").Len() > 0 {
		namespace := ""
		if namespaces.Len() == 1 {
			namespace, _ = namespaces.PopAny()
		}
		var err error
		if c.pods, err = kube.Pods.List(ctx, r.client, namespace, kube.RunningOn(node)); err == nil && !r.podsOnly {
			c.unmounted, err = addHotplugged(ctx, r.client, namespace, c.pods)
		}
		if err != nil {
			return nil, err
		}
	}
	var err error
	if c.nodes, err = kube.Nodes.GetEach(ctx, r.client, "", []string{node}); err != nil {
		return nil, err
	}
	x, attachments := c.index(), make([]Attachment, len(volumes))
	for i, v := range volumes {
		attachments[i] = x.attachmentOn(node, v, objects[i], x.users[v.Claim])
	}
	return attachments, nil
}
