package failover

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// user is a pod on the node that has not stopped, with what it could write to from there.
type user struct {
	pod   *corev1.Pod
	disks []disk
}

// disk is a volume that outlives its pod.
type disk struct {
	// name is for people, as in "claim root".
	name string
	// pv is nil unless it is a bound claim.
	pv       *corev1.PersistentVolume
	readOnly bool
	// local means a hostPath, which the node's own agents have too.
	local bool
}

// key is the same for two PersistentVolumes that name one disk, and empty without one.
func (d disk) key() string {
	if d.pv == nil || d.pv.Spec.CSI == nil {
		return ""
	}
	return string(kube.UniqueVolumeName(d.pv.Spec.CSI.Driver, d.pv.Spec.CSI.VolumeHandle))
}

// stateful reports whether the pod waits for a fence. Kubernetes replaces the others by itself.
func (u user) stateful() bool {
	return usualFate(u.pod) != stay && usualFate(u.pod) != deleteLast &&
		(kubevirt.IsLauncher(u.pod) || slices.ContainsFunc(u.disks, func(d disk) bool { return !d.local && !d.readOnly }))
}

func (u user) stays(node, format string, args ...any) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonVolumeNotFenced, Object: kube.Pods.RefTo(u.pod),
		Message: fmt.Sprintf("The pod stays on node %s: %s.", node, fmt.Sprintf(format, args...)), Remedy: remedyAttest,
	}
}

// readDiskUsers reads live, since the view keeps only a pod's claims.
func (c *Controller) readDiskUsers(ctx context.Context, node string) ([]user, error) {
	pods, err := c.readPods(ctx, node)
	if err != nil {
		return nil, err
	}
	var vmis []*kubevirt.VMI
	if slices.ContainsFunc(pods, kubevirt.IsLauncher) {
		if vmis, err = kubevirt.VMIs.List(ctx, c.client, "", kube.All); kube.UnlessAbsent(err) != nil {
			return nil, err
		}
	}
	pvs, err := kube.Volumes.List(ctx, c.client, "", kube.All)
	return joinUsers(pods, vmis, pvs), err
}

// joinUsers gives a launcher the disks that were hotplugged into its guest, which only
// another pod names, or none.
func joinUsers(pods []*corev1.Pod, vmis []*kubevirt.VMI, pvs []*corev1.PersistentVolume) (users []user) {
	bound := map[types.NamespacedName]*corev1.PersistentVolume{}
	for _, pv := range pvs {
		if v, _ := volume.FromPV(pv); pv.Status.Phase == corev1.VolumeBound {
			bound[v.Claim] = pv
		}
	}
	// A tenant can name any UID as an owner, but an owner is in its dependent's namespace.
	type ownerKey struct {
		namespace string
		uid       types.UID
	}
	hotplugged := map[ownerKey][]string{}
	for _, vmi := range vmis {
		hotplugged[ownerKey{vmi.Namespace, vmi.UID}] = guest.Hotplugged(vmi)
	}
	for _, pod := range pods {
		if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && kubevirt.IsHotplug(pod) {
			key := ownerKey{pod.Namespace, owner.UID}
			hotplugged[key] = append(hotplugged[key], kube.PodClaims(pod)...)
		}
	}
	for _, pod := range pods {
		if kube.PodStopped(pod) {
			continue
		}
		u := user{pod: pod}
		claim := func(name string, readOnly bool) {
			u.disks = append(u.disks, disk{name: "claim " + name, pv: bound[types.NamespacedName{Namespace: pod.Namespace, Name: name}], readOnly: readOnly})
		}
		for _, v := range pod.Spec.Volumes {
			switch readOnly := mountedReadOnly(pod, v.Name); {
			case v.PersistentVolumeClaim != nil:
				claim(v.PersistentVolumeClaim.ClaimName, readOnly || v.PersistentVolumeClaim.ReadOnly)
			case v.Ephemeral != nil:
				claim(pod.Name+"-"+v.Name, readOnly)
			case v.EmptyDir == nil && v.ConfigMap == nil && v.Secret == nil && v.Projected == nil && v.DownwardAPI == nil && v.VolumeSource != (corev1.VolumeSource{}):
				u.disks = append(u.disks, disk{name: "volume " + v.Name, readOnly: readOnly, local: v.HostPath != nil})
			}
		}
		if kubevirt.IsLauncher(pod) {
			vmi, launcher := ownerKey{pod.Namespace, kubevirt.ControllerUID(pod)}, ownerKey{pod.Namespace, pod.UID}
			for _, name := range kubevirt.SortedNames(slices.Concat(hotplugged[vmi], hotplugged[launcher])) {
				claim(name, false)
			}
		}
		users = append(users, u)
	}
	return users
}

// mountedReadOnly reports whether the pod mounts the volume, and only ever read-only.
func mountedReadOnly(pod *corev1.Pod, name string) (mounted bool) {
	containers := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	for _, c := range pod.Spec.EphemeralContainers {
		containers = append(containers, corev1.Container(c.EphemeralContainerCommon))
	}
	for _, c := range containers {
		if slices.ContainsFunc(c.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == name }) {
			return false
		}
		for _, mount := range c.VolumeMounts {
			if mount.Name == name && !mount.ReadOnly {
				return false
			}
			mounted = mounted || mount.Name == name
		}
	}
	return mounted
}

// sharing returns the users in groups that share no volume, without the groups that have
// no stateful pod. A fence takes a volume from every pod that has it.
func sharing(users []user) (groups [][]user) {
	byDisk := map[string][]int{}
	for i, u := range users {
		for _, d := range u.disks {
			if d.key() != "" {
				byDisk[d.key()] = append(byDisk[d.key()], i)
			}
		}
	}
	placed := make([]bool, len(users))
	for first := range users {
		var group []user
		for queue := []int{first}; len(queue) > 0; queue = queue[1:] {
			if i := queue[0]; !placed[i] {
				placed[i], group = true, append(group, users[i])
				for _, d := range users[i].disks {
					queue = append(queue, byDisk[d.key()]...)
					delete(byDisk, d.key())
				}
			}
		}
		if slices.ContainsFunc(group, user.stateful) {
			groups = append(groups, group)
		}
	}
	return groups
}
