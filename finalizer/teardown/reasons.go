package teardown

import "github.com/belay-k8s/belay"

// The reasons that this package gives, beside those of finalizer, volume and
// volume/longhorn.
const (
	// ReasonMigrationRemains means that KubeVirt has yet to end a migration.
	ReasonMigrationRemains belay.Reason = "MigrationRemains"
	// ReasonVMIRemains means that a VMI has yet to end, or to go.
	ReasonVMIRemains belay.Reason = "VMIRemains"
	// ReasonTokenUnsettled means that a migration's token has no outcome yet.
	ReasonTokenUnsettled belay.Reason = "TokenUnsettled"
	// ReasonVolumeBound means that a PersistentVolume's claim still exists.
	ReasonVolumeBound belay.Reason = "VolumeBound"
	// ReasonBackendUnconfirmed means that the storage system does not show, or
	// cannot be asked, that a finalizer's work is done.
	ReasonBackendUnconfirmed belay.Reason = "BackendUnconfirmed"
)
