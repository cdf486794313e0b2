package teardown

import (
	"context"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// reporter tells of each blocker when it appears, so that whoever deleted a VM
// can see why it stays.
type reporter struct {
	client *kube.Client
	mu     sync.Mutex
	told   map[types.NamespacedName][]belay.Blocker
}

func (r *reporter) report(ctx context.Context, key types.NamespacedName, vm *kubevirt.VM, blockers []belay.Blocker) {
	r.mu.Lock()
	told := r.told[key]
	if r.told[key] = blockers; len(blockers) == 0 {
		delete(r.told, key)
	}
	r.mu.Unlock()

	for _, blocker := range blockers {
		if slices.ContainsFunc(told, func(old belay.Blocker) bool { return old.Reason == blocker.Reason && old.Object == blocker.Object }) {
			continue
		}
		r.client.Logger(ctx).Info("Teardown waits", "vm", key, "blocker", blocker.String())
		if r.client.Events != nil && vm != nil {
			r.client.Events.Event(kubevirt.VMs.Reference(vm), corev1.EventTypeNormal, string(blocker.Reason), blocker.Condition().Message)
		}
	}
}
