package kubevirt

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

const (
	componentLauncher = "virt-launcher"
	componentHotplug  = "hotplug-disk"
	stateVolume       = "vm-state"
	// unpausedGate keeps a target pod from being Ready until it holds the guest.
	unpausedGate corev1.PodConditionType = "kubevirt.io/virtual-machine-unpaused"
)

func isLauncher(pod *corev1.Pod) bool { return pod.Labels[LabelComponent] == componentLauncher }

func podDown(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// podUp is what virt-controller calls ready. It ignores the Ready condition.
func podUp(pod *corev1.Pod) bool {
	return pod != nil && pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil
}

func podCondition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	if i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return pod.Status.Conditions[i]
	}
	return corev1.PodCondition{}
}

func unschedulable(pod *corev1.Pod) bool {
	return podCondition(pod, corev1.PodScheduled).Reason == corev1.PodReasonUnschedulable
}

func (k *KubeVirt) podKey(pod *corev1.Pod) string {
	owner := metav1.GetControllerOfNoCopy(pod)
	switch {
	case owner == nil:
	case isLauncher(pod):
		k.launcherKeys.LoadOrStore(pod.UID, key(pod.Namespace, owner.Name))
		return key(pod.Namespace, owner.Name)
	case pod.Labels[LabelComponent] == componentHotplug:
		if vm, ok := k.launcherKeys.Load(owner.UID); ok {
			return vm.(string)
		}
	}
	return ""
}

func (k *KubeVirt) launchers(vmi *VMI) []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(k.pods.list(ownKey(vmi))), func(pod *corev1.Pod) bool { return !metav1.IsControlledBy(pod, vmi) })
}

func (k *KubeVirt) activeLaunchers(vmi *VMI) int {
	return len(slices.DeleteFunc(k.launchers(vmi), podDown))
}

// currentPod is the newest launcher on the node that the VMI names.
func (k *KubeVirt) currentPod(vmi *VMI) *corev1.Pod {
	return k.pods.find(ownKey(vmi), func(pod *corev1.Pod) bool {
		return metav1.IsControlledBy(pod, vmi) && (vmi.Status.NodeName == "" || pod.Spec.NodeName == vmi.Status.NodeName)
	})
}

func (k *KubeVirt) targetPod(vm string, migration types.UID) *corev1.Pod {
	return k.pods.find(vm, func(pod *corev1.Pod) bool {
		return isLauncher(pod) && pod.Labels[LabelMigrationUID] == string(migration)
	})
}

func (k *KubeVirt) hotplugPod(launcher *corev1.Pod) *corev1.Pod {
	if launcher == nil {
		return nil
	}
	return k.pods.find(k.podKey(launcher), func(pod *corev1.Pod) bool { return metav1.IsControlledBy(pod, launcher) })
}

// disksUp reports whether a launcher runs, and its hotplug pod if it needs one.
func (k *KubeVirt) disksUp(vmi *VMI, launcher *corev1.Pod) bool {
	return podUp(launcher) && (len(podVolumes(vmi, true)) == 0 || podUp(k.hotplugPod(launcher)))
}

func claimVolume(name, claim string) corev1.Volume {
	return corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}}
}

// podVolumes returns the volumes of a VMI's hotplug pod, or of its launcher.
func podVolumes(vmi *VMI, hotplug bool) []corev1.Volume {
	var volumes []corev1.Volume
	for _, v := range vmi.Spec.Volumes {
		if claim, plugged := v.source(); claim != "" && plugged == hotplug {
			volumes = append(volumes, claimVolume(v.Name, claim))
		}
	}
	return volumes
}

func stateClaimOf(pod *corev1.Pod) string {
	if i := slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == stateVolume }); i >= 0 {
		return pod.Spec.Volumes[i].PersistentVolumeClaim.ClaimName
	}
	return ""
}

func (k *KubeVirt) image() string { return "virt-launcher:" + string(k.opts.Release) }

