package volume

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// claimOnNode is where a guest has a disk.
type claimOnNode struct {
	claim types.NamespacedName
	node  string
}

// addHotplugged adds each VM's hotplugged claims to the volumes of its launchers, so
// that they count like any other disk. Only a separate pod names such a claim, and
// the guest goes on writing when that pod is evicted. It returns the disks to which
// that has happened.
//
// It is all that this package knows of KubeVirt, and reads nothing unless a
// launcher runs.
func addHotplugged(ctx context.Context, client *kube.Client, namespace string, pods []*corev1.Pod) (map[claimOnNode]bool, error) {
	type podsOn struct{ namespace, node string }
	launchers, neighbours := map[types.UID][]*corev1.Pod{}, map[podsOn][]*corev1.Pod{}
	for _, pod := range pods {
		place := podsOn{pod.Namespace, pod.Spec.NodeName}
		neighbours[place] = append(neighbours[place], pod)
		if vmi := kubevirt.ControllerUID(pod); kubevirt.IsLauncher(pod) && !kube.PodStopped(pod) {
			launchers[vmi] = append(launchers[vmi], pod)
		}
	}
	if len(launchers) == 0 {
		return nil, nil
	}
	vmis, err := kubevirt.VMIs.List(ctx, client, namespace, kube.All)
	if errors.Is(err, kube.ErrNotServed) {
		return nil, nil
	}
	unmounted := map[claimOnNode]bool{}
	for _, vmi := range vmis {
		for _, name := range guest.Unmounted(vmi, neighbours[podsOn{vmi.Namespace, vmi.Host()}]) {
			unmounted[claimOnNode{types.NamespacedName{Namespace: vmi.Namespace, Name: name}, vmi.Host()}] = true
		}
	}
	for _, vmi := range vmis {
		for _, launcher := range launchers[vmi.UID] {
			// A migration's target may have the guest before the VMI says so. That of a
			// storage migration has copies, and never these disks.
			if launcher.Spec.NodeName != vmi.Host() && vmi.MovesStorage() {
				continue
			}
			for _, name := range guest.Hotplugged(vmi) {
				source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
				launcher.Spec.Volumes = append(slices.Clip(launcher.Spec.Volumes), corev1.Volume{VolumeSource: source})
			}
		}
	}
	return unmounted, err
}
