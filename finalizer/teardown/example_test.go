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
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/finalizer/teardown"
)

// A dry run shows what a living VM would be held by.
func ExampleController_Step() {
	host := belay.Host{Client: clusterWithOneVM()} // In a controller: dynamic.NewForConfig(config).
	tokens := must(cancellation.NewManager(host, cancellation.Options{}))
	controller := must(teardown.New(host, tokens, teardown.Options{DryRun: true}))

	progress := must(controller.Step(context.Background(), types.NamespacedName{Namespace: "demo", Name: "vm1"}))
	for _, action := range progress.Actions {
		fmt.Println(action)
	}
	// Output:
	// add finalizer VirtualMachine demo/vm1: hold.cancellation.harvesterhci.io/v1.vm.b7bda2fc
	// add finalizer PersistentVolumeClaim demo/root: hold.cancellation.harvesterhci.io/v1.vm.b7bda2fc
}

func ExampleController_Run() {
	ctx, host := context.Background(), belay.Host{Client: clusterWithOneVM()}
	tokens := must(cancellation.NewManager(host, cancellation.Options{}))
	controller := must(teardown.New(host, tokens, teardown.Options{}))
	if err := controller.Run(ctx); err != nil {
		log.Fatal(err)
	}
}

func ExampleGuards_For() {
	ctx, host := context.Background(), belay.Host{Client: clusterWithOneVM()}
	claim := finalizer.Object{Resource: claims, Kind: "PersistentVolumeClaim", Namespace: "demo", Name: "root", UID: "5e1f"}

	editor := must(finalizer.NewEditor(host, finalizer.Options{Allow: []string{teardown.FinalizerClaim}}))
	guards := must(teardown.NewGuards(host, teardown.GuardOptions{}))
	guard := must(guards.For(teardown.FinalizerClaim))
	progress := must(editor.Override(ctx, claim, teardown.FinalizerClaim, guard))
	fmt.Println(progress.Blockers)

	_, err := guards.For("longhorn.io")
	fmt.Println(err)
	// Output:
	// [NotDeleting: PersistentVolumeClaim demo/root: Nobody has deleted it.]
	// teardown has no guard for finalizer "longhorn.io"
}

var claims = schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumeclaims"}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func clusterWithOneVM() dynamic.Interface {
	var objects []runtime.Object
	for _, text := range []string{
		`{"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"namespace": "demo", "name": "root", "uid": "5e1f",
		  "finalizers": ["kubernetes.io/pvc-protection"]}}`,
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
		claims: "PersistentVolumeClaimList",
	}, objects...)
}
