package guest

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// ReasonDiskUnmounted is the blocker for a disk that is [Unmounted].
const ReasonDiskUnmounted belay.Reason = "HotplugDiskUnmounted"

// Hotplugged returns the claims of the disks that were hotplugged into the guest. They
// are the guest's whichever pod names them, and while none does.
func Hotplugged(vmi *kubevirt.VMI) []string {
	if vmi.Host() == "" {
		return nil
	}
	var claims []string
	for _, v := range vmi.Spec.Volumes {
		// virt-handler names the device once the guest has it.
		pending := slices.ContainsFunc(vmi.Status.Volumes, func(s kubevirt.VolumeStatus) bool { return s.Name == v.Name && s.Target == "" })
		if !pending && (v.PersistentVolumeClaim.Hotpluggable || v.DataVolume.Hotpluggable) {
			claims = append(claims, v.PersistentVolumeClaim.ClaimName, v.DataVolume.Name)
		}
	}
	// During a storage migration the spec names the copy, and the guest has the original.
	for _, moved := range vmi.Status.MigratedVolumes {
		if i := slices.Index(claims, moved.Destination.ClaimName); i >= 0 && vmi.MovesStorage() {
			claims[i] = moved.Source.ClaimName
		}
	}
	return kubevirt.SortedNames(claims)
}

// Unmounted returns the hotplugged claims that no running pod keeps on the guest's node.
// Kubernetes detaches those from under the guest, or has done so.
func Unmounted(vmi *kubevirt.VMI, pods []*corev1.Pod) []string {
	return slices.DeleteFunc(Hotplugged(vmi), func(claim string) bool {
		return slices.ContainsFunc(pods, func(pod *corev1.Pod) bool {
			return pod.Spec.NodeName == vmi.Host() && pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil &&
				slices.Contains(kube.PodClaims(pod), claim)
		})
	})
}

// DiskUnmounted returns the blocker for a claim that is [Unmounted] on the guest's node.
func DiskUnmounted(namespace, claim, node string) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonDiskUnmounted, Object: kube.Claims.Ref(namespace, claim),
		Message: fmt.Sprintf("The guest has this hotplugged disk, and no running pod keeps it attached to node %s.", node),
		Remedy:  fmt.Sprintf("Let KubeVirt's hotplug pod run on node %s: uncordon it, or make room. If the guest has paused on an I/O error, restart the VM.", node),
	}
}
