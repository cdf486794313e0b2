package longhorn

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/kube"
)

// Backups are Longhorn's uploads of one snapshot to the backup target.
var Backups = kube.Resource[Backup]{GVR: GroupVersion.WithResource("backups"), Kind: "Backup.longhorn.io", Mirror: kube.OneNamespace}

// LabelBackupVolume is on a Backup, and holds its volume's name.
const LabelBackupVolume = "backup-volume"

// Backup is a backups.longhorn.io.
type Backup struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		SnapshotName string `json:"snapshotName"`
	} `json:"spec"`
	Status struct {
		State string `json:"state"`
	} `json:"status"`
}

// Completed reports whether the upload has ended well.
func (b *Backup) Completed() bool { return b.Status.State == "Completed" }

// BackupTicketID is the ID of the ticket that keeps a volume attached for a backup.
func BackupTicketID(backup string) string { return "backup-controller-" + backup }

// SnapshotTicketID is BackupTicketID for the taking of a snapshot.
func SnapshotTicketID(snapshot string) string { return "snapshot-controller-" + snapshot }