// podSpec uses every volume, or Kubernetes would not attach it.
func (k *KubeVirt) podSpec(ctx context.Context, namespace, container string, volumes []corev1.Volume) (corev1.PodSpec, error) {
	main := corev1.Container{Name: container, Image: k.image()}
	for _, v := range volumes {
		claim, err := k.claim(ctx, namespace, v.PersistentVolumeClaim.ClaimName)
		if err != nil {
			return corev1.PodSpec{}, err
		}
		if ptr.Deref(claim.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock {
			main.VolumeDevices = append(main.VolumeDevices, corev1.VolumeDevice{Name: v.Name, DevicePath: "/dev/" + v.Name})
		} else {
			main.VolumeMounts = append(main.VolumeMounts, corev1.VolumeMount{Name: v.Name, MountPath: "/disks/" + v.Name})
		}
	}
	return corev1.PodSpec{Containers: []corev1.Container{main}, Volumes: volumes, AutomountServiceAccountToken: ptr.To(false)}, nil
}

func (k *KubeVirt) renderLauncher(ctx context.Context, vmi *VMI, stateClaim string) (*corev1.Pod, error) {
	volumes := podVolumes(vmi, false)
	if stateClaim != "" {
		volumes = append(volumes, claimVolume(stateVolume, stateClaim))
	}
	spec, err := k.podSpec(ctx, vmi.Namespace, "compute", volumes)
	spec.NodeSelector = labels.Merge(vmi.Spec.NodeSelector, labels.Set{LabelSchedulable: "true"})
	spec.RestartPolicy = corev1.RestartPolicyNever
	spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: unpausedGate}}
	spec.TerminationGracePeriodSeconds = ptr.To[int64](60)
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: vmi.Namespace, GenerateName: "virt-launcher-" + vmi.Name + "-",
			// A target inherits the VMI's node label, which names the source.
			Labels:          labels.Merge(vmi.Labels, labels.Set{LabelComponent: componentLauncher, LabelCreatedBy: string(vmi.UID), "vm.kubevirt.io/name": vmi.Name}),
			Annotations:     map[string]string{annotationDomain: vmi.Name},
			OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(vmi, groupVersion.WithKind(k.vmis.kind))},
		},
		Spec: spec,
	}, err
}

func markAsTarget(pod *corev1.Pod, migration *VMIM) {
	pod.Labels[LabelMigrationUID] = string(migration.UID)
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, annotationMigrationName, migration.Name)
}

// ensureHotplugPod gives a running launcher the pod that mounts its hotplugged
// disks, and whose container restarts if it exits. The migration is nil unless
// the launcher is a target.
func (k *KubeVirt) ensureHotplugPod(ctx context.Context, vmi *VMI, launcher *corev1.Pod, migration *VMIM) error {
	volumes := podVolumes(vmi, true)
	if len(volumes) == 0 || !podUp(launcher) || k.hotplugPod(launcher) != nil {
		return nil
	}
	spec, err := k.podSpec(ctx, vmi.Namespace, componentHotplug, volumes)
	if err != nil {
		return err
	}
	spec.NodeSelector = map[string]string{corev1.LabelHostname: launcher.Spec.NodeName}
	pod := &corev1.Pod{Spec: spec, ObjectMeta: metav1.ObjectMeta{
		Namespace: vmi.Namespace, GenerateName: "hp-volume-", Labels: map[string]string{LabelComponent: componentHotplug},
		OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(launcher, corev1.SchemeGroupVersion.WithKind("Pod"))},
	}}
	if migration != nil {
		markAsTarget(pod, migration)
	}
	_, err = k.pods.create(ctx, authorController, pod)
	return err
}

func (k *KubeVirt) claim(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, error) {
	if informer, err := k.world.Informer(standin.Claims); err == nil {
		if cached, err := informer.Lister().ByNamespace(namespace).Get(name); err == nil {
			if claim := cached.(*corev1.PersistentVolumeClaim); claim.Spec.VolumeName != "" {
				return claim, nil
			}
		}
	}
	return k.world.As(authorController).Kube.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
}

// csiVolumes returns the CSI volumes behind the claims of the pods.
func (k *KubeVirt) csiVolumes(ctx context.Context, pods ...*corev1.Pod) ([]*corev1.CSIPersistentVolumeSource, error) {
	informer, err := k.world.Informer(standin.PersistentVolumes)
	if err != nil {
		return nil, err
	}
	var sources []*corev1.CSIPersistentVolumeSource
	for _, pod := range slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return pod == nil }) {
		for _, v := range pod.Spec.Volumes {
			if v.PersistentVolumeClaim == nil {
				continue
			}
			claim, err := k.claim(ctx, pod.Namespace, v.PersistentVolumeClaim.ClaimName)
			if err != nil {
				return nil, err
			}
			bound, err := informer.Lister().Get(claim.Spec.VolumeName)
			if err != nil {
				return nil, fmt.Errorf("claim %s: %w", claim.Name, err)
			}
			if source := bound.(*corev1.PersistentVolume).Spec.CSI; source != nil {
				sources = append(sources, source)
			}
		}
	}
	return sources, nil
}

// guestIn describes the VMI's guest as it would run in a launcher.
func (k *KubeVirt) guestIn(ctx context.Context, vmi *VMI, launcher *corev1.Pod) (standin.Guest, error) {
	guest := standin.Guest{ID: string(vmi.UID), Name: vmi.Name, Node: launcher.Spec.NodeName, Pod: launcher.UID}
	sources, err := k.csiVolumes(ctx, launcher, k.hotplugPod(launcher))
	for _, source := range sources {
		guest.Volumes = append(guest.Volumes, source.VolumeHandle)
	}
	return guest, err
}
