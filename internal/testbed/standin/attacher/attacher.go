// Package attacher plays the CSI external-attacher for every driver in a world.
package attacher

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

const (
	callTimeout  = 110 * time.Second // As Longhorn deploys it.
	firstBackoff = time.Second
	lastBackoff  = 5 * time.Minute
)

var punctuation = regexp.MustCompile("[^a-zA-Z0-9-]")

// Finalizer is what the attacher puts on a driver's attachments and volumes.
func Finalizer(driver string) string {
	return "external-attacher/" + punctuation.ReplaceAllString(driver, "-")
}

// Attacher is one world's.
type Attacher struct {
	world                *standin.World
	kube                 kubernetes.Interface
	attachments, volumes *standin.Runner
	stopped              atomic.Bool
	failures             sync.Map // Of failure, by UID and direction.
}

type failure struct {
	backoff time.Duration
	retryAt time.Time
}

// Start serves the world's VolumeAttachments through World.Driver.
func Start(w *standin.World) (*Attacher, error) {
	a := &Attacher{world: w, kube: w.As("csi-attacher").Kube}
	a.attachments = w.NewRunner("attacher", a.syncAttachment)
	a.volumes = w.NewRunner("attacher", a.syncVolume)
	_, attachmentsErr := w.Watch(standin.VolumeAttachments, func(event standin.Event) {
		attachment := event.Object.(*storagev1.VolumeAttachment)
		if !event.Gone {
			a.attachments.Add(attachment.Name)
		} else if volume := attachment.Spec.Source.PersistentVolumeName; volume != nil {
			a.volumes.Add(*volume)
		}
	})
	_, volumesErr := w.Watch(standin.PersistentVolumes, func(event standin.Event) {
		if event.Object.GetDeletionTimestamp() != nil {
			a.volumes.Add(event.Object.GetName())
		}
	})
	return a, errors.Join(attachmentsErr, volumesErr)
}

// SetStopped plays an attacher that is not running.
func (a *Attacher) SetStopped(stopped bool) {
	a.stopped.Store(stopped)
	a.attachments.AddAll()
	a.volumes.AddAll()
}

func (a *Attacher) syncAttachment(ctx context.Context, name string) (time.Duration, error) {
	attachment, err := a.kube.StorageV1().VolumeAttachments().Get(ctx, name, metav1.GetOptions{})
	if err != nil || a.stopped.Load() {
		return 0, ignoreGone(err)
	}
	detaching := attachment.DeletionTimestamp != nil
	// Without its finalizer, an attachment goes and the driver is never told.
	if detaching && !slices.Contains(attachment.Finalizers, Finalizer(attachment.Spec.Attacher)) || !detaching && attachment.Status.Attached {
		return 0, nil
	}
	key := fmt.Sprint(attachment.UID, detaching)
	stored, _ := a.failures.Load(key)
	last, _ := stored.(failure)
	if wait := time.Until(last.retryAt); wait > 0 {
		return wait, nil
	}

	work := a.attach
	if detaching {
		work = a.detach
	}
	err = work(ctx, attachment)
	if err == nil || apierrors.IsConflict(err) || ctx.Err() != nil {
		return 0, err
	}
	backoff := min(max(2*last.backoff, firstBackoff), lastBackoff)
	a.failures.Store(key, failure{backoff, time.Now().Add(a.world.Scaled(backoff))})
	problem := &storagev1.VolumeError{Time: metav1.Now(), Message: err.Error()}
	return a.world.Scaled(backoff), a.edit(ctx, attachment, true, func(live *storagev1.VolumeAttachment) {
		if detaching {
			live.Status.DetachError = problem
		} else {
			live.Status.AttachError = problem
		}
	})
}

