package volume

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
)

// Volume is a CSI volume, as a PersistentVolume names it.
type Volume struct {
	// PV is the PersistentVolume's name.
	PV     string `json:"pv"`
	Driver string `json:"driver"`
	// Handle is the storage system's name for it, which can differ from PV.
	Handle string `json:"handle"`
	// Claim is the claim that the PersistentVolume is bound to, if any.
	Claim types.NamespacedName `json:"claim"`
}

// FromPV returns the volume behind a PersistentVolume, or false if that is not
// a CSI volume.
func FromPV(pv *corev1.PersistentVolume) (Volume, bool) {
	v := Volume{PV: pv.Name}
	// A released volume keeps its claim's name, which another claim may have taken.
	if claim := pv.Spec.ClaimRef; claim != nil && pv.Status.Phase != corev1.VolumeReleased {
		v.Claim = types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}
	}
	if pv.Spec.CSI == nil {
		return v, false
	}
	v.Driver, v.Handle = pv.Spec.CSI.Driver, pv.Spec.CSI.VolumeHandle
	return v, true
}

func (v Volume) attachmentName(node string) string {
	return kube.AttachmentName(v.Driver, v.Handle, node)
}

func (v Volume) uniqueName() corev1.UniqueVolumeName {
	return kube.UniqueVolumeName(v.Driver, v.Handle)
}

// ClaimState says how far a claim can be followed.
type ClaimState string

// The states of a claim. Only ClaimBound leads to attachments.
const (
	ClaimBound     ClaimState = "Bound"     // to a CSI volume
	ClaimNotCSI    ClaimState = "NotCSI"    // bound to a volume of another kind
	ClaimUnbound   ClaimState = "Unbound"   // it names no PersistentVolume yet
	ClaimPVMissing ClaimState = "PVMissing" // it names one that does not exist
	ClaimMissing   ClaimState = "Missing"   // there is no claim of that name
)

// Claim is a PersistentVolumeClaim, followed to its volume.
type Claim struct {
	types.NamespacedName
	State ClaimState
	// Object is nil if State is ClaimMissing.
	Object *corev1.PersistentVolumeClaim
	// Volume is complete if State is ClaimBound.
	Volume Volume
}

// Bound returns the volumes of those claims that are bound to CSI volumes.
func Bound(claims []Claim) []Volume {
	var volumes []Volume
	for _, claim := range claims {
		if claim.State == ClaimBound {
			volumes = append(volumes, claim.Volume)
		}
	}
	return volumes
}

// Follow joins a claim and the PersistentVolume that it names. Either may be nil.
func Follow(name types.NamespacedName, pvc *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) Claim {
	claim := Claim{NamespacedName: name, Object: pvc}
	switch {
	case pvc == nil:
		claim.State = ClaimMissing
	case pvc.Spec.VolumeName == "":
		claim.State = ClaimUnbound
	case pv == nil:
		claim.State, claim.Volume.PV = ClaimPVMissing, pvc.Spec.VolumeName
	case pv.Status.Phase == corev1.VolumeReleased && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == pvc.UID:
		// The claim went between the two reads. Called unbound, it would hide a volume that is still attached.
		claim.State, claim.Object = ClaimMissing, nil
	default:
		v, isCSI := FromPV(pv)
		switch {
		case v.Claim != name:
			// Anyone can write a volumeName. Only the volume's side of the
			// binding shows that it is this claim's.
			claim.State = ClaimUnbound
		case isCSI:
			claim.State, claim.Volume = ClaimBound, v
		default:
			claim.State, claim.Volume = ClaimNotCSI, v
		}
	}
	return claim
}
