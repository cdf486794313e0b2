package volume

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// Reader follows a few claims to their attachments. It reads objects by name,
// so its cost does not grow with the cluster, and it writes nothing.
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
		pvc, err := kube.Claims.Get(ctx, r.client, namespace, name)
		var pv *corev1.PersistentVolume
		if pvc != nil && pvc.Spec.VolumeName != "" {
			pv, err = kube.Volumes.Get(ctx, r.client, "", pvc.Spec.VolumeName)
		}
		if err != nil {
			return Claim{}, err
		}
		return follow(types.NamespacedName{Namespace: namespace, Name: name}, pvc, pv), nil
	})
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
		return kube.Attachments.Get(ctx, r.client, "", v.AttachmentName(node))
	})
	if err != nil {
		return nil, err
	}
	pods, unmounted := map[string][]*corev1.Pod{}, map[string]map[claimOnNode]bool{}
	for _, v := range volumes {
		namespace := v.Claim.Namespace
		if _, read := pods[namespace]; read || namespace == "" {
			continue
		}
		found, err := kube.Pods.Select(ctx, r.client, namespace, onNode(node))
		if err == nil && !r.podsOnly {
			unmounted[namespace], err = addHotplugged(ctx, r.client, namespace, found)
		}
		if err != nil {
			return nil, err
		}
		pods[namespace] = found
	}
	nodeObject, err := kube.Nodes.Get(ctx, r.client, "", node)
	if err != nil {
		return nil, err
	}
	attachments := make([]Attachment, len(volumes))
	for i, v := range volumes {
		attachments[i] = newAttachment(v, node, objects[i], nodeObject, pods[v.Claim.Namespace])
		attachments[i].unmounted = unmounted[v.Claim.Namespace][claimOnNode{v.Claim, node}]
	}
	return attachments, nil
}

func onNode(node string) metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String()}
}
