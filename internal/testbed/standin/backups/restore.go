package backups

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

const (
	restoreFinalizer      = "wrangler.cattle.io/harvester-vm-restore-controller"
	annotationRestoreName = "restore.harvesterhci.io/name"
	annotationRestoreID   = "restore.harvesterhci.io/last-restore-uid"
)

// restoreMoves is Harvester's restore controller.
func (s *state) restoreMoves() []move {
	api := s.api.restores
	return each(s.restores, func(r *restore) []move {
		b := named(s.backups, r.Spec.BackupName)
		switch {
		case r.Deleting() && len(r.Status.Conditions) > 0 && b != nil && !b.Status.ReadyToUse:
			return nil
		case r.Deleting():
			return api.release("release a deleted restore", r, restoreFinalizer)
		case r.Status.Complete:
			return nil
		}
		return first(api.protect(r, restoreFinalizer), s.advanceRestore(r, b))
	})
}

func (s *state) reportRestore(r *restore, progressing bool, message string) []move {
	return s.api.restores.update("report the restore's progress", r, func(r *restore) {
		r.Status.Conditions.set(inProgress, progressing, message)
		r.Status.Conditions.set(ready, false, message)
	})
}

func (s *state) advanceRestore(r *restore, b *backup) []move {
	api, vm := s.api.restores, named(s.vms, r.Spec.Target.Name)
	switch {
	case len(r.Status.Conditions) == 0:
		return s.reportRestore(r, true, "Initializing VirtualMachineRestore")
	case b == nil || !b.Status.ReadyToUse:
		return s.reportRestore(r, false, fmt.Sprintf("VMBackup %s is not ready", r.Spec.BackupName))
	case len(r.Status.Volumes) == 0:
		return api.update("list the restore's disks", r, func(r *restore) { listDisks(r, b, vm) })
	}
	if moves := first(s.createClaims(r), s.writeVM(r, b, vm)); moves != nil {
		return moves
	}
	unbound := func(disk volumeRestore) bool {
		return named(s.claims, disk.Claim.Metadata.Name).Status.Phase != corev1.ClaimBound
	}
	switch {
	case len(r.OwnerReferences) == 0:
		return api.update("give the restore to its VM", r, func(r *restore) { r.OwnerReferences = s.api.vms.owning(vm) })
	case slices.ContainsFunc(r.Status.Volumes, unbound):
		return s.reportRestore(r, true, "Waiting for new PVCs")
	case vm.Spec.RunStrategy == kubevirt.Halted:
		// What KubeVirt's start subresource does.
		return s.patchVM("start the VM", vm, map[string]any{"spec": map[string]any{"runStrategy": kubevirt.Always}})
	case !vm.Status.Ready:
		return s.reportRestore(r, true, "Waiting for target vm to be ready")
	}
	return first(s.deleteOldClaims(r), api.update(FinishRestore, r, func(r *restore) {
		r.Status.Complete = true
		r.Status.Conditions.set(inProgress, false, "Operation complete")
		r.Status.Conditions.set(ready, true, "Operation complete")
	}))
}

func listDisks(r *restore, b *backup, vm *machine) {
	for _, saved := range b.Status.Volumes {
		disk := volumeRestore{VolumeName: saved.VolumeName, Snapshot: saved.Name, Claim: saved.Claim}
		disk.Claim.Metadata.Name = fmt.Sprintf("restore-%s-%s-%s", b.Name, r.UID, saved.VolumeName)
		r.Status.Volumes = append(r.Status.Volumes, disk)
	}
	if r.Spec.NewVM || vm == nil {
		return
	}
	for _, v := range vm.Spec.Template.Spec.Volumes {
		if v.Claim != nil {
			r.Status.DeletedVolumes = append(r.Status.DeletedVolumes, v.Claim.ClaimName)
		}
	}
}

func (s *state) createClaims(r *restore) []move {
	for _, disk := range r.Status.Volumes {
		if named(s.claims, disk.Claim.Metadata.Name) != nil {
			continue
		}
		claim := &corev1.PersistentVolumeClaim{Spec: disk.Claim.Spec, ObjectMeta: metav1.ObjectMeta{
			Name: disk.Claim.Metadata.Name, OwnerReferences: s.api.restores.owning(r), Annotations: map[string]string{annotationRestoreName: r.Name},
		}}
		claim.Spec.VolumeName = ""
		claim.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: ptr.To(Snapshots.Group), Kind: "VolumeSnapshot", Name: disk.Snapshot}
		return []move{{"create a claim", func(ctx context.Context) error {
			_, err := s.w.As(harvester).Kube.CoreV1().PersistentVolumeClaims(r.Namespace).Create(ctx, claim, metav1.CreateOptions{})
			return err
		}}}
	}
	return nil
}

// writeVM creates the target, again if it has gone, or overwrites the one that
// exists. It does not wait for the disks.
func (s *state) writeVM(r *restore, b *backup, vm *machine) []move {
	marks := map[string]string{annotationRestoreName: r.Name, annotationRestoreID: r.Name + "-" + string(r.UID)}
	spec := clone(&b.Status.Source.Spec)
	for _, v := range spec.Template.Spec.Volumes {
		if i := slices.IndexFunc(r.Status.Volumes, func(disk volumeRestore) bool { return disk.VolumeName == v.Name }); i >= 0 {
			v.Claim.ClaimName = r.Status.Volumes[i].Claim.Metadata.Name
		}
	}
	switch {
	case vm == nil:
		return s.api.vms.create(CreateVM, &machine{ObjectMeta: metav1.ObjectMeta{Name: r.Spec.Target.Name, Annotations: marks}, Spec: *spec})
	case vm.Annotations[annotationRestoreID] == marks[annotationRestoreID]:
		return nil
	}
	spec.RunStrategy = kubevirt.Halted
	return s.patchVM("overwrite the VM", vm, map[string]any{"metadata": map[string]any{"annotations": marks}, "spec": spec})
}

func (s *state) patchVM(name Move, vm *machine, fields map[string]any) []move {
	return []move{{name, func(ctx context.Context) error {
		patch, err := json.Marshal(fields)
		if err == nil {
			_, err = s.api.vms.client.Patch(ctx, vm.Name, types.MergePatchType, patch, metav1.PatchOptions{})
		}
		return err
	}}}
}

func (s *state) deleteOldClaims(r *restore) []move {
	for _, name := range r.Status.DeletedVolumes {
		if claim := named(s.claims, name); claim != nil && claim.DeletionTimestamp == nil {
			return []move{{"delete an old claim", func(ctx context.Context) error {
				return s.w.As(harvester).Kube.CoreV1().PersistentVolumeClaims(r.Namespace).Delete(ctx, name, metav1.DeleteOptions{})
			}}}
		}
	}
	return nil
}
