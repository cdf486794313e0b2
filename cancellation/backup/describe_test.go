package backup

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

var (
	began   = time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC)
	deleted = &metav1.Time{Time: began.Add(time.Minute)}
)

func meta(name string, uid types.UID) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: "ns", Name: name, UID: uid, CreationTimestamp: metav1.NewTime(began)}
}

// summary is what the description says of an operation that is cancelled.
func summary(s state) string {
	switch status := s.status(); {
	case status.Finished != "":
		return "finished"
	case status.Committed != "":
		return string(status.TooLate.Reason)
	}
	var parts []string
	for _, w := range s.undo().Writes {
		parts = append(parts, w.Verb+" "+w.Object.Name)
	}
	for _, b := range s.undo().Blockers {
		parts = append(parts, string(b.Reason))
	}
	return cmp.Or(strings.Join(parts, ", "), "nothing left")
}

func uploadFor(snapshot types.UID, state string) *longhorn.Backup {
	upload := &longhorn.Backup{ObjectMeta: meta("upload", "")}
	upload.Spec.SnapshotName, upload.Status.State = harvester.DriverSnapshotName(snapshot), state
	return upload
}

func runningBackup() *backupState {
	return &backupState{
		subject: cancellation.Subject{Kind: harvester.Backups.Kind, Namespace: "ns", Name: "nightly", UID: "b1"},
		backup: &harvester.Backup{ObjectMeta: meta("nightly", "b1"), Status: harvester.BackupStatus{
			SourceUID: "vm1", Volumes: []harvester.VolumeBackup{{Name: "root"}},
		}},
		since: began, snapshotUIDs: names{"s1"}, uploadNames: names{"upload"},
	}
}

