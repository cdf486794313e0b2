// Package loop is the ready-made control loop behind each workflow's Run: a few
// watches that say when to look, and workers that take steps.
package loop

import (
	"context"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// Loop steps keys, never the same one twice at once.
type Loop[K comparable] struct {
	client *kube.Client
	queue  workqueue.RateLimitingInterface //nolint:staticcheck // The typed queues need client-go v0.31.
	tasks  sync.WaitGroup
}

// New starts a loop's queue. Call it inside a Run method, and then call Run.
func New[K comparable](client *kube.Client) *Loop[K] {
	retries := workqueue.NewItemExponentialFailureRateLimiter(50*time.Millisecond, 10*time.Second) //nolint:staticcheck // As above.
	//nolint:staticcheck // The constructors that take a config need client-go v0.27.
	queue := workqueue.NewRateLimitingQueueWithDelayingInterface(workqueue.NewDelayingQueueWithCustomClock(client.Clock, ""), retries)
	return &Loop[K]{client: client, queue: queue}
}

// Enqueue asks for a step. It never blocks.
func (l *Loop[K]) Enqueue(key K) { l.queue.Add(key) }

// Run takes steps until ctx ends, and returns when the workers and watches have
// stopped. A key that fails is logged and retried, and holds up no other.
func (l *Loop[K]) Run(ctx context.Context, workers int, step func(context.Context, K) (belay.Progress, error)) {
	for range workers {
		l.spawn(func() {
			for l.next(ctx, step) {
			}
		})
	}
	<-ctx.Done()
	l.queue.ShutDown()
	l.tasks.Wait()
}

func (l *Loop[K]) spawn(task func()) {
	l.tasks.Add(1)
	go func() {
		defer l.tasks.Done()
		task()
	}()
}

func (l *Loop[K]) next(ctx context.Context, step func(context.Context, K) (belay.Progress, error)) bool {
	item, shutDown := l.queue.Get()
	if shutDown || ctx.Err() != nil {
		return false
	}
	defer l.queue.Done(item)
	key, _ := item.(K)
	progress, err := step(ctx, key)
	if err != nil {
		if ctx.Err() == nil {
			l.client.Logger(ctx).Error(err, "Step failed", "key", key)
		}
		l.queue.AddRateLimited(key)
	} else {
		l.queue.Forget(key)
	}
	if !progress.Done && progress.RequeueAfter > 0 {
		l.queue.AddAfter(key, progress.RequeueAfter)
	}
	return true
}
