package kube

import (
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// AttachmentName returns the name that Kubernetes gives a volume's VolumeAttachment on a node.
func AttachmentName(driver, handle, node string) string {
	sum := sha256.Sum256([]byte(handle + driver + node))
	return "csi-" + hex.EncodeToString(sum[:])
}

// UniqueVolumeName is how a Node's status names a volume.
func UniqueVolumeName(driver, handle string) corev1.UniqueVolumeName {
	return corev1.UniqueVolumeName("kubernetes.io/csi/" + driver + "^" + handle)
}

// InUseOn reports whether the node, which may be nil, lists the volume in
// status.volumesInUse: its kubelet has mounted it, or is about to.
func InUseOn(driver, handle string, node *corev1.Node) bool {
	return node != nil && slices.Contains(node.Status.VolumesInUse, UniqueVolumeName(driver, handle))
}

var punctuation = regexp.MustCompile(`[^a-zA-Z0-9-]`)

// AttacherFinalizer returns the finalizer that a driver's external-attacher puts
// on its VolumeAttachments.
func AttacherFinalizer(driver string) string {
	name := punctuation.ReplaceAllString(driver, "-")
	if strings.HasSuffix(name, "-") {
		name += "X"
	}
	return "external-attacher/" + name
}
