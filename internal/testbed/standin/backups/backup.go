package backups

import (
	"context"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// BackupFinalizer is that of Harvester's backup controller.
const BackupFinalizer = "wrangler.cattle.io/harvester-vm-backup-controller"

const (
	typeBackup, typeSnapshot = "backup", "snapshot"
	// The snapshot classes that Harvester uses for the two types.
	classUpload, classLocal = "longhorn", "longhorn-snapshot"

	turnedUnready = "Change back to non-ready"
)

var target = &backupTarget{Endpoint: "nfs://backups.invalid:/harvester"}

// backupMoves is Harvester's backup controller.
func (s *state) backupMoves() []move {
	return each(s.backups, func(b *backup) []move {
		switch {
		case b.Deleting() && b.Status.Target != nil && s.targetDown:
			return nil
		case b.Deleting():
			return s.api.backups.release(ReleaseBackup, b, BackupFinalizer)
		}
		return first(s.api.backups.protect(b, BackupFinalizer), s.advanceBackup(b))
	})
}

func (s *state) advanceBackup(b *backup) []move {
	switch {
	case b.Status.ReadyToUse && (b.Spec.Type == typeSnapshot || s.targetDown), b.Status.Conditions.get(ready).Message == turnedUnready:
		return nil
	case b.Status.ReadyToUse:
		return s.api.backups.update("upload the metadata", b, func(b *backup) { b.Status.Conditions.set(metadataReady, true, "") })
	case b.Status.Source == nil:
		return s.initBackup(b)
	}
	return first(s.createSnapshots(b), s.api.backups.update("note the disks' progress", b, s.copyProgress), s.conclude(b))
}

func (s *state) failBackup(b *backup, message string) []move {
	return s.api.backups.update("report an error", b, func(b *backup) {
		b.Status.Error = &failure{message}
		b.Status.Conditions.set(inProgress, false, message)
		b.Status.Conditions.set(ready, false, "Not Ready")
	})
}

// initBackup copies the VM's spec and Secrets into the status.
func (s *state) initBackup(b *backup) []move {
	vm := named(s.vms, b.Spec.Source.Name)
	if vm == nil || vm.Deleting() {
		return s.failBackup(b, fmt.Sprintf("virtualmachine %q not found", b.Spec.Source.Name))
	}
	status := backupStatus{SourceUID: vm.UID, Source: &backupSource{vm.Spec}}
	if b.Spec.Type == typeBackup {
		status.Target = target
	}
	var secrets []string
	for _, v := range vm.Spec.Template.Spec.Volumes {
		if v.CloudInit != nil && v.CloudInit.Secret != nil {
			secrets = append(secrets, v.CloudInit.Secret.Name)
		}
		if v.Claim == nil {
			continue
		}
		volume := s.volumeOf(v.Claim.ClaimName)
		if volume == nil {
			return s.failBackup(b, "unbound PVC "+v.Claim.ClaimName)
		}
		disk := volumeBackup{Name: b.Name + "-volume-" + v.Claim.ClaimName, VolumeName: v.Name, Driver: volume.Driver}
		disk.Claim.Metadata.Name, disk.Claim.Spec = v.Claim.ClaimName, named(s.claims, v.Claim.ClaimName).Spec
		status.Volumes = append(status.Volumes, disk)
	}
	return []move{{InitBackup, func(ctx context.Context) error {
		for _, name := range secrets {
			secret, err := s.w.As(harvester).Kube.CoreV1().Secrets(b.Namespace).Get(ctx, name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			status.Secrets = append(status.Secrets, secretBackup{name, secret.Data})
		}
		return s.api.backups.update(InitBackup, b, func(b *backup) { b.Status = status })[0].make(ctx)
	}}}
}

// createSnapshots also makes again one that was deleted.
func (s *state) createSnapshots(b *backup) []move {
	for _, disk := range b.Status.Volumes {
		if named(s.snapshots, disk.Name) != nil {
			continue
		}
		if disk.Upload != "" {
			// Upstream binds a new snapshot to the upload, once Longhorn has synced that.
			return s.failBackup(b, fmt.Sprintf("backup %q not found", disk.Upload))
		}
		made := &snapshot{ObjectMeta: metav1.ObjectMeta{Name: disk.Name, OwnerReferences: s.api.backups.owning(b)}}
		made.Spec.Class, made.Spec.Source.Claim = classLocal, disk.Claim.Metadata.Name
		if b.Spec.Type == typeBackup {
			made.Spec.Class = classUpload
		}
		freeze := s.api.backups.update("note that nothing is frozen", b, func(b *backup) {
			metav1.SetMetaDataAnnotation(&b.ObjectMeta, "harvesterhci.io/snapshotFreezeFS", "false")
		})
		return first(freeze, s.api.snapshots.create(CreateSnapshot, made))
	}
	return nil
}

func (s *state) copyProgress(b *backup) {
	for i := range b.Status.Volumes {
		disk := &b.Status.Volumes[i]
		if snap := named(s.snapshots, disk.Name); snap != nil && !snap.Deleting() {
			disk.ReadyToUse, disk.Error = snap.Status.ReadyToUse, snap.Status.Error
			if u := s.uploadOf(snap.UID); u != nil && u.Status.State != "" {
				disk.Upload = u.Name
			}
		}
	}
}

func (s *state) conclude(b *backup) []move {
	if i := slices.IndexFunc(b.Status.Volumes, func(disk volumeBackup) bool { return disk.Error != nil }); i >= 0 {
		return s.failBackup(b, fmt.Sprintf("VolumeSnapshot %s in error state", b.Status.Volumes[i].Name))
	}
	switch {
	case !slices.ContainsFunc(b.Status.Volumes, func(disk volumeBackup) bool { return !disk.ReadyToUse }):
		return s.api.backups.update(FinishBackup, b, func(b *backup) {
			b.Status.ReadyToUse, b.Status.CreationTime, b.Status.Error = true, ptr.To(metav1.Now()), nil
			b.Status.Conditions.set(inProgress, false, "Operation complete")
			b.Status.Conditions.set(ready, true, "Operation complete")
		})
	case b.Status.Error != nil:
		return nil
	}
	return s.api.backups.update("report progress", b, func(b *backup) {
		b.Status.Conditions.set(inProgress, true, "Operation in progress")
		b.Status.Conditions.set(ready, false, "Not ready")
	})
}
