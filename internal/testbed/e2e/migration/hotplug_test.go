package migration_test

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// A drain takes the source's hotplug pod, and Kubernetes detaches the disk from under the guest.
func TestF21AnAbortWaitsForTheGuestsHotpluggedDisk(t *testing.T) {
	t.Parallel()
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
	r.withVM(kubevirt.VMOptions{Hotplug: r.claims("hot")}).run(migration.Options{})
	m := r.migrate(kubevirt.Transfer)
	r.token(m)

	r.patch(standin.Nodes, "", r.source, `{"spec":{"taints":[{"key":"example.com/full","effect":"NoSchedule"}]}}`)
	pods := r.vm.Pods()
	hotplug := pods[slices.IndexFunc(pods, func(pod *corev1.Pod) bool {
		return pod.Spec.NodeName == r.source && pod.Name != r.vm.Launcher().Name
	})]
	r.Must(r.Kube.CoreV1().Pods(r.Namespace).Delete(r.ctx, hotplug.Name, metav1.DeleteOptions{}))
	r.AwaitGone(standin.VolumeAttachments, "", longhorn.TicketID(r.disks[0].Handle, r.source))

	r.cancel(m)
	if blocker := r.awaitBlocker(m, migration.ReasonDiskUnmounted); blocker.Object.Name != "hot" {
		t.Errorf("the blocker is %v", blocker)
	}
	r.patch(standin.Nodes, "", r.source, `{"spec":{"taints":null}}`)
	r.awaitAborted(m, cancellation.CauseRequested)
	r.expectTouched(kubevirt.VMIMs, standin.Pods)
	if lost := r.Truth.TakeViolations(); len(lost) != 1 || !strings.Contains(lost[0], "without its disk") {
		t.Errorf("want only the drain's harm; got %q", lost)
	}
}
