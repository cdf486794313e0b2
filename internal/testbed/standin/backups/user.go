package backups

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func vmNamed(name string) corev1.TypedLocalObjectReference {
	return corev1.TypedLocalObjectReference{APIGroup: ptr.To(vms.Group), Kind: "VirtualMachine", Name: name}
}

func (a api[Spec, Status]) add(ctx context.Context, o *object[Spec, Status]) (types.UID, error) {
	created, err := a.client.Create(ctx, a.encode(o), metav1.CreateOptions{})
	if err != nil {
		return "", err
	}
	return created.GetUID(), nil
}

// Backup starts a backup of a VM to the backup target.
func (c *Controllers) Backup(ctx context.Context, name, vm string) (types.UID, error) {
	return c.api.backups.add(ctx, &backup{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: backupSpec{vmNamed(vm), typeBackup}})
}

// Snapshot starts a backup that stays in the cluster.
func (c *Controllers) Snapshot(ctx context.Context, name, vm string) (types.UID, error) {
	return c.api.backups.add(ctx, &backup{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: backupSpec{vmNamed(vm), typeSnapshot}})
}

// Restore starts a restore. Unless newVM, it replaces the VM and deletes its disks.
func (c *Controllers) Restore(ctx context.Context, name, backup, vm string, newVM bool) (types.UID, error) {
	spec := restoreSpec{Target: vmNamed(vm), BackupName: backup, BackupNamespace: c.w.Namespace, NewVM: newVM}
	return c.api.restores.add(ctx, &restore{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec})
}

// Import creates a backup as Harvester does from the metadata at a backup target.
// It stays unready, as while Longhorn has not synced with that target.
func (c *Controllers) Import(ctx context.Context, name, vm string) (types.UID, error) {
	disk := volumeBackup{Name: name + "-volume-root", VolumeName: "root", Driver: longhorn.Driver, Upload: "backup-0123456789abcdef"}
	disk.Claim.Metadata.Name = "root"
	source := &backupSource{}
	source.Spec.Template.Spec.Domain = map[string]any{"devices": map[string]any{}}
	source.Spec.Template.Spec.Volumes = []machineVolume{{Name: "root", Claim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "root"}}}
	return c.api.backups.add(ctx, &backup{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: backupSpec{vmNamed(vm), typeBackup},
		Status: backupStatus{Target: target, Source: source, Volumes: []volumeBackup{disk}},
	})
}

// TurnUnready does what Harvester's health check does to a finished backup whose
// data it cannot find.
func (c *Controllers) TurnUnready(ctx context.Context, name string) error {
	c.stepping.Lock()
	defer c.stepping.Unlock()
	all, err := c.api.backups.list(ctx, "")
	if err != nil {
		return err
	}
	b := named(all, name)
	if b == nil || !b.Status.ReadyToUse {
		return fmt.Errorf("there is no ready backup %s", name)
	}
	return c.api.backups.update("", b, func(b *backup) {
		b.Status.ReadyToUse = false
		b.Status.Conditions.set(ready, false, turnedUnready)
		for i := range b.Status.Volumes {
			b.Status.Volumes[i].ReadyToUse = false
		}
	})[0].make(ctx)
}
