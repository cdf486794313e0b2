package engine

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// Queue steps keys, never the same one twice at once.
type Queue[K comparable] struct {
	client *kube.Client
	queue  workqueue.RateLimitingInterface //nolint:staticcheck // The typed queues need client-go v0.31.
}

// NewQueue starts a queue. Call it inside a Run method, and then call Run.
func NewQueue[K comparable](client *kube.Client) *Queue[K] {
	retries := workqueue.NewItemExponentialFailureRateLimiter(50*time.Millisecond, 10*time.Second) //nolint:staticcheck // As above.
	//nolint:staticcheck // The constructors that take a config need client-go v0.27.
	queue := workqueue.NewRateLimitingQueueWithDelayingInterface(workqueue.NewDelayingQueueWithCustomClock(client.Clock, ""), retries)
	return &Queue[K]{client: client, queue: queue}
}

// Enqueue asks for a step. It never blocks.
func (q *Queue[K]) Enqueue(key K) { q.queue.Add(key) }

// Run takes steps until ctx ends, and returns when the workers have stopped. A key
// that fails or panics is logged and retried, and holds up no other.
func (q *Queue[K]) Run(ctx context.Context, workers int, step func(context.Context, K) (belay.Progress, error)) {
	var running wait.Group
	for range workers {
		running.Start(func() {
			for q.next(ctx, step) {
			}
		})
	}
	<-ctx.Done()
	q.queue.ShutDown()
	running.Wait()
}

func (q *Queue[K]) next(ctx context.Context, step func(context.Context, K) (belay.Progress, error)) bool {
	item, shutDown := q.queue.Get()
	if shutDown || ctx.Err() != nil {
		return false
	}
	defer q.queue.Done(item)
	key, _ := item.(K)
	var progress belay.Progress
	err := kube.Contain(func() (err error) {
		progress, err = step(ctx, key)
		return err
	})
	if err != nil {
		if ctx.Err() == nil {
			q.client.Logger(ctx).Error(err, "Step failed", "key", key)
		}
		q.queue.AddRateLimited(key)
	} else {
		q.queue.Forget(key)
	}
	if progress.RequeueAfter > 0 {
		q.queue.AddAfter(key, progress.RequeueAfter)
	}
	return true
}
