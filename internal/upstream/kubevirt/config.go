package kubevirt

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/kube"
)

// KubeVirt's configuration. Policies are cluster-scoped.
var (
	Installations = kube.Resource[Installation]{GVR: GroupVersion.WithResource("kubevirts"), Kind: "KubeVirt", Mirror: kube.OneNamespace}
	Policies      = kube.Resource[Policy]{
		GVR:  schema.GroupVersionResource{Group: "migrations.kubevirt.io", Version: "v1alpha1", Resource: "migrationpolicies"},
		Kind: "MigrationPolicy", Mirror: kube.Everywhere,
	}
)

// Installation is the KubeVirt CR.
type Installation struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Configuration struct {
			EvictionStrategy string                 `json:"evictionStrategy"`
			Migrations       MigrationConfiguration `json:"migrations"`
		} `json:"configuration"`
	} `json:"spec"`
	Status struct {
		Version string `json:"observedKubeVirtVersion"`
	} `json:"status"`
}

// Policy is a MigrationPolicy.
type Policy struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		CompletionTimeoutPerGiB *int64     `json:"completionTimeoutPerGiB"`
		Selectors               *Selectors `json:"selectors"`
	} `json:"spec"`
}

// Selectors are the labels that a policy asks of a VMI and of its namespace.
type Selectors struct {
	VMI       map[string]string `json:"virtualMachineInstanceSelector"`
	Namespace map[string]string `json:"namespaceSelector"`
}
