package teardown

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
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
	namespace := c.opts.Namespace
	l := engine.NewLoop[work](ctx, c.client, namespace)
	enqueue := func(vm types.NamespacedName) { l.Enqueue(work{NamespacedName: vm}) }
	defer c.Subscribe(enqueue)()
	engine.Watch(l, kubevirt.VMs, namespace, func(vm *kubevirt.VM) { enqueue(kube.Key(vm)) })
	engine.Watch(l, kubevirt.VMIs, namespace, func(vmi *kubevirt.VMI) {
		if deleting(vmi) {
			enqueue(kube.Key(vmi))
		}
	})
	engine.Watch(l, kube.Claims, namespace, func(claim *corev1.PersistentVolumeClaim) {
		if deleting(claim) && len(holdingVMs(claim)) > 0 {
			l.Enqueue(work{kube.Key(claim), true})
		}
	})
	engine.Watch(l, kubevirt.Migrations, namespace, func(m *kubevirt.Migration) {
		if deleting(m) && m.Spec.VMIName != "" {
			enqueue(types.NamespacedName{Namespace: m.Namespace, Name: m.Spec.VMIName})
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

// Subscribe is for a host with a queue of its own. It calls enqueue with the key for
// Step of a VM when one of its tokens is settled, which its teardown may wait for. The
// callback must not block.
func (c *Controller) Subscribe(enqueue func(types.NamespacedName)) (unsubscribe func()) {
	return c.tokens.Subscribe(func(token cancellation.Token) {
		vm := types.NamespacedName{Namespace: token.Subject.Namespace, Name: token.Facts[factVM]}
		covered := vm.Namespace != "" && (c.opts.Namespace == "" || vm.Namespace == c.opts.Namespace)
		if token.Settled() && covered && len(validation.IsDNS1123Subdomain(vm.Name)) == 0 {
			enqueue(vm)
		}
	})
}
