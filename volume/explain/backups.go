package explain

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

const readHarvester = "Read the log of Harvester's controller, the deployment harvester in harvester-system."

func began[T any](s *snapshot, kind kube.Resource[T], obj metav1.Object) time.Time {
	since := obj.GetCreationTimestamp().Time
	for _, c := range detail[harvester.OperationDetail](s, kind, obj.GetNamespace(), obj.GetName()).Status.Conditions {
		since = earliest(since, c.Updated.Time())
	}
	return since
}

// backupCauses follows an unfinished backup through its snapshots to their uploads.
func (s *snapshot) backupCauses(b *harvester.Backup) []cause {
	ref := harvester.Backups.RefTo(b)
	if b.DeletionTimestamp != nil {
		var target []cause
		if b.Spec.Type != "snapshot" {
			target = s.targetCauses(lh.VolumeDetail{})
		}
		return dated(deletedAt(b), first(target, held(ref, b)))
	}
	if b.WasReady() || b.Imported() {
		return nil
	}
	abort := " Or run " + plugin("abort", "vmbackup", b.Namespace, b.Name) + "."
	var causes, failing []cause
	last := began(s, harvester.Backups, b)
	for _, v := range b.Status.Volumes {
		if snapshot, known := get(s, harvester.Snapshots, b.Namespace, v.Name); snapshot != nil {
			causes = append(causes, s.snapshotCauses(snapshot, v.LonghornBackup)...)
			last = latest(last, extraOf(s, harvester.Snapshots, b.Namespace, v.Name).written)
		} else if known {
			causes = append(causes, stalled(ref, fmt.Sprintf("It has no VolumeSnapshot of claim %s.", v.Claim.Metadata.Name), readHarvester+abort)...)
		} else {
			causes = append(causes, busy...)
		}
	}
	if b.Status.Error != nil {
		// Its text may quote the VM's Secrets.
		failing = because(symptom, reasonHarvesterRetrying, ref, "Harvester reports an error, and retries with no time limit.",
			"Read it with "+kubectl(b.Namespace, "get vmbackup %s -o jsonpath={.status.error}", b.Name)+", and clear the cause."+abort)
	}
	if causes = deepest(causes); len(causes) > 0 && causes[0].depth > waiting {
		failing = nil
	}
	return dated(began(s, harvester.Backups, b), first(failing, causes, dated(last, stalled(ref, "No snapshot of it is unfinished, and Harvester has not marked it ready.", readHarvester+abort))))
}

// sourceCauses says why a claim cannot be made from a snapshot.
func (s *snapshot) sourceCauses(namespace, name string) []cause {
	if snapshot := named(s, harvester.Snapshots, namespace, name); snapshot != nil {
		return s.snapshotCauses(snapshot, "")
	}
	return nil
}

// uploadOf returns Longhorn's backup of a snapshot, whose name Harvester may have noted.
func (s *snapshot) uploadOf(snapshot *harvester.Snapshot, name string) *lh.Backup {
	for _, upload := range s.uploads() {
		if upload.Name == name || upload.Spec.SnapshotName == harvester.DriverSnapshotName(snapshot.UID) {
			return upload
		}
	}
	return nil
}

func (s *snapshot) uploads() []*lh.Backup {
	if s.uploadList == nil {
		s.uploadList = append([]*lh.Backup{}, all(s, lh.Backups, s.client.LonghornNamespace, kube.All)...)
	}
	return s.uploadList
}

func (s *snapshot) snapshotCauses(snapshot *harvester.Snapshot, uploadName string) []cause {
	ref := harvester.Snapshots.RefTo(snapshot)
	if snapshot.Status.ReadyToUse && snapshot.DeletionTimestamp == nil {
		return nil
	}
	own := detail[harvester.SnapshotDetail](s, harvester.Snapshots, snapshot.Namespace, snapshot.Name)
	contentName := cmp.Or(own.Status.Content, harvester.ContentName(snapshot.UID))
	content, known := get(s, harvester.SnapshotContents, "", contentName)
	more := detail[harvester.SnapshotDetail](s, harvester.SnapshotContents, "", contentName)
	failure, upload := cmp.Or(more.Status.Error, own.Status.Error), s.uploadOf(snapshot, uploadName)
	sidecar := s.sidecarCauses(more.Spec.Driver, "csi-snapshotter")
	var failing, below []cause
	if failure.Message != "" {
		failing = because(symptom, ReasonReportsError, ref, fmt.Sprintf("It reports %q.", failure.Message), "Clear what that names; it is retried. Or delete the snapshot, by aborting its backup if it has one.")
	}
	if upload != nil {
		below = s.uploadCauses(upload)
	}
	if snapshot.DeletionTimestamp != nil {
		return dated(deletedAt(snapshot), first(sidecar, faults(below), failing, held(ref, snapshot)))
	}
	if upload != nil && upload.Completed() {
		return first(sidecar, s.staleCauses(snapshot, upload, failure.Message, failure.Time.Time()))
	}
	if own.Spec.Source.Claim != "" {
		for _, r := range s.inspect(snapshot.Namespace, own.Spec.Source.Claim) {
			state, _ := r.Backend.(longhorn.State)
			below = slices.Concat(below, faults(s.toCauses(r.ClaimBlockers())), faults(s.serviceCauses(r)))
			if c := s.volumeDetail(state).Status.Conditions.Get("TooManySnapshots"); c.Status == "True" && upload == nil && len(failing) > 0 {
				below = append(below, complaint(state.Ref(), c, "Delete snapshots of the volume that you no longer need, or raise its spec.snapshotMaxCount.")...)
			}
		}
	}
	absent := stalled(ref, "It has no VolumeSnapshotContent.", "Check that the snapshot-controller runs, and that the VolumeSnapshotClass exists.")
	if _, seesUploads := list(s, lh.BackupTargets, s.client.LonghornNamespace, kube.All); !known || content != nil && (more.Spec.Driver != longhorn.Driver || !seesUploads) {
		absent = busy
	} else if content != nil {
		absent = stalled(ref, "Longhorn has neither finished it nor begun an upload.", "Read "+kubectl(s.client.LonghornNamespace, "logs -l app=csi-snapshotter")+".")
	}
	var target []cause
	if upload == nil && len(failing) > 0 && s.isForBackup(snapshot) {
		target = s.targetCauses(lh.VolumeDetail{})
	}
	return dated(earliest(snapshot.CreationTimestamp.Time, failure.Time.Time()), first(deepest(sidecar, below, target, failing), absent))
}

