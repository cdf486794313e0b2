package volume_test

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

func patchesTickets(w testbed.Write) bool { return w.Is("patch", longhorn.Attachments) }

func (f *storage) ticketPatches() int {
	return len(slices.DeleteFunc(f.client.Writes(), func(w testbed.Write) bool { return !patchesTickets(w) }))
}

func (f *storage) assertNoAttachment(node string) {
	f.t.Helper()
	if _, err := f.Kube.StorageV1().VolumeAttachments().Get(f.ctx, f.attachmentName(node), metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		f.t.Errorf("the VolumeAttachment's name on %s is not free: %v", node, err)
	}
}

func (f *storage) orphanOnSource() {
	f.Must(f.lh.Publish(f.ctx, f.handle, f.source))
}

var errCut = errors.New("the connection is cut")

func TestNothingCanAttachWhileATicketIsRemoved(t *testing.T) {
	f := onLonghorn(t)
	f.orphanOnSource()
	f.client.Before(func(w testbed.Write) error {
		if !patchesTickets(w) {
			return nil
		}
		// A detach deletes by name, whoever the attacher is.
		attachments := f.Kube.StorageV1().VolumeAttachments()
		f.Must(attachments.Delete(f.ctx, f.attachmentName(f.source), metav1.DeleteOptions{}))
		held, err := attachments.Get(f.ctx, f.attachmentName(f.source), metav1.GetOptions{})
		if err != nil || held.Spec.Attacher == f.driver {
			t.Errorf("no lock keeps the name: %v, %v", held, err)
		}
		return nil
	})
	f.untilDone("the sweep", f.sweep(f.eager()))
	f.assertNoAttachment(f.source)
	f.runGuest(f.source)
}

func TestARemovalThatLandsLateFails(t *testing.T) {
	for name, dies := range map[string]bool{"its sender hears an error": false, "its sender dies": true} {
		t.Run(name, func(t *testing.T) {
			if !dies {
				testbed.Long(t)
			}
			f := onLonghorn(t)
			f.orphanOnSource()
			var late atomic.Pointer[testbed.Write]
			f.client.Before(func(w testbed.Write) error {
				if patchesTickets(w) && late.CompareAndSwap(nil, &w) || dies && late.Load() != nil {
					return errCut
				}
				return nil
			})
			f.Until("the removal to be sent", func() bool {
				_, err := f.sweep(f.eager())()
				return errors.Is(err, errCut)
			})
			if dies {
				f.host = f.Host("volume", "evidence-reader")
				f.untilBlocked(volume.ReasonLocked, f.sweep(volume.ReleaseOptions{}))
				// One step, since the next would remove the ticket.
				_, err := f.sweep(f.eager())()
				f.Must(err)
			}
			f.assertNoAttachment(f.source)

			f.runGuest(f.source)
			_, err := f.Dynamic.Resource(longhorn.Attachments).Namespace(f.LonghornNamespace).Patch(f.ctx, f.handle, types.MergePatchType, late.Load().Body, metav1.PatchOptions{})
			if !apierrors.IsConflict(err) {
				t.Errorf("the removal, arriving under a new guest, got: %v", err)
			}
		})
	}
}

func TestALockIsSweptUpAfterItsTicketHasGone(t *testing.T) {
	for name, next := range map[string]func(*storage) step{
		"by a sweep":   func(f *storage) step { return f.sweep(f.eager()) },
		"by a release": func(f *storage) step { return f.release(f.source, f.eager()) },
		"by a repair":  func(f *storage) step { return f.repair(f.repairer().ClearMigration) },
	} {
		t.Run(name, func(t *testing.T) {
			f := onLonghorn(t)
			f.orphanOnSource()
			f.client.Before(func(w testbed.Write) error {
				if w.Is("patch", standin.VolumeAttachments) {
					return errCut
				}
				return nil
			})
			f.Until("the ticket to be removed", func() bool {
				progress, _ := f.sweep(f.eager())()
				return len(progress.Actions) > 0
			})
			f.host = f.Host("volume", "evidence-reader")
			f.untilSeen(volume.ReasonLocked)
			f.untilDone("the next step", next(f))
			f.assertNoAttachment(f.source)
		})
	}
}
