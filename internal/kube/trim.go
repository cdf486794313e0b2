package kube

import (
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// An annotation that is longer than maxAnnotation is mostly a copy of a whole object, which
// can hold secrets. Of those that decisions depend on, only decisive ones can be as long.
const maxAnnotation = 512

var decisive = regexp.MustCompile(`^((cancellation|fencing)\.harvesterhci\.io/|harvesterhci\.io/volumeClaimTemplates$)`)

// trim drops the large parts of an object that nothing reads while it waits.
func trim(obj metav1.Object, lean bool) metav1.Object {
	obj.SetManagedFields(nil)
	annotations := obj.GetAnnotations()
	for key, value := range annotations {
		if len(value) > maxAnnotation && !decisive.MatchString(key) {
			annotations[key] = "(too long to keep)"
		}
	}
	if obj.SetAnnotations(annotations); !lean {
		return obj
	}
	switch obj := obj.(type) {
	case *corev1.Node:
		obj.Status.Images = nil
	case *corev1.PersistentVolumeClaim:
		obj.Annotations, obj.Spec.Resources.Requests, obj.Status.Capacity = nil, nil, nil
	case *corev1.PersistentVolume:
		obj.Annotations, obj.Spec.Capacity = nil, nil
	case *storagev1.VolumeAttachment:
		obj.Annotations = nil
	case *corev1.Pod:
		annotations := map[string]string{}
		for key, value := range obj.Annotations {
			if strings.HasPrefix(key, "kubevirt.io/") || key == corev1.MirrorPodAnnotationKey {
				annotations[key] = value
			}
		}
		obj.Annotations = annotations
		volumes := slices.DeleteFunc(obj.Spec.Volumes, func(v corev1.Volume) bool { return v.PersistentVolumeClaim == nil && v.Ephemeral == nil })
		obj.Spec = corev1.PodSpec{NodeName: obj.Spec.NodeName, Tolerations: obj.Spec.Tolerations, Volumes: slices.Clone(volumes)}
		containers := make([]corev1.ContainerStatus, len(obj.Status.ContainerStatuses))
		for i, container := range obj.Status.ContainerStatuses {
			containers[i].State = container.State
		}
		obj.Status = corev1.PodStatus{Phase: obj.Status.Phase, Conditions: obj.Status.Conditions, ContainerStatuses: containers}
	}
	return obj
}
