// Package medik8s holds typed views of medik8s' objects.
package medik8s

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/kube"
)

// Maintenances are cluster-scoped.
var Maintenances = kube.Resource[Maintenance]{
	GVR:  schema.GroupVersionResource{Group: "nodemaintenance.medik8s.io", Version: "v1beta1", Resource: "nodemaintenances"},
	Kind: "NodeMaintenance", Mirror: kube.Everywhere,
}

// Maintenance is a NodeMaintenance. While it exists, its operator keeps the node
// cordoned and evicts its pods.
type Maintenance struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		NodeName string `json:"nodeName"`
	} `json:"spec"`
}