// isForBackup tells a snapshot that is uploaded from one that stays on the volume.
func (s *snapshot) isForBackup(snapshot *harvester.Snapshot) bool {
	return slices.ContainsFunc(snapshot.OwnerReferences, func(owner metav1.OwnerReference) bool {
		b := named(s, harvester.Backups, snapshot.Namespace, owner.Name)
		return b != nil && b.UID == owner.UID && b.Spec.Type != "snapshot"
	})
}

// staleCauses is for a snapshot whose upload has finished. The sidecar learns of that at
// its next retry, up to five minutes later, unless an error has made it give up.
func (s *snapshot) staleCauses(snapshot *harvester.Snapshot, upload *lh.Backup, failure string, failedAt time.Time) []cause {
	since := detail[lh.BackupDetail](s, lh.Backups, upload.Namespace, upload.Name).Status.Finished.Time()
	d, message := waiting, fmt.Sprintf("The data is saved: Longhorn's backup %s is Completed. But the csi-snapshotter has not marked the snapshot ready.", upload.Name)
	if failure != "" {
		d, message = fault, message+fmt.Sprintf(" It keeps the old error %q.", failure)
	}
	return dated(cmp.Or(since, failedAt, extraOf(s, lh.Backups, upload.Namespace, upload.Name).written), because(d, ReasonSnapshotStale, harvester.Snapshots.RefTo(snapshot), message,
		"Have the csi-snapshotter look again: "+kubectl(upload.Namespace, "rollout restart deployment csi-snapshotter")+". Keep the backup."))
}

func (s *snapshot) uploadCauses(upload *lh.Backup) []cause {
	ref, status := lh.Backups.RefTo(upload), detail[lh.BackupDetail](s, lh.Backups, upload.Namespace, upload.Name).Status
	if upload.Completed() && upload.DeletionTimestamp == nil {
		return nil
	}
	name := upload.Labels[lh.LabelBackupVolume]
	named(s, lh.Volumes, upload.Namespace, name)
	target := s.targetCauses(s.volumeDetail(longhorn.State{Namespace: upload.Namespace, Name: name}))
	written := extraOf(s, lh.Backups, upload.Namespace, upload.Name).written
	switch state := upload.Status.State; {
	case len(target) > 0:
		return target
	case upload.DeletionTimestamp != nil:
		return held(ref, upload)
	case state == "Error" || state == "Unknown":
		return because(fault, ReasonReportsError, ref, fmt.Sprintf("The upload has failed: %q.", cmp.Or(status.Error, state)),
			"Clear what that names. Longhorn does not resume an upload, so abort the backup that it belongs to, and take another.")
	case s.lasted(written, workingFactor):
		return dated(written, stalled(ref, fmt.Sprintf("The upload is %q, and has not moved from %d%%.", state, status.Progress),
			"Check the path to the backup target, and read the log of the longhorn-manager that owns the volume. Or abort the backup that it belongs to."))
	}
	return busy
}

func (s *snapshot) restoreCauses(r *harvester.Restore) []cause {
	ref := harvester.Restores.RefTo(r)
	if r.DeletionTimestamp != nil || r.Status.Complete {
		return held(ref, r)
	}
	var claims []string
	for _, disk := range detail[harvester.OperationDetail](s, harvester.Restores, r.Namespace, r.Name).Status.Disks {
		claims = append(claims, disk.Claim.Metadata.Name)
	}
	var causes, failing []cause
	last := began(s, harvester.Restores, r)
	for _, report := range s.inspect(r.Namespace, slices.DeleteFunc(claims, func(name string) bool { return name == "" })...) {
		if report.Claim.Object == nil {
			continue // Harvester has yet to make it.
		}
		causes = append(causes, s.arrivalCauses(report, "")...)
		if state, isLonghorn := report.Backend.(longhorn.State); isLonghorn {
			last = latest(last, s.volumeDetail(state).Status.Conditions.Get("Restore").Since())
		} else if report.Volume.PV != "" {
			causes = append(causes, busy...)
		}
	}
	if r.Failing() {
		failing = because(symptom, reasonHarvesterRetrying, ref, "Harvester reports an error, and retries with no time limit.",
			"Read it with "+kubectl(r.Namespace, "get vmrestore %s -o jsonpath={.status.conditions}", r.Name)+", and clear the cause.")
	}
	// A restore is complete only once its VM runs.
	causes = first(deepest(causes), s.guest(r.Namespace, r.Spec.Target.Name).causes())
	return dated(began(s, harvester.Restores, r), first(faults(causes), failing, causes, dated(last, stalled(ref, "No disk of it is being restored, and Harvester has not marked it complete.", readHarvester))))
}