func (a *Attacher) attach(ctx context.Context, attachment *storagev1.VolumeAttachment) error {
	volume, err := a.volumeOf(ctx, attachment)
	if err != nil {
		return err
	}
	if volume.DeletionTimestamp != nil {
		return fmt.Errorf("PersistentVolume %q is marked for deletion", volume.Name)
	}
	finalizer := Finalizer(attachment.Spec.Attacher)
	if !slices.Contains(volume.Finalizers, finalizer) {
		volume.Finalizers = append(volume.Finalizers, finalizer)
		if _, err := a.kube.CoreV1().PersistentVolumes().Update(ctx, volume, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	if !slices.Contains(attachment.Finalizers, finalizer) {
		attachment.Finalizers = append(attachment.Finalizers, finalizer)
		if _, err := a.kube.StorageV1().VolumeAttachments().Update(ctx, attachment, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	if err := a.call(ctx, a.world.Driver(attachment.Spec.Attacher).Publish, volume, attachment); err != nil {
		return err
	}
	return a.edit(ctx, attachment, true, func(live *storagev1.VolumeAttachment) {
		live.Status.Attached, live.Status.AttachError = true, nil
	})
}

func (a *Attacher) detach(ctx context.Context, attachment *storagev1.VolumeAttachment) error {
	volume, err := a.volumeOf(ctx, attachment)
	if err != nil {
		return err
	}
	if err := a.call(ctx, a.world.Driver(attachment.Spec.Attacher).Unpublish, volume, attachment); err != nil {
		return err
	}
	if err := a.edit(ctx, attachment, true, func(live *storagev1.VolumeAttachment) { live.Status = storagev1.VolumeAttachmentStatus{} }); err != nil {
		return err
	}
	return a.edit(ctx, attachment, false, func(live *storagev1.VolumeAttachment) {
		live.Finalizers = withoutFinalizer(live.Finalizers, attachment.Spec.Attacher)
	})
}

func (a *Attacher) call(ctx context.Context, method func(context.Context, *corev1.PersistentVolume, string) error, volume *corev1.PersistentVolume, attachment *storagev1.VolumeAttachment) error {
	ctx, cancel := context.WithTimeout(ctx, a.world.Scaled(callTimeout))
	defer cancel()
	return method(ctx, volume, attachment.Spec.NodeName)
}

func (a *Attacher) volumeOf(ctx context.Context, attachment *storagev1.VolumeAttachment) (*corev1.PersistentVolume, error) {
	name := attachment.Spec.Source.PersistentVolumeName
	if name == nil {
		return nil, errors.New("the stand-in serves no inline volume")
	}
	volume, err := a.kube.CoreV1().PersistentVolumes().Get(ctx, *name, metav1.GetOptions{})
	if err == nil && volume.Spec.CSI == nil {
		return nil, fmt.Errorf("PersistentVolume %q is not a CSI volume", *name)
	}
	return volume, err
}

// edit changes an attachment or its status, unless it is gone or replaced.
func (a *Attacher) edit(ctx context.Context, attachment *storagev1.VolumeAttachment, status bool, change func(*storagev1.VolumeAttachment)) error {
	api := a.kube.StorageV1().VolumeAttachments()
	update := api.Update
	if status {
		update = api.UpdateStatus
	}
	return ignoreGone(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		live, err := api.Get(ctx, attachment.Name, metav1.GetOptions{})
		if err != nil || live.UID != attachment.UID {
			return err
		}
		change(live)
		_, err = update(ctx, live, metav1.UpdateOptions{})
		return err
	}))
}

// syncVolume lets a deleted PersistentVolume go once no attachment names it.
func (a *Attacher) syncVolume(ctx context.Context, name string) (time.Duration, error) {
	volume, err := a.kube.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	if err != nil || a.stopped.Load() || volume.DeletionTimestamp == nil || volume.Spec.CSI == nil ||
		!slices.Contains(volume.Finalizers, Finalizer(volume.Spec.CSI.Driver)) {
		return 0, ignoreGone(err)
	}
	attachments, err := a.kube.StorageV1().VolumeAttachments().List(ctx, metav1.ListOptions{})
	if err != nil {
		return 0, err
	}
	for _, attachment := range attachments.Items {
		if source := attachment.Spec.Source.PersistentVolumeName; source != nil && *source == name {
			return 0, nil
		}
	}
	volume.Finalizers = withoutFinalizer(volume.Finalizers, volume.Spec.CSI.Driver)
	_, err = a.kube.CoreV1().PersistentVolumes().Update(ctx, volume, metav1.UpdateOptions{})
	return 0, ignoreGone(err)
}

func withoutFinalizer(finalizers []string, driver string) []string {
	return slices.DeleteFunc(finalizers, func(name string) bool { return name == Finalizer(driver) })
}

func ignoreGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
