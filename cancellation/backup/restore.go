package backup

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// restoreState is a snapshot of a restore and of all that it has made.
type restoreState struct {
	subject   cancellation.Subject
	mayDelete bool
	// restore is nil once it is gone.
	restore *harvester.Restore
	// vm is whichever has the target's name, and vmi is that VM's.
	vm  *kubevirt.VM
	vmi *kubevirt.VMI

	// wasCommitted outlasts the signs of a boot, for a token that was cancelled first.
	wasCommitted bool
	volumeNames  names

	claims    []*corev1.PersistentVolumeClaim
	volumes   []*corev1.PersistentVolume
	snapshots []*harvester.Snapshot
	// backups are those of every namespace. They are read only to delete the VM.
	backups []*harvester.Backup
}

func (s *restoreState) status() operation.Status {
	status := operation.Status{
		Committed: s.whyCommitted(),
		TooLate:   belay.Blocker{Reason: ReasonCommitted, Remedy: "Let it finish. To undo it afterwards, restore another backup or stop the new VM."},
	}
	if s.restore != nil && s.restore.Failing() {
		status.Blockers = failing(s.subject.Ref())
	}
	if s.restore != nil && s.restore.Status.Complete {
		status.Finished = "has finished"
	}
	return status
}

// madeVM reports whether the VM carries this restore's mark.
func (s *restoreState) madeVM() bool {
	return s.vm != nil && s.vm.Annotations[harvester.AnnotationRestoreID] == harvester.RestoreID(s.subject.Name, s.subject.UID)
}

// vmStays reports whether the restore's VM exists, and nobody has deleted it.
func (s *restoreState) vmStays() bool { return s.madeVM() && !deleting(s.vm) }

func (s *restoreState) whyCommitted() string {
	switch {
	case s.restore != nil && !s.restore.Spec.NewVM:
		return "it replaces a VM, whose spec and Secrets Harvester overwrites at once and does not keep"
	case s.restore != nil && s.vm != nil && s.vm.CreationTimestamp.Before(&s.restore.CreationTimestamp):
		return "its target VM is older than the restore, so Harvester replaces that VM"
	case s.madeVM() && s.booted():
		return "its new VM has booted"
	case s.wasCommitted:
		return "its VM has booted or been replaced"
	}
	return ""
}

// madeClaim goes by the name, since not every release makes the restore its owner.
func (s *restoreState) madeClaim(name string) bool {
	return strings.HasPrefix(name, "restore-") && strings.Contains(name, "-"+string(s.subject.UID)+"-")
}

// booted counts from when the VMI has a node, and the guest may start at any
// moment. One that is deleted before that turns Failed without ever having run.
func (s *restoreState) booted() bool {
	return s.vm.Status.Ready || s.vmi != nil &&
		(s.vmi.Status.NodeName != "" || !slices.Contains([]string{"", "Pending", "Scheduling", "Failed"}, s.vmi.Status.Phase))
}

// diskless reports whether the VM's only disks were the restore's, and have gone.
func (s *restoreState) diskless() bool {
	disks := claimsOf(s.vm)
	return len(s.claims) == 0 && len(disks) > 0 && !slices.ContainsFunc(disks, func(name string) bool { return !s.madeClaim(name) })
}

// mayHaveRun reports whether the VM could have run and been stopped unseen: it has
// its disks, is not on its way up, and is not still halted as it was created.
func (s *restoreState) mayHaveRun() bool {
	unbound := slices.ContainsFunc(s.claims, func(claim *corev1.PersistentVolumeClaim) bool { return claim.Spec.VolumeName == "" })
	neverStarted := s.vm.Spec.RunStrategy == "Halted" && s.vm.Generation == 1
	return s.vmi == nil && !unbound && !neverStarted
}

