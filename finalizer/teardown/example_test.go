package teardown_test

import (
	"context"
	"fmt"
	"log"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/fake"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/finalizer/teardown"
)

// A dry run shows what a living VM would be held by.
func ExampleController_Step() {
	host := belay.Host{Client: clusterWithOneVM()} // In a controller: dynamic.NewForConfig(config).
	tokens, err := cancellation.NewManager(host, cancellation.Options{})
	if err != nil {
		log.Fatal(err)
	}
	controller, err := teardown.New(host, tokens, teardown.Options{DryRun: true})
	if err != nil {
		log.Fatal(err)
	}

	progress, err := controller.Step(context.Background(), types.NamespacedName{Namespace: "demo", Name: "vm1"})
	if err != nil {
		log.Fatal(err)
	}
	for _, action := range progress.Actions {
		fmt.Println(action)
	}
	// Output:
	// add finalizer VirtualMachine demo/vm1: hold.cancellation.harvesterhci.io/v1.vm.b7bda2fc
	// add finalizer PersistentVolumeClaim demo/root: hold.cancellation.harvesterhci.io/v1.vm.b7bda2fc
}

func ExampleGuards_For() {
	guards, err := teardown.NewGuards(belay.Host{Client: clusterWithOneVM()}, teardown.GuardOptions{})
	if err != nil {
		log.Fatal(err)
	}
	guard, _ := guards.For(teardown.FinalizerClaim)
	fmt.Println(guard.Why)

	_, err = guards.For("longhorn.io")
	fmt.Println(err)
	// Output:
	// no pod uses the claim and its volume is detached
	// teardown has no guard for finalizer "longhorn.io"
}

func clusterWithOneVM() dynamic.Interface {
	var objects []runtime.Object
	for _, text := range []string{
		`{"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"namespace": "demo", "name": "root", "uid": "5e1f"}}`,
		`{"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "metadata": {"namespace": "demo", "name": "vm1", "uid": "b7bda2fc"},
		  "spec": {"template": {"spec": {"volumes": [{"persistentVolumeClaim": {"claimName": "root"}}]}}}}`,
	} {
		obj := &unstructured.Unstructured{}
		if err := obj.UnmarshalJSON([]byte(text)); err != nil {
			log.Fatal(err)
		}
		objects = append(objects, obj)
	}
	return fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), map[schema.GroupVersionResource]string{
		{Group: "kubevirt.io", Version: "v1", Resource: "virtualmachineinstancemigrations"}: "VirtualMachineInstanceMigrationList",
		{Version: "v1", Resource: "persistentvolumeclaims"}:                                 "PersistentVolumeClaimList",
	}, objects...)
}
