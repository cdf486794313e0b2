package teardown

import (
	"context"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/loop"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

const workers = 4

// work names a VM or a claim.
type work struct {
	types.NamespacedName
	claim bool
}

// Run takes steps for every VM until ctx ends.
func (c *Controller) Run(ctx context.Context) error {
	l := loop.New[work](c.client)
	watch := func(resource schema.GroupVersionResource, seen func(*unstructured.Unstructured)) {
		l.Watch(ctx, loop.Source{Resource: resource, Namespace: c.opts.Namespace}, seen)
	}
	enqueue := func(namespace, name string, claim bool) {
		l.Enqueue(work{types.NamespacedName{Namespace: namespace, Name: name}, claim})
	}
	watch(kubevirt.VMs.GVR, func(vm *unstructured.Unstructured) { enqueue(vm.GetNamespace(), vm.GetName(), false) })
	watch(kubevirt.VMIs.GVR, func(vmi *unstructured.Unstructured) {
		if deleting(vmi) {
			enqueue(vmi.GetNamespace(), vmi.GetName(), false)
		}
	})
	watch(kube.Claims.GVR, func(claim *unstructured.Unstructured) {
		if deleting(claim) && len(holdingVMs(claim)) > 0 {
			enqueue(claim.GetNamespace(), claim.GetName(), true)
		}
	})
	watch(kubevirt.Migrations.GVR, func(obj *unstructured.Unstructured) {
		if m, err := kubevirt.Migrations.Decode(obj); err == nil && deleting(m) && m.Spec.VMIName != "" {
			enqueue(m.Namespace, m.Spec.VMIName, false)
		}
	})
	l.Run(ctx, workers, func(ctx context.Context, w work) (belay.Progress, error) {
		if w.claim {
			return c.StepClaim(ctx, w.NamespacedName)
		}
		return c.Step(ctx, w.NamespacedName)
	})
	return nil
}
