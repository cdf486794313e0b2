package teardown_test

import (
	"context"
	"slices"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer/teardown"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

func TestKubeVirtsFinalizersWaitUntilNoGuestCanRun(t *testing.T) {
	vmi := func(phase string) *unstructured.Unstructured {
		return vt.Object("kubevirt.io/v1", "VirtualMachineInstance", vt.Namespace, "vm1", vt.Fields{"status": vt.Fields{"phase": phase, "nodeName": "a"}})
	}
	migration := vt.Object("kubevirt.io/v1", "VirtualMachineInstanceMigration", vt.Namespace, "mig", vt.Fields{"spec": vt.Fields{"vmiName": "vm1"}})
	target := vt.Object("v1", "Pod", vt.Namespace, "target", vt.Fields{"spec": vt.Fields{"nodeName": "a"}})
	target.SetLabels(map[string]string{"kubevirt.io/migrationJobUID": string(migration.GetUID())})
	launcher := func(vmi string) *unstructured.Unstructured {
		pod := vt.Object("v1", "Pod", vt.Namespace, "launcher", vt.Fields{"spec": vt.Fields{"nodeName": "a"}})
		pod.SetOwnerReferences([]metav1.OwnerReference{{Kind: "VirtualMachineInstance", Name: vmi, Controller: ptr.To(true)}})
		return pod
	}
	const synchronization = "synchronization.kubevirt.io/migrationFinalizer"
	type objects = []*unstructured.Unstructured
	for name, test := range map[string]struct {
		finalizer string
		node      vt.Node
		// The first of the objects has the finalizer.
		objects objects
		want    []belay.Reason
	}{
		"an ended VMI":          {"kubevirt.io/foregroundDeleteVirtualMachine", vt.Node{}, objects{vmi("Failed")}, nil},
		"a running VMI":         {"kubevirt.io/foregroundDeleteVirtualMachine", vt.Node{}, objects{vmi("Running")}, []belay.Reason{teardown.ReasonVMIRemains}},
		"with its launcher":     {"kubevirt.io/foregroundDeleteVirtualMachine", vt.Node{}, objects{vmi("Failed"), launcher("vm1")}, []belay.Reason{belay.ReasonPodRunning}},
		"with another's":        {"kubevirt.io/foregroundDeleteVirtualMachine", vt.Node{}, objects{vmi("Failed"), launcher("vm2")}, nil},
		"a VMI on a dead node":  {"kubevirt.io/foregroundDeleteVirtualMachine", vt.Node{NotReady: true, Tainted: true}, objects{vmi("Failed")}, []belay.Reason{belay.ReasonFencingRequired}},
		"a VMI on a fenced one": {"kubevirt.io/foregroundDeleteVirtualMachine", vt.Node{NotReady: true, Fenced: true}, objects{vmi("Failed")}, nil},
		"a migration alone":     {"kubevirt.io/migrationJobFinalize", vt.Node{}, objects{migration}, nil},
		"with its VMI":          {"kubevirt.io/migrationJobFinalize", vt.Node{}, objects{migration, vmi("Failed")}, []belay.Reason{teardown.ReasonVMIRemains}},
		"a cross-cluster one":   {synchronization, vt.Node{}, objects{migration}, nil},
		"whose VMI exists":      {synchronization, vt.Node{}, objects{migration, vmi("Failed")}, []belay.Reason{teardown.ReasonVMIRemains}},
		"with its target":       {"kubevirt.io/migrationJobFinalize", vt.Node{}, objects{migration, target}, []belay.Reason{belay.ReasonPodRunning}},
	} {
		test.node.Name = "a"
		cluster := vt.Cluster{Nodes: []vt.Node{test.node}}
		guards := must(teardown.NewGuards(cluster.Client(test.objects...).Host(), teardown.GuardOptions{Evidence: cluster}))
		blockers := must(must(guards.For(test.finalizer)).Check(context.Background(), test.objects[0]))
		if !slices.Equal(vt.Reasons(blockers), test.want) {
			t.Errorf("%s: got %v, want %v", name, blockers, test.want)
		}
	}
}

func TestAShardedVolumesStorageIsNeverTakenToBeDeleted(t *testing.T) {
	guards := must(teardown.NewGuards(vt.Cluster{Nodes: vt.Nodes("a")}.Client().Host(), teardown.GuardOptions{}))
	for layout, want := range map[string][]belay.Reason{"replicated": nil, "sharded": {teardown.ReasonBackendUnconfirmed}} {
		csi := vt.Fields{"driver": vt.Driver, "volumeHandle": "vol", "volumeAttributes": vt.Fields{"dataLayout.type": layout}}
		pv := vt.Object("v1", "PersistentVolume", "", "pv", vt.Fields{"spec": vt.Fields{"csi": csi}})
		if blockers := must(must(guards.For("external-provisioner.volume.kubernetes.io/finalizer")).Check(context.Background(), pv)); !slices.Equal(vt.Reasons(blockers), want) {
			t.Errorf("%s: got %v, want %v", layout, blockers, want)
		}
	}
}
