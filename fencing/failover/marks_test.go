package failover

import (
	"context"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// A node that was fenced at the storage and then attested has both taints. Its reboot voids
// the evidence, and the fence can end while the out-of-service taint must stay.
func TestTheStorageTaintChangesWithoutEvidence(t *testing.T) {
	for v, taints := range map[verb][]corev1.Taint{addStorageTaint: {ourTaint}, removeStorageTaint: {ourTaint, storageTaint}} {
		node := newNode("a", corev1.ConditionFalse)
		node.ResourceVersion, node.Spec.Taints, node.Annotations[annotationFenced] = "1", taints, "boot"
		client, err := kube.NewClient(belay.Host{Client: fake.NewSimpleDynamicClient(scheme.Scheme, node)})
		if err != nil {
			t.Fatal(err)
		}
		a := &executor{Controller: &Controller{client: client}, snapshot: snapshot{name: "a", node: node}}
		if _, err := a.make(context.Background(), write{verb: v}); err != nil {
			t.Fatal(err)
		}
		got, err := kube.Nodes.Get(context.Background(), client, "", "a")
		if err != nil {
			t.Fatal(err)
		}
		if hasStorageTaint(got) != (v == addStorageTaint) || !slices.Contains(got.Spec.Taints, ourTaint) || got.Annotations[annotationFenced] != "boot" {
			t.Errorf("%s: the node has the taints %v and the annotations %v", v, got.Spec.Taints, got.Annotations)
		}
	}
}
