package cancellation

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/retry"
)

const upkeepWorkers = 8

// run is the state of one call to Run. Its two loops are apart so that a request
// that hangs cannot keep a context from ending.
type run struct {
	ctx context.Context
	// timers look at the cache, and never make a request.
	timers *engine.Queue[types.UID]
	// upkeepQueue make the requests that timers find to be due.
	upkeepQueue *engine.Queue[types.UID]
	// collections has the settled tokens, so that no verdict queues behind them.
	collections *engine.Queue[types.UID]
}

// Run follows the tokens through one watch, records pending requests as they fall
// due, and collects tokens that are finished with, until ctx ends. It outlasts any
// failure, which it logs and WaitForSync reports. Run it in every replica, leader
// or not. When it returns, every Context has ended, and if the namespace is being
// deleted it has tried DropFinalizers.
func (m *Manager) Run(ctx context.Context) error {
	r := m.cache.start(func() *run {
		queue := engine.NewQueue[types.UID]
		return &run{ctx: ctx, timers: queue(m.client), upkeepQueue: queue(m.client), collections: queue(m.client)}
	})
	if r == nil {
		return errors.New("the token manager is already running")
	}
	defer func() {
		if held := m.cache.stop(ctx); held {
			m.leaveNamespace(ctx)
		}
	}()
	var tasks wait.Group
	defer tasks.Wait()
	tasks.Start(func() { r.timers.Run(ctx, 1, m.cache.tick) })
	tasks.Start(func() { r.upkeepQueue.Run(ctx, upkeepWorkers, m.upkeep) })
	tasks.Start(func() { r.collections.Run(ctx, upkeepWorkers, m.upkeep) })
	if m.awaitClock(ctx) {
		tasks.Start(func() { m.store.KeepTime(ctx) })
		m.store.Watch(ctx, leases.WatchOptions{LabelSelector: tokenSelector, Timeout: m.opts.WatchTimeout}, m.cache)
	}
	return nil
}

// awaitClock reads cluster time, without which no timer can be set. In a namespace
// that is being deleted it cannot be read, and there are finalizers to drop.
func (m *Manager) awaitClock(ctx context.Context) bool {
	for pauses := retry.NewBackoff(m.client.Clock); ; {
		_, err := m.store.Now(ctx)
		if err == nil || namespaceTerminating(err) {
			return true
		}
		if ctx.Err() == nil {
			m.cache.Failed(err)
		}
		if !retry.Sleep(ctx, m.client.Clock, pauses.Next(err)) {
			return false
		}
	}
}
