package kubelet

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// volume is a CSI volume that a pod mounts.
type volume struct{ driver, handle string }

func (v volume) uniqueName() corev1.UniqueVolumeName {
	return corev1.UniqueVolumeName("kubernetes.io/csi/" + v.driver + "^" + v.handle)
}

func (k *Kubelets) resolveVolumes(ctx context.Context, pod *corev1.Pod) ([]volume, error) {
	var volumes []volume
	for _, source := range pod.Spec.Volumes {
		if source.PersistentVolumeClaim == nil {
			continue
		}
		claim, err := k.kube.CoreV1().PersistentVolumeClaims(pod.Namespace).Get(ctx, source.PersistentVolumeClaim.ClaimName, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		bound, err := k.kube.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		if csi := bound.Spec.CSI; csi != nil {
			volumes = append(volumes, volume{csi.Driver, csi.VolumeHandle})
		}
	}
	return volumes, nil
}

func (k *Kubelets) volumesInUse(node string) []corev1.UniqueVolumeName {
	k.mu.Lock()
	defer k.mu.Unlock()
	var names []corev1.UniqueVolumeName
	for _, state := range k.pods {
		if state.pod.Spec.NodeName == node {
			for _, v := range state.volumes {
				names = append(names, v.uniqueName())
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// reportedAttached is kubelet's handshake with the attach/detach controller: it
// mounts only what the Node shows both as in use and as attached.
func reportedAttached(node *corev1.Node, volumes []volume) bool {
	return node != nil && !slices.ContainsFunc(volumes, func(v volume) bool {
		return !slices.Contains(node.Status.VolumesInUse, v.uniqueName()) ||
			!slices.ContainsFunc(node.Status.VolumesAttached, func(a corev1.AttachedVolume) bool { return a.Name == v.uniqueName() })
	})
}

func (k *Kubelets) mountable(ctx context.Context, node string, volumes []volume) (bool, error) {
	if len(volumes) == 0 {
		return true, nil
	}
	// The cache may still show an earlier pod's handshake, while a detach begins.
	live, err := k.kube.CoreV1().Nodes().Get(ctx, node, metav1.GetOptions{})
	if err != nil || !reportedAttached(live, volumes) {
		return false, err
	}
	for _, v := range volumes {
		attachment, err := k.kube.StorageV1().VolumeAttachments().Get(ctx, standin.AttachmentName(v.handle, v.driver, node), metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return false, nil
		}
		if err != nil || !attachment.Status.Attached || attachment.DeletionTimestamp != nil {
			return false, err
		}
		// A mount fails, and is tried again, while the device is not there.
		if !slices.Contains(k.world.Truth.Served(v.handle), node) {
			return false, nil
		}
	}
	return true, nil
}
