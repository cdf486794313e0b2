package finalizer_test

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
)

// A plan takes any names as configuration. These two exist in no release of
// KubeVirt or Longhorn; package teardown has the real ones.
func ExampleEditor_Step() {
	const first, second = "kubevirt.io/vmi-finalizer", "longhorn.io/engine-controller"
	client := newCluster() // In a controller: dynamic.NewForConfig(config).
	vmi := client.add(vmis, "vm1", anHour, first)
	claim := client.add(claims, "vm1-root", anHour, second)

	stopped := false
	guestStopped := finalizer.Guard{
		Why: "the guest has stopped",
		Check: func(context.Context, *unstructured.Unstructured) ([]belay.Blocker, error) {
			if stopped {
				return nil, nil
			}
			return []belay.Blocker{{Reason: belay.ReasonPodRunning, Object: belay.Ref{Kind: vmi.Kind, Namespace: vmi.Namespace, Name: vmi.Name}, Message: "The guest runs.", Remedy: "Wait."}}, nil
		},
	}
	plan := must(finalizer.NewPlan(
		finalizer.Stage{Name: "compute", Guard: guestStopped, Remove: []finalizer.Removal{{Object: vmi, Finalizer: first}}},
		finalizer.Stage{Name: "storage", Guard: guestStopped, Remove: []finalizer.Removal{{Object: claim, Finalizer: second}}},
	))
	editor := must(finalizer.NewEditor(belay.Host{Client: client}, finalizer.Options{Allow: []string{first, second}}))

	progress := must(editor.Step(context.Background(), plan))
	fmt.Println(progress.Done, progress.Blockers)

	stopped = true
	progress = must(editor.Step(context.Background(), plan))
	for _, action := range progress.Actions {
		fmt.Println(action)
	}
	fmt.Println(progress.Done)
	// Output:
	// false [PodRunning: VirtualMachineInstance demo/vm1: The guest runs.]
	// remove finalizer VirtualMachineInstance demo/vm1: kubevirt.io/vmi-finalizer, as the guest has stopped
	// remove finalizer PersistentVolumeClaim demo/vm1-root: longhorn.io/engine-controller, as the guest has stopped
	// true
}

func ExampleEditor_Add() {
	ctx, client := context.Background(), newCluster()
	host := belay.Host{Client: client} // In a controller: dynamic.NewForConfig(config).
	client.add(claims, "data", notEver)
	claim := must(client.Resource(claims).Namespace("demo").Get(ctx, "data", metav1.GetOptions{}))

	editor := must(finalizer.NewEditor(host, finalizer.Options{Own: []string{"example.com/cleanup"}}))
	obj := finalizer.ObjectOf(claims, "PersistentVolumeClaim", claim)
	progress := must(editor.Add(ctx, obj, "example.com/cleanup"))
	fmt.Println(progress.Done, progress.Actions)
	// Output:
	// true [add finalizer PersistentVolumeClaim demo/data: example.com/cleanup]
}

func ExampleEditor_Hold() {
	ctx, client := context.Background(), newCluster()
	vmi, claim := client.add(vmis, "vm1", notEver), client.add(claims, "vm1-root", notEver)
	editor := must(finalizer.NewEditor(belay.Host{Client: client}, finalizer.Options{}))

	plan := must(finalizer.NewPlan(
		finalizer.Stage{Name: "compute", Await: []finalizer.Object{vmi}},
		finalizer.Stage{Name: "storage", Remove: []finalizer.Removal{{Object: claim, Finalizer: finalizer.Hold("my-controller")}}},
	))
	held := must(editor.Hold(ctx, plan))     // Before anything is deleted.
	progress := must(editor.Step(ctx, plan)) // From then on.
	fmt.Println(held.Actions, progress.Blockers)
	// Output:
	// [add finalizer PersistentVolumeClaim demo/vm1-root: hold.cancellation.harvesterhci.io/v1.my-controller] [NotDeleting: VirtualMachineInstance demo/vm1: Nobody has deleted it.]
}

func ExampleNewPlan() {
	vmi := finalizer.Object{Resource: vmis, Namespace: "demo", Name: "vm1", UID: "1"}
	claim := finalizer.Object{Resource: claims, Namespace: "demo", Name: "vm1-root", UID: "2"}
	storage := finalizer.Stage{
		Name:   "storage",
		After:  []string{"compute"},
		Remove: []finalizer.Removal{{Object: claim, Finalizer: finalizer.Hold("my-controller")}},
	}
	compute := finalizer.Stage{Name: "compute", Await: []finalizer.Object{vmi}}
	_, err := finalizer.NewPlan(storage, compute) // Compute runs first.
	fmt.Println(err)

	compute.After = []string{"storage"}
	_, err = finalizer.NewPlan(storage, compute)
	fmt.Println(err)
	// Output:
	// <nil>
	// the stages form a cycle: storage after compute after storage
}

func ExampleEditor_ReleaseHolds() {
	ctx, client := context.Background(), newCluster()
	claim := client.add(claims, "vm1-root", notEver, "kubernetes.io/pvc-protection")
	editor := must(finalizer.NewEditor(belay.Host{Client: client}, finalizer.Options{}))

	must(editor.Add(ctx, claim, finalizer.Hold("my-controller")))
	fmt.Println(client.finalizers(claim))

	must(editor.ReleaseHolds(ctx, "", claims))
	fmt.Println(client.finalizers(claim))
	// Output:
	// [kubernetes.io/pvc-protection hold.cancellation.harvesterhci.io/v1.my-controller]
	// [kubernetes.io/pvc-protection]
}
