package kubevirt

import "github.com/belay-k8s/belay/internal/kube"

// Values of LabelComponent on KubeVirt's own pods.
const (
	ComponentController = "virt-controller"
	ComponentHandler    = "virt-handler"
)

// Detail is what only an explanation reads of a VM, a VMI or the KubeVirt CR. No
// mirror keeps it.
type Detail struct {
	Spec struct {
		Configuration struct {
			Migrations struct {
				PerCluster int `json:"parallelMigrationsPerCluster"`
				PerNode    int `json:"parallelOutboundMigrationsPerNode"`
			} `json:"migrations"`
		} `json:"configuration"`
	} `json:"spec"`
	Status struct {
		Conditions  kube.Conditions `json:"conditions"`
		Transitions []struct {
			Time kube.Stamp `json:"phaseTransitionTimestamp"`
		} `json:"phaseTransitionTimestamps"`
		StartFailure struct {
			Count int `json:"consecutiveFailCount"`
		} `json:"startFailure"`
		Volumes []struct {
			Name    string `json:"name"`
			Phase   string `json:"phase"`
			Message string `json:"message"`
		} `json:"volumeStatus"`
	} `json:"status"`
}

// What applies where the KubeVirt CR says nothing.
const (
	DefaultMigrationsPerCluster = 5
	DefaultMigrationsPerNode    = 2
)
