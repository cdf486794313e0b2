package failover

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/scheme"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func TestReplacementsAreAwaitedWithoutKubeVirt(t *testing.T) {
	set := &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "apps/v1", "kind": "StatefulSet",
		"metadata": map[string]any{"namespace": "default", "name": "db"}, "spec": map[string]any{"replicas": int64(1)},
	}}
	api := fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), map[schema.GroupVersionResource]string{
		kubevirt.VMs.GVR: "VirtualMachineList", kubevirt.VMIs.GVR: "VirtualMachineInstanceList",
	}, set)
	api.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, apierrors.NewNotFound(schema.GroupResource{}, "")
	})
	client, err := kube.NewClient(belay.Host{Client: api})
	if err != nil {
		t.Fatal(err)
	}
	c, p, db := &Controller{client: client}, newPlacement(), workloadOf(newPod("db", "StatefulSet"))
	err = c.readOwners(context.Background(), p, "a", "default", []workload{workloadOf(newPod("vm", kubevirt.VMIs.Kind)), db})
	if err != nil || !p.restarts[db.key()] {
		t.Errorf("the restarts are %v, with the error %v", p.restarts, err)
	}
}

func TestAClaimIsVerifiedOnItsOwnVolume(t *testing.T) {
	for _, phase := range []corev1.PersistentVolumePhase{corev1.VolumeReleased, corev1.VolumeFailed, corev1.VolumeAvailable} {
		own, other := simPV("a"), simPV("b")
		own.Spec.ClaimRef, own.Status.Phase = &corev1.ObjectReference{Namespace: "default", Name: "db"}, corev1.VolumeBound
		other.Spec.ClaimRef, other.Status.Phase = own.Spec.ClaimRef, phase
		client, err := kube.NewClient(belay.Host{Client: fake.NewSimpleDynamicClient(scheme.Scheme, own, other)})
		if err != nil {
			t.Fatal(err)
		}
		c, p, db := &Controller{client: client}, newPlacement(), workloadOf(newPod("db", "StatefulSet"))
		err = c.readVolumes(context.Background(), p, "a", []workload{db})
		if got := p.volumes[db.key()]; err != nil || got.PV != own.Name {
			t.Errorf("beside a volume that is %s, got %+v, %v", phase, got, err)
		}
	}
}
