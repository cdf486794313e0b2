package backup

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// backupState is a snapshot of a backup and of all that it is made of.
type backupState struct {
	subject cancellation.Subject
	// backup is nil once it is gone.
	backup *harvester.Backup

	// What it is known to have had, now or earlier.
	snapshotUIDs, uploadNames, handles names
	since                              time.Time

	// readers are the unfinished restores that name it.
	readers     []*harvester.Restore
	snapshots   []*harvester.Snapshot
	contents    []*harvester.SnapshotContent
	uploads     []*longhorn.Backup
	attachments []*longhorn.Attachment
}

// whyKept says why a backup is no running one, or returns "". That it is unready
// does not mean that it runs.
func whyKept(b *harvester.Backup) string {
	switch {
	case b.Status.ReadyToUse:
		return "has finished"
	case b.Imported():
		return "was imported from the backup target"
	case b.WasReady():
		return "finished earlier, though it is not ready now"
	}
	return ""
}

func (s *backupState) status() (status operation.Status) {
	if s.backup != nil {
		if status.Finished = whyKept(s.backup); s.backup.Status.Error != nil {
			status.Blockers = failing(s.subject.Ref())
		}
	}
	return status
}

func (s *backupState) facts() map[string]string {
	facts := map[string]string{factSnapshots: s.snapshotUIDs.String(), factUploads: s.uploadNames.String(), factHandles: s.handles.String()}
	if s.backup != nil {
		facts[kubevirt.FactVM], facts[factSince] = s.backup.Spec.Source.Name, s.since.UTC().Format(time.RFC3339)
	}
	return facts
}

func (s *backupState) undo() (u operation.Undo) {
	ref := s.subject.Ref()
	switch {
	case s.backup == nil:
		s.listRemains(&u)
	case deleting(s.backup):
		u.Block(ReasonFinalizer, ref, "The backup "+lingers(s.backup)+". Harvester lets go only once it has reached the backup target.",
			"Make the backup target reachable, and check that Harvester's controller runs.")
	case s.allSaved():
		u.Block(ReasonFinishing, ref, "Every disk has been saved, so the backup is kept until Harvester marks it ready.",
			"Wait. If it lasts, run `kubectl belay explain` on it: a snapshot may be stale. If you do not want the backup, delete it yourself.")
	case len(s.readers) > 0:
		for _, restore := range s.readers {
			u.Block(ReasonInUse, harvester.Restores.RefTo(restore), "This restore is reading the backup.", "Let the restore finish, or abort it.")
		}
	default:
		u.Delete(backups, s.backup, "it was cancelled before it finished")
	}
	return u
}

// allSaved reports whether only Harvester's last write is missing. The news of
// each disk travels from Longhorn through its snapshot to the backup.
func (s *backupState) allSaved() bool {
	unsaved := func(v harvester.VolumeBackup) bool {
		i := slices.IndexFunc(s.snapshots, func(snapshot *harvester.Snapshot) bool { return snapshot.Name == v.Name })
		if v.ReadyToUse || i < 0 {
			return !v.ReadyToUse
		}
		return !s.snapshots[i].Status.ReadyToUse && !slices.ContainsFunc(s.uploads, func(upload *longhorn.Backup) bool {
			return upload.Completed() && uploadOf(upload, s.snapshots[i].UID)
		})
	}
	return len(s.backup.Status.Volumes) > 0 && !slices.ContainsFunc(s.backup.Status.Volumes, unsaved)
}

func (s *backupState) listRemains(u *operation.Undo) {
	const snapshotRemedy = "Check the snapshot controller and the CSI driver. A content whose deletionPolicy is Retain is yours to delete."
	for _, snapshot := range s.snapshots {
		u.Block(ReasonSnapshotRemains, harvester.Snapshots.RefTo(snapshot), "The backup's snapshot "+lingers(snapshot)+".", snapshotRemedy)
	}
	for _, content := range s.contents {
		u.Block(ReasonSnapshotRemains, harvester.SnapshotContents.RefTo(content), "The content of the backup's snapshot "+lingers(content)+".", snapshotRemedy)
	}
	for _, upload := range s.uploads {
		remedy := "If it stays, and no VolumeSnapshot leads to it, nothing else will delete it: do so yourself."
		if deleting(upload) {
			remedy = "Longhorn must reach the backup target, and may let the upload end first. Check the target and Longhorn's managers."
		}
		u.Block(ReasonUploadRemains, longhorn.Backups.RefTo(upload), "Longhorn's backup "+lingers(upload)+".", remedy)
	}
	var tickets []string
	for _, name := range s.uploadNames {
		tickets = append(tickets, longhorn.BackupTicketID(name))
	}
	for _, uid := range s.snapshotUIDs {
		tickets = append(tickets, longhorn.SnapshotTicketID(harvester.DriverSnapshotName(types.UID(uid))))
	}
	for _, attachment := range s.attachments {
		for _, id := range tickets {
			if ticket, ok := attachment.Spec.Tickets[id]; ok {
				u.Block(ReasonTicketRemains, longhorn.Attachments.RefTo(attachment), fmt.Sprintf("Ticket %s still asks for the volume on %s.", id, ticket.NodeID),
					"Longhorn removes it with its backup or snapshot. If that has gone, remove the ticket yourself.")
			}
		}
	}
}

// owns reports whether a Longhorn backup is known to be this backup's.
func (s *backupState) owns(upload *longhorn.Backup) bool {
	return slices.Contains(s.uploadNames, upload.Name) || slices.ContainsFunc(s.snapshotUIDs, func(uid string) bool { return uploadOf(upload, types.UID(uid)) })
}

// mayOwn reports whether a Longhorn backup of one of the volumes could be of a
// snapshot that came and went unseen: it is recent, is no finished backup, and is
// of none of the snapshots that exist.
func (s *backupState) mayOwn(upload *longhorn.Backup, existing []*harvester.Snapshot) bool {
	return s.backup == nil && strings.HasPrefix(upload.Spec.SnapshotName, harvester.DriverSnapshotName("")) &&
		(!upload.Completed() || deleting(upload)) && !upload.CreationTimestamp.Time.Before(s.since) &&
		!slices.ContainsFunc(existing, func(snapshot *harvester.Snapshot) bool { return uploadOf(upload, snapshot.UID) })
}

func uploadOf(upload *longhorn.Backup, snapshot types.UID) bool {
	return upload.Spec.SnapshotName == harvester.DriverSnapshotName(snapshot)
}

// reads reports whether a restore needs the backup. One that is being deleted
// does not, and Harvester holds it for as long as the backup is unready.
func (s *backupState) reads(r *harvester.Restore) bool {
	return r.Spec.BackupNamespace == s.subject.Namespace && r.Spec.BackupName == s.subject.Name && !r.Status.Complete && !deleting(r)
}
