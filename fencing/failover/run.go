package failover

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/loop"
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

	queue := loop.New[string](c.client)
	stir := func(node string) {
		c.memory.edit(node, func(r *recollection) { r.idle, r.stirs = false, r.stirs+1 })
		queue.Enqueue(node)
	}
	queue.Watch(ctx, loop.Source{Resource: kube.Nodes.GVR, LabelSelector: c.policy.NodeSelector}, func(obj *unstructured.Unstructured) {
		if node, err := kube.Nodes.Decode(obj); err == nil && kube.NodeReady(node) && !hasOurTaint(node) {
			c.memory.sawBoot(node)
			queue.Enqueue(node.Name)
		} else {
			stir(obj.GetName())
		}
	})
	queue.Watch(ctx, loop.Source{Resource: kube.Leases.GVR, Namespace: corev1.NamespaceNodeLease}, func(obj *unstructured.Unstructured) {
		if lease, err := kube.Leases.Decode(obj); err == nil {
			c.memory.saw(lease)
		}
	})
	queue.Watch(ctx, loop.Source{Resource: configMaps.GVR, Namespace: c.policy.store.Namespace}, func(obj *unstructured.Unstructured) {
		stored, err := configMaps.Decode(obj)
		switch {
		case err != nil:
		case stored.Labels[fencing.LabelEvidence] != "":
			stir(stored.Name)
		case stored.Labels[labelJournal] != "":
			if j, err := decodeJournal(stored); err == nil {
				stir(j.Node)
			}
		}
	})
	queue.Run(ctx, workers, c.stepUnlessIdle)
	return nil
}

// stepUnlessIdle never reports done, since the loop would then stop looking.
func (c *Controller) stepUnlessIdle(ctx context.Context, node string) (belay.Progress, error) {
	before := c.memory.recall(node)
	if left := c.policy.forLease(before.lateAfter).LookAfter - c.client.Clock.Since(before.changed); before.idle && left > 0 {
		if len(c.policy.Fencers) == 0 || !c.memory.checkDue(before) {
			return belay.Progress{RequeueAfter: left}, nil
		}
		if len(c.checks) == maxChecks {
			return belay.Progress{RequeueAfter: min(left, time.Second)}, nil
		}
	}
	progress, err := c.Step(ctx, node)
	if progress.RequeueAfter > 0 {
		c.memory.edit(node, func(r *recollection) {
			r.idle = progress.Done && r.fenced.IsZero() && !r.suspect && r.stirs == before.stirs
		})
	}
	progress.Done = false
	return progress, err
}
