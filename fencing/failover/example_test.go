package failover_test

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/fencing/redfish"
)

// A controller that reads one node's BMC, and may power the node off and on.
func ExampleNew() {
	ctx, stop := context.WithCancel(context.Background())
	stop()
	host := belay.Host{Client: cluster()}

	tokens := must(cancellation.NewManager(host, cancellation.Options{}))
	store := must(fencing.NewStore(host, fencing.StoreOptions{}))
	bmcs := must(redfish.New(host, map[string]redfish.BMC{
		"node-1": {Endpoint: "https://bmc-1.example", Secret: types.NamespacedName{Namespace: "belay-fencing", Name: "bmc"}},
	}, redfish.Options{}))
	controller := must(failover.New(host, tokens, store, failover.Options{
		Fencers:  []failover.Stage{{Fencer: bmcs}},
		PowerOff: true,
		Self:     "node-2", // from the downward API's spec.nodeName
	}))
	err := controller.Run(ctx)

	fmt.Println(err)
	// Output: <nil>
}

// Nothing is released until there is evidence. Here an operator gives it, and a
// dry run shows what follows.
func ExampleController_Step() {
	ctx := context.Background()
	host := belay.Host{Client: cluster()}
	tokens := must(cancellation.NewManager(host, cancellation.Options{}))
	store := must(fencing.NewStore(host, fencing.StoreOptions{}))
	controller := must(failover.New(host, tokens, store, failover.Options{DryRun: true}))

	fmt.Println(must(controller.Step(ctx, "node-1")).Blockers[0])

	must(store.Attest(ctx, "node-1", fencing.Attestation{Reason: "both power cords pulled"}))
	for _, action := range must(controller.Step(ctx, "node-1")).Actions {
		fmt.Println(action.Verb, action.Object)
	}
	// Output:
	// NodeSilent: Node node-1: The node's Lease is late, and nothing shows that the node has stopped.
	// note Node node-1
	// taint Node node-1
	// force-delete Pod default/db-0
}

// cluster has one pod, on a node that Kubernetes has lost.
func cluster() *fake.FakeDynamicClient {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1", UID: "7f3a"}}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionUnknown}}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "db-0"}, Spec: corev1.PodSpec{NodeName: "node-1"}}
	return fake.NewSimpleDynamicClient(scheme.Scheme, node, pod)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