func TestWhatACancelDoesToABackup(t *testing.T) {
	snapshot := &harvester.Snapshot{ObjectMeta: meta("root", "s1")}
	ticket := func(id string) func(*backupState) {
		return func(s *backupState) {
			attachment := &longhorn.Attachment{}
			attachment.Spec.Tickets = map[string]longhorn.Ticket{id: {}}
			s.backup, s.attachments = nil, []*longhorn.Attachment{attachment}
		}
	}
	condition := func(kind, status string) func(*backupState) {
		return func(s *backupState) { s.backup.Status.Conditions = []harvester.Condition{{Type: kind, Status: status}} }
	}
	for name, tc := range map[string]struct {
		edit func(*backupState)
		want string
	}{
		"running":          {condition("Ready", "False"), "delete nightly"},
		"not yet begun":    {func(s *backupState) { s.backup.Status = harvester.BackupStatus{} }, "delete nightly"},
		"failing":          {func(s *backupState) { s.backup.Status.Error = &struct{}{} }, "delete nightly"},
		"ready":            {func(s *backupState) { s.backup.Status.ReadyToUse = true }, "finished"},
		"imported":         {func(s *backupState) { s.backup.Status.SourceUID = "" }, "finished"},
		"once ready":       {func(s *backupState) { s.backup.Status.CreationTime = deleted }, "finished"},
		"metadata written": {condition("MetadataReady", "True"), "finished"},
		"revised":          {func(s *backupState) { s.backup.Annotations = map[string]string{"harvesterhci.io/snapRevise": "true"} }, "finished"},
		"being read":       {func(s *backupState) { s.readers = []*harvester.Restore{{}} }, "BackupInUse"},
		"every disk ready": {func(s *backupState) { s.backup.Status.Volumes[0].ReadyToUse = true }, "BackupFinishing"},
		"every disk uploaded": {func(s *backupState) {
			s.snapshots, s.uploads = []*harvester.Snapshot{snapshot}, []*longhorn.Backup{uploadFor("s1", "Completed")}
		}, "BackupFinishing"},
		"one disk of two ready": {func(s *backupState) {
			s.backup.Status.Volumes = append(s.backup.Status.Volumes, harvester.VolumeBackup{ReadyToUse: true})
		}, "delete nightly"},
		"deleted":                  {func(s *backupState) { s.backup.DeletionTimestamp = deleted }, "HarvesterFinalizer"},
		"gone but its snapshot":    {func(s *backupState) { s.backup, s.snapshots = nil, []*harvester.Snapshot{snapshot} }, "SnapshotRemains"},
		"gone but its content":     {func(s *backupState) { s.backup, s.contents = nil, []*harvester.SnapshotContent{{}} }, "SnapshotRemains"},
		"gone but its upload":      {func(s *backupState) { s.backup, s.uploads = nil, []*longhorn.Backup{{}} }, "LonghornBackupRemains"},
		"gone but upload's ticket": {ticket("backup-controller-upload"), "BackupTicketRemains"},
		"gone but snapshot ticket": {ticket("snapshot-controller-snapshot-s1"), "BackupTicketRemains"},
		"gone, another's ticket":   {ticket("backup-controller-other"), "nothing left"},
	} {
		s := runningBackup()
		tc.edit(s)
		if got := summary(s); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestWhichUnknownUploadsAreWaitedFor(t *testing.T) {
	successor := []*harvester.Snapshot{{ObjectMeta: meta("root", "s3")}}
	for name, tc := range map[string]struct {
		edit func(*longhorn.Backup)
		want bool
	}{
		"unfinished":         {func(*longhorn.Backup) {}, true},
		"finished":           {func(u *longhorn.Backup) { u.Status.State = "Completed" }, false},
		"finished, deleted":  {func(u *longhorn.Backup) { u.Status.State, u.DeletionTimestamp = "Completed", deleted }, true},
		"older":              {func(u *longhorn.Backup) { u.CreationTimestamp.Time = began.Add(-time.Second) }, false},
		"a successor's":      {func(u *longhorn.Backup) { u.Spec.SnapshotName = "snapshot-s3" }, false},
		"a recurring job's ": {func(u *longhorn.Backup) { u.Spec.SnapshotName = "daily-1" }, false},
	} {
		upload := uploadFor("s2", "InProgress")
		tc.edit(upload)
		if got := (&backupState{since: began}).mayOwn(upload, successor); got != tc.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func startingRestore() *restoreState {
	const disk = "restore-nightly-r1-root"
	s := &restoreState{
		subject: cancellation.Subject{Kind: harvester.Restores.Kind, Namespace: "ns", Name: "copy", UID: "r1"}, mayDelete: true,
		restore: &harvester.Restore{ObjectMeta: meta("copy", "r1")},
		vm:      &kubevirt.VM{ObjectMeta: meta("vm2", "v2")}, vmi: &kubevirt.VMI{},
		claims: []*corev1.PersistentVolumeClaim{{ObjectMeta: meta(disk, "")}},
	}
	s.restore.Spec.NewVM, s.vmi.Status.Phase = true, "Scheduling"
	s.vm.Generation, s.vm.Annotations = 1, map[string]string{harvester.AnnotationRestoreID: "copy-r1"}
	s.vm.Spec.Template.Spec.Volumes = []kubevirt.Volume{{PersistentVolumeClaim: kubevirt.Claim{ClaimName: disk}}}
	return s
}

func TestWhatACancelDoesToARestore(t *testing.T) {
	stopped := func(generation int64) func(*restoreState) {
		return func(s *restoreState) {
			s.vmi, s.claims[0].Spec.VolumeName, s.vm.Spec.RunStrategy, s.vm.Generation = nil, "pv", "Halted", generation
		}
	}
	for name, tc := range map[string]struct {
		edit func(*restoreState)
		want string
	}{
		"starting":             {func(*restoreState) {}, "delete vm2, delete copy"},
		"no VM yet":            {func(s *restoreState) { s.vm, s.vmi = nil, nil }, "delete copy"},
		"another's VM":         {func(s *restoreState) { s.vm.Annotations[harvester.AnnotationRestoreID] = "copy-r0" }, "delete copy"},
		"not turned on":        {func(s *restoreState) { s.mayDelete = false }, "VMDeletionOff"},
		"replacing":            {func(s *restoreState) { s.restore.Spec.NewVM = false }, "RestoreCommitted"},
		"onto an older VM":     {func(s *restoreState) { s.restore.CreationTimestamp = *deleted }, "RestoreCommitted"},
		"scheduled":            {func(s *restoreState) { s.vmi.Status.Phase = "Scheduled" }, "RestoreCommitted"},
		"ready":                {func(s *restoreState) { s.vm.Status.Ready = true }, "RestoreCommitted"},
		"failed on a node":     {func(s *restoreState) { s.vmi.Status.Phase, s.vmi.Status.NodeName = "Failed", "a" }, "RestoreCommitted"},
		"failed as it is torn": {func(s *restoreState) { s.vmi.Status.Phase, s.vm.DeletionTimestamp = "Failed", deleted }, "delete copy"},
		"seen to boot":         {func(s *restoreState) { s.wasCommitted = true }, "RestoreCommitted"},
		"never started":        {stopped(1), "delete vm2, delete copy"},
		"stopped again":        {stopped(3), "RestoredVMMayHaveBooted"},
		"finished":             {func(s *restoreState) { s.restore.Status.Complete = true }, "finished"},
		"gone after its boot":  {func(s *restoreState) { s.restore, s.wasCommitted = nil, true }, "RestoreCommitted"},
		"gone but VM and disk": {func(s *restoreState) { s.restore = nil }, "RestoredVMRemains, RestoredDiskRemains"},
		"gone but its VM":      {func(s *restoreState) { s.restore, s.claims = nil, nil }, "delete vm2"},
		"gone but a VM with another disk": {func(s *restoreState) {
			s.restore, s.claims, s.vm.Spec.Template.Spec.Volumes[0].PersistentVolumeClaim.ClaimName = nil, nil, "mine"
		}, "RestoredVMRemains"},
		"gone": {func(s *restoreState) { s.restore, s.vm, s.vmi, s.claims = nil, nil, nil, nil }, "nothing left"},
	} {
		s := startingRestore()
		tc.edit(s)
		if got := summary(s); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestAnAbortNeitherDeletesNorAdvisesDeletingAVMWhoseNameHasSnapshots(t *testing.T) {
	elsewhere := func(kind, vm string, deletion *metav1.Time) []*harvester.Backup {
		b := &harvester.Backup{ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: "monday", DeletionTimestamp: deletion}}
		b.Spec.Type, b.Spec.Source.Name = kind, vm
		return []*harvester.Backup{b}
	}
	for name, tc := range map[string]struct {
		edit   func(*restoreState)
		atRisk bool
	}{
		"starting":             {func(*restoreState) {}, true},
		"not turned on":        {func(s *restoreState) { s.mayDelete = false }, true},
		"may have run":         {func(s *restoreState) { s.vmi, s.claims[0].Spec.VolumeName = nil, "pv" }, true},
		"gone but VM and disk": {func(s *restoreState) { s.restore = nil }, true},
		"gone but its VM":      {func(s *restoreState) { s.restore, s.claims = nil, nil }, true},
		"no VM yet":            {func(s *restoreState) { s.vm, s.vmi = nil, nil }, false},
		"its VM is deleted":    {func(s *restoreState) { s.vm.DeletionTimestamp = deleted }, false},
	} {
		s := startingRestore()
		tc.edit(s)
		want := summary(s)
		s.backups = slices.Concat(elsewhere("backup", "vm2", nil), elsewhere("snapshot", "vm3", nil), elsewhere("snapshot", "vm2", deleted))
		if got := summary(s); got != want {
			t.Errorf("%s, with nothing to lose: got %q, want %q", name, got, want)
		}
		if tc.atRisk {
			want = "SnapshotsAtRisk"
		}
		s.backups = append(s.backups, elsewhere("snapshot", "vm2", nil)...)
		if got := summary(s); got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

func TestFactsHoldOnlyNames(t *testing.T) {
	if got := fmt.Sprint([]string(parseNames("b,../secrets,,a,b,x y"))); got != "[a b]" {
		t.Errorf("got %s", got)
	}
}
