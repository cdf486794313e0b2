package kubevirt

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay/internal/kube"
)

// Launchers returns a VMI's launchers. Labels only narrow the search: a pod counts
// if its controller reference says so.
func Launchers(ctx context.Context, c *kube.Client, namespace string, vmi types.UID) ([]*corev1.Pod, error) {
	launchers, err := kube.Pods.List(ctx, c, namespace, kube.Label(LabelCreatedBy, string(vmi)))
	return slices.DeleteFunc(launchers, func(pod *corev1.Pod) bool { return ControllerUID(pod) != vmi }), err
}

// HotplugPodsOf returns the hotplug pods that the launchers own.
func HotplugPodsOf(ctx context.Context, c *kube.Client, namespace string, launchers []*corev1.Pod) ([]*corev1.Pod, error) {
	hotplug, err := HotplugPods(ctx, c, namespace)
	return slices.DeleteFunc(hotplug, func(pod *corev1.Pod) bool {
		return !slices.ContainsFunc(launchers, func(launcher *corev1.Pod) bool { return ControllerUID(pod) == launcher.UID })
	}), err
}

// HotplugPods returns the pods that mount hotplugged disks in a namespace.
func HotplugPods(ctx context.Context, c *kube.Client, namespace string) ([]*corev1.Pod, error) {
	return kube.Pods.List(ctx, c, namespace, kube.Label(LabelComponent, ComponentHotplug))
}

// IsLauncher reports whether the pod is one in which a guest runs, or can come to.
func IsLauncher(pod *corev1.Pod) bool { return pod.Labels[LabelComponent] == ComponentLauncher }

// IsHotplug reports whether the pod mounts hotplugged disks for a launcher.
func IsHotplug(pod *corev1.Pod) bool { return pod.Labels[LabelComponent] == ComponentHotplug }

// MigrationOf returns the UID of the migration whose target the pod is or was, if any.
func MigrationOf(pod *corev1.Pod) types.UID { return types.UID(pod.Labels[LabelMigrationUID]) }

// ControllerUID returns the UID of the object's controller, if it has one.
func ControllerUID(obj metav1.Object) types.UID {
	if owner := metav1.GetControllerOfNoCopy(obj); owner != nil {
		return owner.UID
	}
	return ""
}

// MigrationsOf returns the migrations of the VMI of that name.
func MigrationsOf(ctx context.Context, c *kube.Client, namespace, vmi string) ([]*Migration, error) {
	with := kube.All
	if len(validation.IsValidLabelValue(vmi)) == 0 {
		with = kube.Label(LabelVMIName, vmi)
	}
	migrations, err := Migrations.List(ctx, c, namespace, with)
	return slices.DeleteFunc(migrations, func(m *Migration) bool { return m.Spec.VMIName != vmi }), err
}

// Claims returns the sorted names of the claims that the spec uses.
func (s *VMISpec) Claims() []string {
	var names []string
	for _, v := range s.Volumes {
		names = append(names, v.PersistentVolumeClaim.ClaimName, v.MemoryDump.ClaimName,
			v.DataVolume.Name, v.Ephemeral.PersistentVolumeClaim.ClaimName)
	}
	for _, v := range s.UtilityVolumes {
		names = append(names, v.ClaimName)
	}
	return SortedNames(names)
}

// Claims returns the sorted names of the claims that a VMI, which may be nil,
// and its pods use. The persistent TPM and EFI state is in no spec.volumes, and
// is found through the pods.
func Claims(vmi *VMI, pods []*corev1.Pod) []string {
	var names []string
	if vmi != nil {
		names = vmi.Spec.Claims()
		for _, moved := range vmi.Status.MigratedVolumes {
			names = append(names, moved.Source.ClaimName, moved.Destination.ClaimName)
		}
	}
	for _, pod := range pods {
		names = append(names, kube.PodClaims(pod)...)
	}
	return SortedNames(names)
}

// SortedNames sorts the names in place, and drops repeated and empty ones.
func SortedNames(names []string) []string {
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}
