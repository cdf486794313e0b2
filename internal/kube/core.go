package kube

import (
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"
)

// Kubernetes' own resources.
var (
	Pods        = Resource[corev1.Pod]{GVR: corev1.SchemeGroupVersion.WithResource("pods"), Kind: "Pod", Mirror: Everywhere, Lean: true}
	Nodes       = Resource[corev1.Node]{GVR: corev1.SchemeGroupVersion.WithResource("nodes"), Kind: "Node", Mirror: Everywhere, Lean: true}
	Namespaces  = Resource[corev1.Namespace]{GVR: corev1.SchemeGroupVersion.WithResource("namespaces"), Kind: "Namespace"}
	Secrets     = Resource[corev1.Secret]{GVR: corev1.SchemeGroupVersion.WithResource("secrets"), Kind: "Secret"}
	Events      = Resource[corev1.Event]{GVR: corev1.SchemeGroupVersion.WithResource("events"), Kind: "Event"}
	Claims      = Resource[corev1.PersistentVolumeClaim]{GVR: corev1.SchemeGroupVersion.WithResource("persistentvolumeclaims"), Kind: "PersistentVolumeClaim", Mirror: Everywhere, Lean: true}
	Volumes     = Resource[corev1.PersistentVolume]{GVR: corev1.SchemeGroupVersion.WithResource("persistentvolumes"), Kind: "PersistentVolume", Mirror: Everywhere, Lean: true}
	Attachments = Resource[storagev1.VolumeAttachment]{GVR: storagev1.SchemeGroupVersion.WithResource("volumeattachments"), Kind: "VolumeAttachment", Mirror: Everywhere, Lean: true}
	Leases      = Resource[coordinationv1.Lease]{GVR: coordinationv1.SchemeGroupVersion.WithResource("leases"), Kind: "Lease", Mirror: OneNamespace}
	ConfigMaps  = Resource[corev1.ConfigMap]{GVR: corev1.SchemeGroupVersion.WithResource("configmaps"), Kind: "ConfigMap", Mirror: OneNamespace}
)

// NodeReady reports whether the node exists and its Ready condition is true.
func NodeReady(node *corev1.Node) bool {
	if node == nil {
		return false
	}
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition.Status == corev1.ConditionTrue
		}
	}
	return false
}

// PodStopped reports whether the pod's phase is final. A pod that is only being
// deleted may still run.
func PodStopped(pod *corev1.Pod) bool { return isFinal(pod.Status.Phase) }

func isFinal(phase corev1.PodPhase) bool {
	return phase == corev1.PodSucceeded || phase == corev1.PodFailed
}

// PodClaims returns the names of the claims that the pod uses.
func PodClaims(pod *corev1.Pod) []string {
	var names []string
	for _, volume := range pod.Spec.Volumes {
		switch {
		case volume.PersistentVolumeClaim != nil:
			names = append(names, volume.PersistentVolumeClaim.ClaimName)
		case volume.Ephemeral != nil:
			names = append(names, pod.Name+"-"+volume.Name)
		}
	}
	return names
}

// VolumeOf returns the attachment's PersistentVolume, or "" for a volume that is written into its pod.
func VolumeOf(attachment *storagev1.VolumeAttachment) string {
	return ptr.Deref(attachment.Spec.Source.PersistentVolumeName, "")
}
