package longhorn

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// Driver is the name of Longhorn's CSI driver.
	Driver = "driver.longhorn.io"
	// LockFinalizer keeps a lock's name taken when Kubernetes, which detaches by
	// name, deletes it.
	LockFinalizer = "cancellation.harvesterhci.io/ticket-lock"
	// AnnotationLastLock is "<node>/<lock's UID>", on a volume's tickets. It says
	// where to look for a lock whose ticket has gone.
	AnnotationLastLock = "cancellation.harvesterhci.io/last-ticket-lock"

	// lockAttacher is a lock's attacher, driver and node. None of them exists, so
	// no controller acts on it.
	lockAttacher = "ticket-lock.cancellation.harvesterhci.io"
)

// Lock keeps Kubernetes from attaching a volume to a node while that node's ticket
// is removed. An attach would reuse the ticket without changing it, so no
// precondition could notice one.
//
// It is stored as a VolumeAttachment under the name that the real one needs. All
// of it is in the spec, which cannot be edited.
type Lock struct {
	Namespace, Volume, Node string
	// Version is the resourceVersion of the volume's tickets on which the holder's
	// removal is conditional. Once they have another, it cannot land.
	Version string
}

// LockIn returns the lock that a VolumeAttachment is, or false for a real one or nil.
func LockIn(object *storagev1.VolumeAttachment) (Lock, bool) {
	if object == nil || object.Spec.Attacher != lockAttacher {
		return Lock{}, false
	}
	inline := object.Spec.Source.InlineVolumeSpec
	if inline == nil || inline.CSI == nil {
		return Lock{}, false
	}
	with := inline.CSI.VolumeAttributes
	return Lock{Namespace: with["namespace"], Volume: inline.CSI.VolumeHandle, Node: with["node"], Version: with["version"]}, true
}

// Object returns the lock as it is stored. Its source is inline, since a restarted
// attach/detach controller deletes one that names a PersistentVolume.
func (l Lock) Object(name string) *storagev1.VolumeAttachment {
	source := &corev1.CSIPersistentVolumeSource{
		Driver: lockAttacher, VolumeHandle: l.Volume,
		VolumeAttributes: map[string]string{"namespace": l.Namespace, "node": l.Node, "version": l.Version},
	}
	return &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: name, Finalizers: []string{LockFinalizer}},
		Spec: storagev1.VolumeAttachmentSpec{
			Attacher: lockAttacher, NodeName: lockAttacher,
			Source: storagev1.VolumeAttachmentSource{InlineVolumeSpec: &corev1.PersistentVolumeSpec{
				AccessModes:            []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
				PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: source},
			}},
		},
	}
}
