package backup

import (
	"context"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
)

const workers = 4

// Run steps every backup and restore until ctx ends. The token manager must be
// running too. It fails only at the start, if the tokens cannot be read. On a
// cluster without Harvester's CRDs it waits for them.
func (c *Controller) Run(ctx context.Context) error {
	return owner.Run(ctx, c.tokens, func() {
		namespace := c.opts.Namespace
		l := engine.NewLoop[belay.Ref](ctx, c.client, namespace)
		defer c.Subscribe(func(key types.NamespacedName) { l.Enqueue(harvester.Backups.Ref(key.Namespace, key.Name)) })()
		defer c.SubscribeRestores(func(key types.NamespacedName) { l.Enqueue(harvester.Restores.Ref(key.Namespace, key.Name)) })()
		engine.Watch(l, harvester.Backups, namespace, func(b *harvester.Backup) { l.Enqueue(harvester.Backups.RefTo(b)) })
		engine.Watch(l, harvester.Restores, namespace, func(r *harvester.Restore) { l.Enqueue(harvester.Restores.RefTo(r)) })
		l.Run(ctx, workers, func(ctx context.Context, ref belay.Ref) (belay.Progress, error) {
			return c.step(ctx, ref.Kind, types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name})
		})
	})
}

// Subscribe is for a host with a queue of its own. It calls enqueue with the key for
// Step of each backup whose token is unsettled, and again whenever a token changes.
// The callback must not block.
func (c *Controller) Subscribe(enqueue func(types.NamespacedName)) (unsubscribe func()) {
	return c.subscribe(harvester.Backups.Kind, enqueue)
}

// SubscribeRestores is Subscribe for StepRestore.
func (c *Controller) SubscribeRestores(enqueue func(types.NamespacedName)) (unsubscribe func()) {
	return c.subscribe(harvester.Restores.Kind, enqueue)
}

func (c *Controller) subscribe(kind string, enqueue func(types.NamespacedName)) (unsubscribe func()) {
	return owner.Subscribe(c.tokens, kind, c.opts.Namespace, func(key types.NamespacedName, _ cancellation.Token) { enqueue(key) })
}
