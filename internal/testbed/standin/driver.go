package standin

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// Driver is the controller side of a CSI driver, as the attacher calls it. Both
// calls may block until the work is done or ctx ends, and must be idempotent.
// An error becomes the VolumeAttachment's attachError or detachError, and is
// retried. The driver tells the Truth where its volumes are served.
type Driver interface {
	Publish(ctx context.Context, volume *corev1.PersistentVolume, node string) error
	Unpublish(ctx context.Context, volume *corev1.PersistentVolume, node string) error
}

// SetDriver makes driver serve this world's volumes of that CSI driver name.
func (w *World) SetDriver(name string, driver Driver) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.drivers[name] = driver
}

// Driver returns what SetDriver set, or else a driver that accepts everything.
func (w *World) Driver(name string) Driver {
	w.mu.Lock()
	defer w.mu.Unlock()
	if driver, ok := w.drivers[name]; ok {
		return driver
	}
	return plainDriver{w}
}

// AttachmentName is the name that Kubernetes gives a VolumeAttachment.
func AttachmentName(handle, driver, node string) string {
	return fmt.Sprintf("csi-%x", sha256.Sum256([]byte(handle+driver+node)))
}

const plainDriverDelay = 600 * time.Millisecond

type plainDriver struct{ world *World }

func (d plainDriver) Publish(ctx context.Context, volume *corev1.PersistentVolume, node string) error {
	d.world.Truth.Serve(volume.Spec.CSI.VolumeHandle, node)
	return d.world.Sleep(ctx, plainDriverDelay)
}

func (d plainDriver) Unpublish(ctx context.Context, volume *corev1.PersistentVolume, node string) error {
	d.world.Truth.Unserve(volume.Spec.CSI.VolumeHandle, node)
	return d.world.Sleep(ctx, plainDriverDelay)
}
