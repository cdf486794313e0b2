package backup

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/kube"
	volumelonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

func newBackupState(seen operation.Seen[harvester.Backup]) *backupState {
	s, facts := &backupState{subject: seen.Subject, backup: seen.Object}, seen.Facts
	s.snapshotUIDs, s.uploadNames, s.handles = parseNames(facts[factSnapshots]), parseNames(facts[factUploads]), parseNames(facts[factHandles])
	s.handles = slices.DeleteFunc(s.handles, func(handle string) bool { return len(handle) > validation.LabelValueMaxLength })
	// Without a time, no upload is too old to be looked at.
	s.since, _ = time.Parse(time.RFC3339, facts[factSince])
	if s.backup != nil {
		s.since = s.backup.CreationTimestamp.Time
		for _, v := range s.backup.Status.Volumes {
			s.uploadNames.add(v.LonghornBackup)
		}
	}
	return s
}

// observeParts reads them in the order in which each makes and removes the next,
// so that none can slip between two reads.
func (s *backupState) observeParts(ctx context.Context, c *Controller) error {
	if s.backup != nil {
		if err := s.observeDisks(ctx, c); err != nil {
			return err
		}
	}
	return s.observeCopies(ctx, c)
}

// reread leaves the backup itself to the deletion's precondition.
func (s *backupState) reread(ctx context.Context, c *Controller) (state, error) {
	now := *s
	now.uploads, now.snapshotUIDs, now.uploadNames = nil, slices.Clone(s.snapshotUIDs), slices.Clone(s.uploadNames)
	if err := now.observeDependents(ctx, c); err != nil {
		return nil, err
	}
	return &now, now.observeCopies(ctx, c)
}

func (s *backupState) observeCopies(ctx context.Context, c *Controller) error {
	all, err := snapshotsIn(ctx, c, s.subject.Namespace)
	if err != nil {
		return err
	}
	s.snapshots = ownedBy(all, s.subject.UID)
	for _, snapshot := range s.snapshots {
		s.snapshotUIDs.add(string(snapshot.UID))
	}
	if s.backup == nil {
		if err := s.observeContents(ctx, c); err != nil {
			return err
		}
	}
	if err := s.observeUploads(ctx, c, all); err != nil || s.backup != nil {
		return err
	}
	return s.observeTickets(ctx, c)
}

func (s *backupState) observeDisks(ctx context.Context, c *Controller) error {
	var wanted names
	for _, v := range s.backup.Status.Volumes {
		wanted.add(v.Claim.Metadata.Name)
	}
	if len(wanted) == 0 {
		// Harvester has yet to list them, and the backup may be gone by the next look.
		for _, name := range parseNames(s.backup.Spec.Source.Name) {
			vm, err := kubevirt.VMs.Get(ctx, c.client, s.subject.Namespace, name)
			if vm == nil {
				return err
			}
			wanted = claimsOf(vm)
		}
	}
	claims, err := c.volumes.Claims(ctx, s.subject.Namespace, wanted...)
	for _, claim := range claims {
		if claim.Volume.Driver == volumelonghorn.Driver {
			s.handles.add(claim.Volume.Handle)
		}
	}
	return err
}

// observeDependents looks in every namespace, since a restore may cross them.
func (s *backupState) observeDependents(ctx context.Context, c *Controller) error {
	if s.backup == nil || deleting(s.backup) {
		return nil
	}
	restores, err := harvester.Restores.List(ctx, c.client, "", kube.All)
	s.readers = slices.DeleteFunc(restores, func(r *harvester.Restore) bool { return !s.reads(r) })
	return err
}

func (s *backupState) observeContents(ctx context.Context, c *Controller) (err error) {
	var wanted []string
	for _, uid := range s.snapshotUIDs {
		wanted = append(wanted, harvester.ContentName(types.UID(uid)))
	}
	s.contents, err = harvester.SnapshotContents.GetEach(ctx, c.client, "", wanted)
	return err
}

func (s *backupState) observeUploads(ctx context.Context, c *Controller, all []*harvester.Snapshot) error {
	uploads, err := kube.Each(s.handles, func(handle string) ([]*longhorn.Backup, error) {
		return longhorn.Backups.List(ctx, c.client, c.client.LonghornNamespace, kube.Label(longhorn.LabelBackupVolume, handle))
	})
	for _, upload := range slices.Concat(uploads...) {
		// A guess is not remembered: it may be a successor's, begun since all was read.
		if s.owns(upload) {
			s.uploadNames.add(upload.Name)
		} else if !s.mayOwn(upload, all) {
			continue
		}
		s.uploads = append(s.uploads, upload)
	}
	return err
}

