package kubevirt

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

const (
	// realNamespace is where a virt-controller outside a pod looks for its KubeVirt object.
	realNamespace = "kubevirt"
	// stateClass names the StorageClass, and the CSI driver, of the claims that a
	// real controller makes for persistent state.
	stateClass = "state.csi.belay.test"
)

// preparedClusters holds, by *standin.Cluster, the once-only call of prepareCluster.
var preparedClusters sync.Map

// prepare supplies what virt-operator, the handlers' device plugins and a CSI
// provisioner would.
func (r *realController) prepare(ctx context.Context) error {
	once, _ := preparedClusters.LoadOrStore(r.world.Cluster, sync.OnceValue(func() error { return prepareCluster(ctx, r.world.As(authorOperator)) }))
	if err := once.(func() error)(); err != nil {
		return err
	}
	const devices = `{"devices.kubevirt.io/kvm":"1k","devices.kubevirt.io/tun":"1k","devices.kubevirt.io/vhost-net":"1k"}`
	patch := []byte(`{"metadata":{"labels":{"machine-type.node.kubevirt.io/q35":"true"}},"status":{"capacity":` + devices + `,"allocatable":` + devices + `}}`)
	for _, node := range r.world.Nodes {
		if _, err := r.world.As(authorHandler).Kube.CoreV1().Nodes().Patch(ctx, node, types.MergePatchType, patch, metav1.PatchOptions{}, "status"); err != nil {
			return err
		}
	}
	if _, err := r.copyInstallation(ctx, ""); err != nil {
		return err
	}
	r.operator = r.world.NewRunner(authorOperator, r.copyInstallation)
	provisioner := r.world.NewRunner("csi-provisioner", r.provision)
	_, err := r.world.Watch(standin.Claims, func(event standin.Event) {
		claim := event.Object.(*corev1.PersistentVolumeClaim)
		if event.Old == nil && ptr.Deref(claim.Spec.StorageClassName, "") == stateClass {
			provisioner.Add(claim.Name)
		}
	})
	return err
}

func prepareCluster(ctx context.Context, clients standin.Clients) error {
	_, namespaceErr := clients.Kube.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: realNamespace}}, metav1.CreateOptions{})
	_, classErr := clients.Kube.StorageV1().StorageClasses().Create(ctx, &storagev1.StorageClass{
		ObjectMeta:  metav1.ObjectMeta{Name: stateClass, Annotations: map[string]string{"storageclass.kubevirt.io/is-default-virt-class": "true"}},
		Provisioner: stateClass,
	}, metav1.CreateOptions{})
	return errors.Join(namespaceErr, classErr, crds.InstallForVirtController(ctx, clients.Dynamic))
}

// copyInstallation keeps a copy of the world's KubeVirt object where the controller reads it.
func (r *realController) copyInstallation(ctx context.Context, _ string) (time.Duration, error) {
	object := &unstructured.Unstructured{Object: map[string]any{
		"spec": map[string]any{"configuration": map[string]any{
			"migrations":             r.configuration.Load(),
			"developerConfiguration": map[string]any{"featureGates": []string{"HotplugVolumes"}},
		}},
		"status": map[string]any{"phase": "Deployed"},
	}}
	if r.opts.VolumeUpdates {
		if err := unstructured.SetNestedStringSlice(object.Object, []string{"LiveMigrate"}, "spec", "workloadUpdateStrategy", "workloadUpdateMethods"); err != nil {
			return 0, err
		}
	}
	object.SetGroupVersionKind(groupVersion.WithKind("KubeVirt"))
	object.SetName(r.world.Name)
	api := r.world.As(authorOperator).Dynamic.Resource(Installations).Namespace(realNamespace)
	options := metav1.ApplyOptions{FieldManager: authorOperator, Force: true}
	if _, err := api.Apply(ctx, r.world.Name, object, options); err != nil {
		return 0, err
	}
	_, err := api.ApplyStatus(ctx, r.world.Name, object, options)
	return 0, err
}

func (r *realController) provision(ctx context.Context, name string) (time.Duration, error) {
	core := r.world.As("csi-provisioner").Kube.CoreV1()
	claim, err := core.PersistentVolumeClaims(r.world.Namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return 0, ignoreGone(err)
	}
	volume := r.world.Unique("pv-" + name)
	_, err = core.PersistentVolumes().Create(ctx, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: volume},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: claim.Spec.Resources.Requests, AccessModes: claim.Spec.AccessModes, VolumeMode: claim.Spec.VolumeMode, StorageClassName: stateClass,
			ClaimRef:               &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: stateClass, VolumeHandle: volume}},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return 0, fmt.Errorf("create a volume: %w", err)
	}
	return 0, nil
}

// completeSpec adds to a VMI's spec what a real controller needs, and the played one never reads.
func completeSpec(spec *instanceSpec) {
	spec.Architecture = "amd64"
	spec.Domain.Machine = map[string]string{"type": "q35"}
	spec.Domain.Resources = map[string]any{"requests": map[string]any{"memory": spec.Domain.Memory.Guest.String()}}
	spec.Domain.Devices.PodInterface = ptr.To(false)
	for _, v := range spec.Volumes {
		spec.Domain.Devices.Disks = append(spec.Domain.Devices.Disks, map[string]any{"name": v.Name, "disk": map[string]any{"bus": "scsi"}})
	}
}
