package harvester

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
)

var snapshotAPI = schema.GroupVersion{Group: "snapshot.storage.k8s.io", Version: "v1"}

// The CSI snapshots that a backup is made of.
var (
	Snapshots        = kube.Resource[Snapshot]{GVR: snapshotAPI.WithResource("volumesnapshots"), Kind: "VolumeSnapshot", Mirror: kube.Everywhere}
	SnapshotContents = kube.Resource[SnapshotContent]{GVR: snapshotAPI.WithResource("volumesnapshotcontents"), Kind: "VolumeSnapshotContent", Mirror: kube.Everywhere}
)

// Snapshot is a VolumeSnapshot.
type Snapshot struct {
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		ReadyToUse bool `json:"readyToUse"`
	} `json:"status"`
}

// SnapshotContent is a VolumeSnapshotContent.
type SnapshotContent struct {
	metav1.ObjectMeta `json:"metadata"`
}

// ContentName is the name of the content that is made for a snapshot.
func ContentName(snapshot types.UID) string { return "snapcontent-" + string(snapshot) }

// DriverSnapshotName is the name by which the CSI driver knows a snapshot.
func DriverSnapshotName(snapshot types.UID) string { return "snapshot-" + string(snapshot) }
