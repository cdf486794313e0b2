package harvester

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/kube"
)

// Upgrades are read only by an explanation. No mirror keeps anything in this file.
var Upgrades = kube.Resource[Upgrade]{GVR: GroupVersion.WithResource("upgrades"), Kind: "Upgrade.harvesterhci.io"}

// Labels of an upgrade.
const (
	LabelLatestUpgrade = "harvesterhci.io/latestUpgrade" // "true" on the newest Upgrade
	LabelUpgrade       = "harvesterhci.io/upgrade"       // on its Jobs and their pods: its name
)

// Upgrade is one upgrade of the whole cluster.
type Upgrade struct {
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		Conditions kube.Conditions `json:"conditions"`
		Nodes      map[string]struct {
			State   string `json:"state"`
			Reason  string `json:"reason"`
			Message string `json:"message"`
		} `json:"nodeStatuses"`
	} `json:"status"`
}

// The states of a node in an Upgrade that an explanation tells apart. Harvester moves
// the VMs while it is pre-draining, and Rancher evicts the rest once it is pre-drained.
const (
	NodePreDraining = "Pre-draining"
	NodePreDrained  = "Pre-drained"
	NodePaused      = "Node-upgrade paused"
	NodeFailed      = "Failed"
)

// UnderWay reports whether the upgrade has neither succeeded, failed nor been deleted.
func (u *Upgrade) UnderWay() bool {
	completed := u.Status.Conditions.Get("Completed").Status
	return completed != "True" && completed != "False" && u.DeletionTimestamp == nil
}

// Drains reports whether the upgrade is emptying the node.
func (u *Upgrade) Drains(node string) bool {
	state := u.Status.Nodes[node].State
	return (state == NodePreDraining || state == NodePreDrained) && u.UnderWay()
}

// SnapshotDetail is more of a [Snapshot] or a [SnapshotContent].
type SnapshotDetail struct {
	Spec struct {
		Driver string `json:"driver"`
		Source struct {
			Claim string `json:"persistentVolumeClaimName"`
		} `json:"source"`
	} `json:"spec"`
	Status struct {
		Content string `json:"boundVolumeSnapshotContentName"`
		Error   struct {
			Message string     `json:"message"`
			Time    kube.Stamp `json:"time"`
		} `json:"error"`
	} `json:"status"`
}

// OperationDetail is more of a [Backup] or a [Restore]. It too leaves out their free text.
type OperationDetail struct {
	Status struct {
		Conditions []struct {
			Updated kube.Stamp `json:"lastUpdateTime"`
		} `json:"conditions"`
		Disks []struct {
			Claim struct {
				Metadata struct {
					Name string `json:"name"`
				} `json:"metadata"`
			} `json:"persistentVolumeClaimSpec"`
		} `json:"restores"`
	} `json:"status"`
}
