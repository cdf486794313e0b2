package testbed_test

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// inOrder checks that the journal has these changes to objects, in this order.
func inOrder(t *testing.T, cell *testbed.Cell, steps ...[2]string) {
	t.Helper()
	var last testbed.Entry
	for _, step := range steps {
		last = cell.Await(step[0]+" "+step[1]+", in order", func(e testbed.Entry) bool {
			return e.Revision > last.Revision && e.Object.GetName() == step[0] && slices.Contains(e.Changes(), step[1])
		})
	}
}

func TestPodLifeCycle(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	claim := cell.CreateClaim(testbed.Claim{Name: "data"})
	pod := cell.RunPod(testbed.AsGuest(cell.NewPod("app", "", "data")))
	node := pod.Spec.NodeName
	if guest, ok := cell.Truth.Guest(string(pod.UID)); !ok || guest.Node != node || !slices.Contains(cell.Nodes, node) {
		t.Fatalf("the pod is on %s, and its guest is %+v", node, guest)
	}
	cell.Must(cell.Kube.CoreV1().Pods(cell.Namespace).Delete(t.Context(), "app", metav1.DeleteOptions{}))
	cell.AwaitGone(standin.Pods, cell.Namespace, "app")
	inOrder(t, cell,
		[2]string{claim.Attachment(node), "metadata.finalizers=[external-attacher/plain-csi-belay-test]"},
		[2]string{claim.Attachment(node), "status.attached=true"},
		[2]string{"app", "status.phase=" + string(corev1.PodRunning)},
		[2]string{"app", "status.phase=" + string(corev1.PodSucceeded)},
		[2]string{node, "status.volumesInUse="},
		[2]string{claim.Attachment(node), "GONE"},
	)
	if served := cell.Truth.Served(claim.Handle); len(served) > 0 {
		t.Errorf("the volume is still served on %v", served)
	}
}

func deletePod(cell *testbed.Cell, name string, opts metav1.DeleteOptions) {
	cell.Must(cell.Kube.CoreV1().Pods(cell.Namespace).Delete(cell.Context(), name, opts))
}

var force = *metav1.NewDeleteOptions(0)

func TestCutOffNodeRunsOnAndCatchesUp(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	node := cell.Nodes[0]
	deleted, kept := cell.RunPod(cell.NewPod("deleted", node)), cell.RunPod(cell.NewPod("kept", node))
	cell.Machine(node).CutOff()
	cell.MarkUnknown(node)
	deletePod(cell, deleted.Name, force)
	cell.Await("the real controller's taint", func(e testbed.Entry) bool {
		return e.Is(standin.Nodes, node) && len(e.Object.(*corev1.Node).Spec.Taints) > 0
	})
	if !cell.Truth.Running(deleted.UID) {
		t.Fatal("a force-delete stopped a pod on a node that cannot hear of it")
	}

	cell.Machine(node).Reconnect()
	cell.Until("the deleted pod to stop", func() bool { return !cell.Truth.Running(deleted.UID) })
	inOrder(t, cell, [2]string{node, "status.conditions.Ready.status=Unknown"}, [2]string{node, "status.conditions.Ready.status=True"})
	inOrder(t, cell,
		[2]string{kept.Name, "status.phase=Running"},
		[2]string{kept.Name, "status.conditions.Ready.status=False"},
		[2]string{kept.Name, "status.conditions.Ready.status=True"},
	)
}

func TestRebootRestartsOnlyWhatAsksForIt(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	node := cell.Nodes[0]
	once := cell.NewPod("once", node)
	once.Spec.RestartPolicy = corev1.RestartPolicyNever
	cell.RunPod(once)
	always := cell.RunPod(cell.NewPod("always", node))
	machine := cell.Machine(node)
	firstBoot := machine.BootID()

	machine.PowerOff()
	if cell.Truth.Running(always.UID) {
		t.Fatal("a pod runs without power")
	}
	machine.PowerOn()
	if machine.BootID() == firstBoot {
		t.Fatal("the boot ID did not change")
	}
	inOrder(t, cell, [2]string{node, "status.nodeInfo.bootID=" + machine.BootID()})
	cell.AwaitPod(cell.Namespace, once.Name, corev1.PodFailed)
	cell.Until("the other pod to restart", func() bool { return cell.Truth.Running(always.UID) })
}

func TestTrappedSignalEndsInAKill(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	cell.Truth.OnTerm(func(*corev1.Pod) bool { return true })
	pod := cell.RunPod(cell.NewPod("app", cell.Nodes[0]))
	deletePod(cell, pod.Name, *metav1.NewDeleteOptions(3))
	inOrder(t, cell, [2]string{pod.Name, "status.phase=Failed"}, [2]string{pod.Name, "GONE"})
	if container, _ := cell.Truth.Container(pod.UID); container.ExitCode != standin.ExitKilled {
		t.Errorf("exit code %d, want %d", container.ExitCode, standin.ExitKilled)
	}
}

func TestHolds(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	node := cell.Nodes[0]
	held := func(pod *corev1.Pod) bool { return pod.Name == "held" }
	start, stop, unmount := cell.Hold(standin.PodStart, held), cell.Hold(standin.PodStop, held), cell.Hold(standin.Unmount, held)
	claim := cell.CreateClaim(testbed.Claim{Name: "data"})
	pod, err := cell.Kube.CoreV1().Pods(cell.Namespace).Create(t.Context(), cell.NewPod("held", node, claim.Name), metav1.CreateOptions{})
	cell.Must(err)
	// A pod that is not held passes each stage, which shows that there was time.
	overtake := func(name string) {
		cell.RunPod(cell.NewPod(name, node, claim.Name))
		deletePod(cell, name, metav1.DeleteOptions{})
		cell.AwaitGone(standin.Pods, cell.Namespace, name)
	}

	overtake("first")
	if cell.Truth.Running(pod.UID) {
		t.Fatal("the pod started while held")
	}
	start()
	cell.AwaitPod(cell.Namespace, pod.Name, corev1.PodRunning)
	deletePod(cell, pod.Name, force)
	overtake("second")
	if !cell.Truth.Running(pod.UID) {
		t.Fatal("the pod stopped while held")
	}
	stop()
	overtake("third")
	if live, err := cell.Kube.CoreV1().Nodes().Get(t.Context(), node, metav1.GetOptions{}); err != nil || len(live.Status.VolumesInUse) != 1 {
		t.Fatalf("volumesInUse is %v (%v) while the unmount is held", live.Status.VolumesInUse, err)
	}
	unmount()
	cell.AwaitGone(standin.VolumeAttachments, "", claim.Attachment(node))
}