func (s *restoreState) facts() map[string]string {
	facts := map[string]string{factVolumes: s.volumeNames.String()}
	if s.restore != nil {
		facts[factTarget] = s.restore.Spec.Target.Name
	}
	if s.whyCommitted() != "" {
		facts[factCommitted] = "true"
	}
	return facts
}

// atRisk returns the VM snapshots that deleting the restore's VM would destroy.
func (s *restoreState) atRisk() []*harvester.Backup {
	return slices.DeleteFunc(slices.Clone(s.backups), func(b *harvester.Backup) bool {
		return !s.vmStays() || !b.DeletedWith(s.vm.Name) || deleting(b)
	})
}

func (s *restoreState) undo() (u operation.Undo) {
	// This comes first, since what follows deletes the VM or advises doing so.
	if atRisk := s.atRisk(); len(atRisk) > 0 {
		u.Block(ReasonSnapshotsAtRisk, harvester.Backups.RefTo(atRisk[0]),
			fmt.Sprintf("Deleting the restored VM would make Harvester delete the snapshots of every VM named %s, in any namespace: this one, of %d in all.", s.vm.Name, len(atRisk)),
			"Let any restore finish, and keep its VM, stopped if need be. The abort goes on only if the snapshots go before the VM boots.")
		return u
	}
	if s.restore == nil {
		s.listRemains(&u)
		return u
	}
	ref, vmStays := s.subject.Ref(), s.vmStays()
	switch {
	case deleting(s.restore) && !vmStays:
		u.Block(ReasonFinalizer, ref, "The restore "+lingers(s.restore)+".", "Check that Harvester's controller runs.")
	case !s.mayDelete:
		u.Block(ReasonVMDeletionOff, ref, "Aborting a restore deletes its new VM, which is not turned on. The restore goes on.",
			"Have an administrator run kubectl belay abort with --delete-vm, or set the controller's --delete-restored-vm, which is the option DeleteRestoredVM.")
	case vmStays && s.mayHaveRun():
		u.Block(ReasonMayHaveBooted, kubevirt.VMs.RefTo(s.vm), "The restored VM has its disks and is not starting, so it may have run.",
			"If it holds nothing of value, delete it yourself.")
	default:
		// Harvester's webhook keeps the restore while its VM exists, and its
		// controller makes the VM again while the restore does.
		if vmStays {
			u.Delete(vms, s.vm, "its restore was cancelled before it booted")
		}
		if !deleting(s.restore) {
			u.Delete(restores, s.restore, "it was cancelled before its VM booted")
		}
	}
	return u
}

// listRemains deletes nothing that could hold data. With the restore gone, only
// the token would say that it never finished, and a token's word is not enough.
func (s *restoreState) listRemains(u *operation.Undo) {
	switch {
	case !s.madeVM():
	case s.mayDelete && !deleting(s.vm) && s.diskless():
		// Harvester made it while the restore was being deleted.
		u.Delete(vms, s.vm, "its restore was aborted, and its disks have gone")
	default:
		u.Block(ReasonVMRemains, kubevirt.VMs.RefTo(s.vm), "The restore's VM "+lingers(s.vm)+".", "Delete the VM if that has not been done, and see what holds it.")
	}
	for _, claim := range s.claims {
		u.Block(ReasonDiskRemains, kube.Claims.RefTo(claim), "The restore's claim "+lingers(claim)+".",
			"A deleted claim waits for its pods. One that the restore did not own is yours to delete.")
	}
	for _, pv := range s.volumes {
		if len(s.claims) == 0 && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
			u.Block(ReasonDiskRemains, kube.Volumes.RefTo(pv), "The restore's volume "+lingers(pv)+".", "Check the CSI driver, which deletes it once it is detached.")
		}
	}
	for _, snapshot := range s.snapshots {
		u.Block(ReasonSnapshotRemains, harvester.Snapshots.RefTo(snapshot), "The restore's snapshot "+lingers(snapshot)+".", "Check the snapshot controller.")
	}
}
