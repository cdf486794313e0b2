package standin

import (
	"context"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"
)

// Reconcile brings one key a step forward. A positive duration asks for another
// call after it; so does an error, after a short back-off.
type Reconcile func(ctx context.Context, key string) (time.Duration, error)

// Runner reconciles keys, each in a goroutine of its own, so that a call may
// block. It never works on one key twice at once.
type Runner struct {
	queue workqueue.TypedRateLimitingInterface[string]
	keys  sync.Map
}

// NewRunner starts a runner. Its name prefixes the errors that it logs.
func (w *World) NewRunner(name string, reconcile Reconcile) *Runner {
	retries := workqueue.NewTypedItemExponentialFailureRateLimiter[string](10*time.Millisecond, time.Second)
	r := &Runner{queue: workqueue.NewTypedRateLimitingQueue(retries)}
	context.AfterFunc(w.ctx, r.queue.ShutDown)
	step := func(ctx context.Context, key string) {
		defer r.queue.Done(key)
		after, err := reconcile(ctx, key)
		if err != nil {
			if ctx.Err() == nil && !apierrors.IsConflict(err) && r.queue.NumRequeues(key) < 3 {
				w.Logf("%s: %s: %v", name, key, err)
			}
			r.queue.AddRateLimited(key)
			return
		}
		r.queue.Forget(key)
		if after > 0 {
			r.queue.AddAfter(key, after)
		}
	}
	w.Go(func(context.Context) {
		for {
			key, shutDown := r.queue.Get()
			if shutDown {
				return
			}
			w.Go(func(ctx context.Context) { step(ctx, key) })
		}
	})
	return r
}

// Add asks for a key to be reconciled. It never blocks.
func (r *Runner) Add(key string) {
	r.keys.Store(key, nil)
	r.queue.Add(key)
}

// AddAll asks again for every key that was ever added. It suits Truth.OnChange.
func (r *Runner) AddAll() {
	for key := range r.keys.Range {
		r.queue.Add(key.(string))
	}
}
