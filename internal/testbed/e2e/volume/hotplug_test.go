package volume_test

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

func TestF21AGuestsHotpluggedDiskIsNamedAndNotReleased(t *testing.T) {
	f := newStorage(t)
	vm := withKubeVirt(f.fixture, teardown.Options{})
	vm.createVM(kubevirt.VMOptions{Claims: vm.disks("root"), Hotplug: vm.disks(f.key.Name)})
	node := vm.vm.RunsOn()
	f.untilDone("a clean inspection", f.inspect)

	// A drain cordons the node, so the evicted pod's replacement stays Pending.
	_, err := f.Kube.CoreV1().Nodes().Patch(f.ctx, node, types.MergePatchType, []byte(`{"spec":{"unschedulable":true}}`), metav1.PatchOptions{})
	f.Must(err)
	f.Attacher.SetStopped(true)
	evicted := map[string]bool{vm.vm.Launcher().Name: true}
	f.Until("the node to unmount the disk", func() bool {
		// The scheduler may place a replacement before it has seen the cordon.
		for _, pod := range vm.vm.Pods() {
			if pod.Spec.NodeName == node && !evicted[pod.Name] {
				evicted[pod.Name] = true
				f.deletePod(pod.Name)
			}
		}
		object, err := f.Kube.CoreV1().Nodes().Get(f.ctx, node, metav1.GetOptions{})
		return err == nil && len(object.Status.VolumesInUse) == 1
	})
	for _, next := range []step{f.sweep(f.eager()), f.release(node, f.eager())} {
		if blocker := f.untilBlocked(volume.ReasonDiskUnmounted, next); blocker.Object.Name != f.key.Name {
			t.Errorf("another disk is named: %v", blocker)
		}
	}
	f.assertWrites()
}
