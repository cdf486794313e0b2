package storage_test

import (
	"errors"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/storage"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/disks"
)

var imageImport = kind{"storage-import", disks.Images, "VirtualMachineImage", "import"}

// importing exports "disk" to an image of that backend, and lets that come as far as a move.
func importing(t *testing.T, backend string, held disks.Move) (_ *diskRig, release func()) {
	r := newDiskRig(t, imageImport, "image")
	release = r.disks.Hold(held)
	r.create(disks.Images, `{"kind": "VirtualMachineImage", "metadata": {"name": "image"},
		"spec": {"displayName": "image", "backend": %q, "sourceType": "export-from-volume", "pvcNamespace": %q, "pvcName": "disk"}}`, backend, r.Namespace)
	file := "vmi-" + string(r.get(disks.Images, r.Namespace, r.name).GetUID())
	r.check = func(outcome cancellation.Outcome) error {
		switch image := r.get(disks.Images, r.Namespace, r.name); {
		case outcome == cancellation.Completed && (image == nil || image.GetDeletionTimestamp() != nil || !disks.Imported(image)):
			return errors.New("there is no imported image")
		case outcome == cancellation.Completed:
			return nil
		case image != nil || r.get(disks.BackingImages, r.LonghornNamespace, file) != nil || r.get(disks.DataVolumes, r.Namespace, r.name) != nil:
			return errors.New("the image or its file remains")
		}
		return r.ticketGone()
	}
	r.settle()
	return r, release
}

func TestAnImportIsAbortedAtEveryPhase(t *testing.T) {
	t.Parallel()
	for backend, file := range map[string]string{"backingimage": "BackingImage", "cdi": "DataVolume"} {
		t.Run(backend+" before it begins", func(t *testing.T) {
			testbed.Long(t)
			t.Parallel()
			r, _ := importing(t, backend, disks.BeginImport)
			r.with(storage.Options{Timeout: time.Second}).stepTo(cancellation.Aborted, "")
		})
		t.Run(backend+" while it runs", func(t *testing.T) {
			longUnless(t, backend != "cdi")
			t.Parallel()
			r, _ := importing(t, backend, disks.FinishImport)
			releaseImage, deleteFile, dropTicket := r.disks.Hold(disks.ReleaseImage), r.disks.Hold(disks.DeleteFile), r.disks.Hold(disks.DropTicket)
			r.rehearse("delete VirtualMachineImage")
			r.mustAbort()
			r.stepToBlocker(storage.ReasonRemains, "vm-image-controller")
			releaseImage()
			r.stepToBlocker(storage.ReasonRemains, file)
			if deleteFile(); backend != "cdi" {
				r.settle()
				r.stepToBlocker(storage.ReasonRemains, "bim-ds-controller-vmi-")
			}
			dropTicket()
			r.stepTo(cancellation.Aborted, "")
			r.expectWrites("delete virtualmachineimages")
		})
		t.Run(backend+" too late", func(t *testing.T) {
			longUnless(t, backend != "cdi")
			t.Parallel()
			r, release := importing(t, backend, disks.MarkImported)
			if _, err := r.abort(); !errors.As(err, new(*cancellation.CommittedError)) {
				t.Errorf("the abort gave %v", err)
			}
			release()
			r.stepTo(cancellation.Completed, "")
			if _, err := r.abort(); !errors.Is(err, cancellation.ErrNothingToAbort) {
				t.Errorf("an abort afterwards gave %v", err)
			}
			r.expectWrites()
		})
	}
}

func TestAnImportIsLeftAlone(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r, _ := importing(t, "backingimage", disks.FinishImport)
	host := r.client.Host()
	host.LonghornNamespace = r.Namespace
	_, misled, err := r.process(host, storage.Options{})
	r.Must(err)
	if progress, _ := misled.Abort(r.ctx, r.key(), ""); !blockedBy(belay.ReasonForbidden, "")(cancellation.Token{Blockers: progress.Blockers}) {
		t.Errorf("an abort that looks for Longhorn in the wrong place gave %+v", progress)
	}
	for _, patch := range []string{
		`{"metadata": {"labels": {"harvesterhci.io/upgrade": "hvst-upgrade"}}}`,
		`{"metadata": {"labels": null}, "spec": {"sourceType": "restore"}}`,
		`{"spec": {"sourceType": "upload"}, "status": {"conditions": [{"type": "Imported", "status": "False"}, {"type": "RetryLimitExceeded", "status": "True"}]}}`,
	} {
		r.patch(disks.Images, r.Namespace, r.name, "%s", patch)
		if _, err := r.abort(); !errors.Is(err, cancellation.ErrNothingToAbort) || len(r.client.Writes()) > 0 {
			t.Errorf("after %s the abort gave %v, and wrote %v", patch, err, r.client.Writes())
		}
	}
}

// The writes are the cancel and the deletion.
func TestAnImportRunsOnBeforeEachWrite(t *testing.T) {
	interleave(t, 2, 2, func(t *testing.T) (*rig, func() cancellation.Outcome) {
		r, release := importing(t, "backingimage", disks.FinishImport)
		return r.rig, func() cancellation.Outcome {
			release()
			r.settle()
			return cancellation.Completed
		}
	})
}
