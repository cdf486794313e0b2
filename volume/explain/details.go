package explain

import (
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

var (
	budgets = kube.Resource[policyv1.PodDisruptionBudget]{GVR: policyv1.SchemeGroupVersion.WithResource("poddisruptionbudgets"), Kind: "PodDisruptionBudget"}
	quotas  = kube.Resource[corev1.ResourceQuota]{GVR: corev1.SchemeGroupVersion.WithResource("resourcequotas"), Kind: "ResourceQuota"}
)

// details decode the fields that the workflows' own views leave out to save memory.
var details = map[schema.GroupVersionResource]func(*unstructured.Unstructured) any{
	kube.Pods.GVR:                  as[podDetail],
	kube.Claims.GVR:                as[claimDetail],
	kubevirt.VMs.GVR:               as[kubevirt.Detail],
	kubevirt.VMIs.GVR:              as[kubevirt.Detail],
	kubevirt.Installations.GVR:     as[kubevirt.Detail],
	lh.Volumes.GVR:                 as[lh.VolumeDetail],
	lh.Engines.GVR:                 as[lh.InstanceDetail],
	lh.Replicas.GVR:                as[lh.InstanceDetail],
	lh.Backups.GVR:                 as[lh.BackupDetail],
	harvester.Snapshots.GVR:        as[harvester.SnapshotDetail],
	harvester.SnapshotContents.GVR: as[harvester.SnapshotDetail],
	harvester.Backups.GVR:          as[harvester.OperationDetail],
	harvester.Restores.GVR:         as[harvester.OperationDetail],
}

// as keeps whatever decodes: a detail only ever adds to an explanation.
func as[D any](obj *unstructured.Unstructured) any {
	var detail D
	_ = runtime.DefaultUnstructuredConverter.FromUnstructured(obj.Object, &detail)
	return detail
}

type claimDetail struct {
	Metadata struct {
		Annotations struct {
			Provisioner string `json:"volume.kubernetes.io/storage-provisioner"`
		} `json:"annotations"`
	} `json:"metadata"`
}

type podDetail struct {
	Status struct {
		Init       []containerDetail `json:"initContainerStatuses"`
		Containers []containerDetail `json:"containerStatuses"`
	} `json:"status"`
}

type containerDetail struct {
	Name  string         `json:"name"`
	State containerState `json:"state"`
	Last  containerState `json:"lastState"`
}

type containerState struct {
	Waiting    *corev1.ContainerStateWaiting    `json:"waiting"`
	Terminated *corev1.ContainerStateTerminated `json:"terminated"`
}
