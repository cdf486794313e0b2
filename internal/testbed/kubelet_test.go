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
	cell.Host(testbed.Admin, "evidence-reader")
	_, err := cell.Admit(standin.Webhook{Name: "a.b.test", Mutating: true}, standin.Webhook{Name: "a.b.test"})
	cell.Must(err)
	t.Log(cell.Journal)
}
