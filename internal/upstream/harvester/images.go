package harvester

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
)

// The resources of an image.
var (
	Images      = kube.Resource[Image]{GVR: GroupVersion.WithResource("virtualmachineimages"), Kind: "VirtualMachineImage"}
	DataVolumes = kube.Resource[DataVolume]{GVR: schema.GroupVersionResource{Group: "cdi.kubevirt.io", Version: "v1beta1", Resource: "datavolumes"}, Kind: "DataVolume"}
)

// BackendCDI keeps an image in the DataVolume of the same name, from Harvester 1.5. Any
// other is in a backing image.
const BackendCDI = "cdi"

// Image is a VirtualMachineImage. Its URL and its messages are left out, as they can
// hold credentials.
type Image struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Backend    string `json:"backend"`
		SourceType string `json:"sourceType"`
	} `json:"spec"`
	Status struct {
		Conditions []Condition `json:"conditions"`
	} `json:"status"`
}

// Is reports whether the image has that condition as true.
func (i *Image) Is(condition string) bool {
	return slices.Contains(i.Status.Conditions, Condition{Type: condition, Status: "True"})
}

// BackingImageName is that of any image that Harvester 1.3 or later begins, unless it is restored
// from a backup.
func BackingImageName(image types.UID) string { return "vmi-" + string(image) }

// DataVolume is CDI's.
type DataVolume struct {
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		Phase string `json:"phase"`
	} `json:"status"`
}