func (s *backupState) observeTickets(ctx context.Context, c *Controller) (err error) {
	namespace := c.client.LonghornNamespace
	if s.attachments, err = longhorn.Attachments.GetEach(ctx, c.client, namespace, s.handles); err != nil {
		return err
	}
	if len(s.handles) == 0 || len(s.attachments) > 0 {
		return nil
	}
	// The volumes may have gone with their VM, but the wrong namespace looks the same.
	nodes, err := longhorn.Nodes.List(ctx, c.client, namespace, kube.All)
	if err == nil && len(nodes) == 0 {
		err = kube.Invalid(kube.Namespaces.Ref("", namespace), fmt.Errorf("volume %s is Longhorn's, but Longhorn is not installed here: set Host.LonghornNamespace", s.handles[0]))
	}
	return err
}

func snapshotsIn(ctx context.Context, c *Controller, namespace string) ([]*harvester.Snapshot, error) {
	snapshots, err := harvester.Snapshots.List(ctx, c.client, namespace, kube.All)
	return snapshots, kube.UnlessAbsent(err)
}

func ownedBy(snapshots []*harvester.Snapshot, owner types.UID) []*harvester.Snapshot {
	return slices.DeleteFunc(slices.Clone(snapshots), func(snapshot *harvester.Snapshot) bool {
		return !slices.ContainsFunc(snapshot.OwnerReferences, func(ref metav1.OwnerReference) bool { return ref.UID == owner })
	})
}

func (s *restoreState) observeVM(ctx context.Context, c *Controller, facts map[string]string) error {
	s.volumeNames, s.wasCommitted = parseNames(facts[factVolumes]), facts[factCommitted] != ""
	target := parseNames(facts[factTarget])
	if s.restore != nil {
		target = parseNames(s.restore.Spec.Target.Name)
	}
	if len(target) != 1 || s.restore != nil && (s.restore.Status.Complete || !s.restore.Spec.NewVM) {
		return nil
	}
	vm, err := kubevirt.VMs.Get(ctx, c.client, s.subject.Namespace, target[0])
	if vm == nil {
		return err
	}
	s.vm = vm
	s.vmi, err = kubevirt.VMIs.Get(ctx, c.client, vm.Namespace, vm.Name)
	return err
}

func (s *restoreState) observeParts(ctx context.Context, c *Controller) error {
	claims, err := kube.Claims.List(ctx, c.client, s.subject.Namespace, kube.All)
	if err != nil {
		return err
	}
	s.claims = slices.DeleteFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool { return !s.madeClaim(claim.Name) })
	for _, claim := range s.claims {
		s.volumeNames.add(claim.Spec.VolumeName)
	}
	if s.restore != nil {
		return nil
	}
	if s.volumes, err = kube.Volumes.GetEach(ctx, c.client, "", s.volumeNames); err != nil {
		return err
	}
	all, err := snapshotsIn(ctx, c, s.subject.Namespace)
	s.snapshots = ownedBy(all, s.subject.UID)
	return err
}

// reread keeps the claims: a VM that has run since they were read has changed too.
func (s *restoreState) reread(ctx context.Context, c *Controller) (state, error) {
	now := &restoreState{subject: s.subject, mayDelete: s.mayDelete, claims: s.claims}
	facts := s.facts()
	if s.vm != nil {
		facts[factTarget] = s.vm.Name
	}
	restore, err := harvester.Restores.Get(ctx, c.client, s.subject.Namespace, s.subject.Name)
	if err != nil {
		return nil, err
	}
	if restore != nil && restore.UID == s.subject.UID {
		now.restore = restore
	}
	if err := now.observeVM(ctx, c, facts); err != nil {
		return nil, err
	}
	return now, now.observeDependents(ctx, c)
}

// observeDependents looks in every namespace, as Harvester does when a VM is deleted.
func (s *restoreState) observeDependents(ctx context.Context, c *Controller) (err error) {
	if s.vmStays() {
		s.backups, err = harvester.Backups.List(ctx, c.client, "", kube.All)
	}
	return err
}

// claimsOf returns the claims that Harvester backs up and restores.
func claimsOf(vm *kubevirt.VM) (claims names) {
	for _, v := range vm.Spec.Template.Spec.Volumes {
		claims.add(v.PersistentVolumeClaim.ClaimName)
	}
	return claims
}
