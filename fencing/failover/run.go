package failover

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/storagefence"
)

// workers is high enough that the hanging BMCs of a rack hold up no other node.
const workers = 32

// Run steps every selected node as needed, until ctx ends. It watches Nodes,
// their Leases and the evidence. A node that renews costs no request, but for the
// reading of its power sources every five minutes.
func (c *Controller) Run(ctx context.Context) error {
	warn, cancel := kube.Fresh(ctx)
	if policy := c.readForceReset(warn); policy != nil && policy.Enabled {
		warning := unfencedRelease(policy)
		c.client.Logger(ctx).Info("Warning: "+warning.Message, "setting", warning.Object.Name, "remedy", warning.Remedy)
	}
	cancel()

	queue := engine.NewLoop[string](ctx, c.client, "")
	stir := func(node string) {
		c.memory.edit(node, func(r *nodeState) { r.idle, r.stirs = false, r.stirs+1 })
		queue.Enqueue(node)
	}
	defer c.Subscribe(stir)()
	engine.Watch(queue, kube.Nodes, "", func(node *corev1.Node) {
		switch {
		case !c.policy.selects(node):
		case kube.NodeReady(node) && !hasOurTaint(node) && !hasStorageTaint(node):
			c.memory.sawBoot(node)
			queue.Enqueue(node.Name)
		default:
			stir(node.Name)
		}
	})
	engine.Watch(queue, kube.Leases, corev1.NamespaceNodeLease, c.memory.saw)
	engine.Watch(queue, kube.ConfigMaps, c.policy.store.Namespace, func(stored *corev1.ConfigMap) {
		switch {
		case stored.Labels[evidence.Label] != "":
			stir(stored.Name)
		case stored.Labels[storagefence.Label] != "":
			if fence, err := storagefence.Decode(stored); err == nil {
				stir(fence.Node)
			}
		case stored.Labels[labelJournal] != "":
			if j, err := decodeJournal(stored); err == nil {
				stir(j.Node)
			}
		}
	})
	queue.Run(ctx, workers, c.stepUnlessIdle)
	return nil
}

// Subscribe is for a host with a queue of its own. It calls enqueue with the node whose
// power-off has been called off through its token. The token manager must be running,
// and the callback must not block.
func (c *Controller) Subscribe(enqueue func(node string)) (unsubscribe func()) {
	return owner.Subscribe(c.tokens, kube.Nodes.Kind, "", func(key types.NamespacedName, token cancellation.Token) {
		if token.State == cancellation.Cancelled && len(validation.IsDNS1123Subdomain(key.Name)) == 0 {
			enqueue(key.Name)
		}
	})
}

// stepUnlessIdle spares a node that renews its requests.
func (c *Controller) stepUnlessIdle(ctx context.Context, node string) (belay.Progress, error) {
	before := c.memory.recall(node)
	if left := c.policy.forLease(before.lateAfter).LookAfter - c.client.Clock.Since(before.changed); before.idle && left > 0 && !c.memory.copyDue(c.policy, before) {
		if len(c.policy.Fencers) == 0 || !c.memory.checkDue(before) {
			return belay.Progress{RequeueAfter: left}, nil
		}
		if len(c.checks) == maxChecks {
			return belay.Progress{RequeueAfter: min(left, time.Second)}, nil
		}
	}
	progress, err := c.Step(ctx, node)
	if progress.RequeueAfter > 0 {
		c.memory.edit(node, func(r *nodeState) {
			r.idle = progress.Done && r.fenced.IsZero() && !r.suspect && r.stirs == before.stirs
		})
	}
	return progress, err
}
