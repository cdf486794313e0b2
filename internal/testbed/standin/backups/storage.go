package backups

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

const (
	finalizerAsSource = "snapshot.storage.kubernetes.io/volumesnapshot-as-source-protection"
	finalizerBound    = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection"
	finalizerContent  = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"

	labelVolume = "backup-volume"
	completed   = "Completed"
)

// snapshotMoves is the snapshot controller.
func (s *state) snapshotMoves() []move {
	api := s.api.snapshots
	return each(s.snapshots, func(snap *snapshot) []move {
		name := "snapcontent-" + string(snap.UID)
		bound, volume := named(s.contents, name), s.volumeOf(snap.Spec.Source.Claim)
		switch {
		case snap.Deleting() && bound != nil:
			return first(s.api.contents.remove(bound), api.release("release a deleted snapshot", snap, finalizerAsSource))
		case snap.Deleting():
			return api.update("release a deleted snapshot", snap, func(snap *snapshot) { snap.Finalizers = nil })
		case bound != nil:
			status := snapshotStatus{Content: name, ReadyToUse: bound.Status.ReadyToUse, Error: bound.Status.Error}
			return first(api.setStatus("copy a content's status", snap, status), api.protect(snap, finalizerBound))
		case volume == nil:
			return nil
		}
		made := &content{ObjectMeta: metav1.ObjectMeta{
			Name: name, Finalizers: []string{finalizerContent}, Labels: map[string]string{standin.CellLabel: s.w.Name},
		}}
		made.Spec.Class, made.Spec.Source.Handle = snap.Spec.Class, volume.VolumeHandle
		made.Spec.Snapshot = corev1.ObjectReference{Namespace: snap.Namespace, Name: snap.Name, UID: snap.UID}
		return first(api.protect(snap, finalizerAsSource), s.api.contents.create("create a content", made))
	})
}

func (s *state) uploadOf(snapshot types.UID) *upload {
	return find(s.uploads, func(u *upload) bool { return u.Spec.SnapshotName == "snapshot-"+string(snapshot) })
}

// contentMoves is the sidecar, and Longhorn's CSI driver behind it. The driver
// asks for an upload's deletion, and does not wait for it.
func (s *state) contentMoves() []move {
	api := s.api.contents
	return each(s.contents, func(c *content) []move {
		uid, volume := string(c.Spec.Snapshot.UID), c.Spec.Source.Handle
		u := s.uploadOf(c.Spec.Snapshot.UID)
		report := func(status contentStatus) []move { return api.setStatus("report the driver's answer", c, status) }
		switch {
		case c.Deleting() && c.Status.Handle != "":
			return first(s.api.uploads.remove(u), api.release(ReleaseContent, c, finalizerContent))
		case c.Deleting() && (u == nil || s.handleLost):
			return api.release(ReleaseContent, c, finalizerContent)
		case c.Status.ReadyToUse:
			return nil
		case c.Spec.Class == classLocal:
			return report(contentStatus{Handle: fmt.Sprintf("snap://%s/snapshot-%s", volume, uid), ReadyToUse: true})
		case u != nil && s.handleLost:
			return report(contentStatus{Error: &failure{"failed to sync the backup"}})
		case u != nil:
			return report(contentStatus{Handle: fmt.Sprintf("bak://%s/%s", volume, u.Name), ReadyToUse: u.Status.State == completed})
		case s.targetDown:
			return report(contentStatus{Error: &failure{"backup target default is not available"}})
		}
		return s.api.uploads.create(CreateUpload, &upload{
			ObjectMeta: metav1.ObjectMeta{
				Name:   "backup-" + strings.ReplaceAll(uid, "-", "")[:16],
				Labels: map[string]string{labelVolume: volume}, Finalizers: []string{longhorn.Finalizer},
			},
			Spec: uploadSpec{SnapshotName: "snapshot-" + uid},
		})
	})
}

// uploadMoves is Longhorn's backup controller.
func (s *state) uploadMoves() []move {
	api := s.api.uploads
	return each(s.uploads, func(u *upload) []move {
		switch {
		case u.Deleting() && s.targetDown, u.Status.State == completed && !u.Deleting():
			return s.ticket(u, false)
		case u.Deleting():
			// Upstream drops the ticket first. Holding that plays one left behind.
			return append(s.ticket(u, false), api.release(ReleaseUpload, u, longhorn.Finalizer)...)
		case u.Status.State == "":
			return first(s.ticket(u, true), api.setStatus("start an upload", u, uploadStatus{"InProgress"}))
		case s.targetDown:
			return nil
		}
		return api.setStatus(FinishUpload, u, uploadStatus{completed})
	})
}

// ticket adds or removes the one that keeps a volume attached, on the first node.
func (s *state) ticket(u *upload, wanted bool) []move {
	attachment, id := named(s.tickets, u.Labels[labelVolume]), longhorn.TicketBackup+"-"+u.Name
	if attachment == nil {
		return nil
	}
	if _, exists := attachment.Spec.Tickets[id]; exists == wanted {
		return nil
	}
	name, value := RemoveTicket, "null"
	if wanted {
		node := s.w.Unique("node-1")
		name, value = "add a ticket", fmt.Sprintf(`{"id":%q,"type":%q,"nodeID":%q,"parameters":{"disableFrontend":"any"}}`, id, longhorn.TicketBackup, node)
	}
	return []move{{name, func(ctx context.Context) error {
		patch := fmt.Appendf(nil, `{"spec":{"attachmentTickets":{%q:%s}}}`, id, value)
		_, err := s.api.tickets.client.Patch(ctx, attachment.Name, types.MergePatchType, patch, metav1.PatchOptions{})
		return err
	}}}
}

// restoredDriver serves restored volumes, with no Longhorn behind it.
const restoredDriver = "restored.csi.belay.test"

// volumeMoves is the provisioner of claims that have a snapshot as their source.
func (s *state) volumeMoves() []move {
	api := s.w.As(provisioner).Kube.CoreV1().PersistentVolumes()
	provision := each(s.claims, func(claim *corev1.PersistentVolumeClaim) []move {
		name := s.w.Unique("pvc-" + string(claim.UID))
		if claim.Spec.DataSource == nil || claim.Spec.VolumeName != "" || claim.DeletionTimestamp != nil || named(s.volumes, name) != nil {
			return nil
		}
		return []move{{Provision, func(ctx context.Context) error {
			_, err := api.Create(ctx, &corev1.PersistentVolume{
				ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": restoredDriver}},
				Spec: corev1.PersistentVolumeSpec{
					Capacity: claim.Spec.Resources.Requests, AccessModes: claim.Spec.AccessModes, VolumeMode: claim.Spec.VolumeMode,
					ClaimRef:                      &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
					PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: restoredDriver, VolumeHandle: name}},
					PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
				},
			}, metav1.CreateOptions{})
			return err
		}}}
	})
	return append(provision, each(s.volumes, func(pv *corev1.PersistentVolume) []move {
		if pv.Spec.CSI == nil || pv.Spec.CSI.Driver != restoredDriver || pv.Status.Phase != corev1.VolumeReleased || pv.DeletionTimestamp != nil {
			return nil
		}
		return []move{{Reclaim, func(ctx context.Context) error { return api.Delete(ctx, pv.Name, metav1.DeleteOptions{}) }}}
	})...)
}
