package engine

import (
	"context"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/view"
)

// wakeGap is how long a change waits for each key that it wakes, so that an object
// which hundreds of keys read, such as a Node, does not keep the workers busy.
const wakeGap = 5 * time.Millisecond

// waitingPerWorker bounds the steps that are under way, and so how many can share a list.
const waitingPerWorker = 16

// Loop is a workflow's Run: a Queue whose steps observe the shared view. A key that
// waits is stepped again as soon as anything that it read by name or filter changes.
type Loop[K comparable] struct {
	*Queue[K]
	// Patient is for keys that are many and not urgent. Their steps wait for the view to
	// be filled, since a live list by label can cost the API server as much as that.
	Patient bool

	view      *view.View
	namespace string
	// ends are called, in reverse, when Run returns.
	ends []func()
	// waiting holds the *view.Reader of each key's last step.
	waiting sync.Map
}

// NewLoop starts a loop for the objects of one namespace, or of all if that is empty.
// Call it inside a Run method, and then call Run.
func NewLoop[K comparable](ctx context.Context, client *kube.Client, namespace string) *Loop[K] {
	shared, leave := view.Open(ctx, client)
	return &Loop[K]{Queue: NewQueue[K](client), view: shared, namespace: namespace, ends: []func(){leave}}
}

// Watch finds a loop its keys. It calls seen for each object of the namespace, and at
// each change or deletion. Of one that cannot be decoded, seen gets only the name.
func Watch[T any, P interface {
	*T
	metav1.Object
}, K comparable](l *Loop[K], resource kube.Resource[T], namespace string, seen func(P)) {
	l.ends = append(l.ends, l.view.Watch(resource.Untyped(), namespace, func(obj metav1.Object) {
		typed, decoded := obj.(P)
		if !decoded {
			typed = new(T)
			typed.SetNamespace(obj.GetNamespace())
			typed.SetName(obj.GetName())
			typed.SetUID(obj.GetUID())
		}
		seen(typed)
	}))
}

// Run takes steps until ctx ends, and returns when the workers and watches have stopped.
// A step that waits for a shared read does not count as a worker.
func (l *Loop[K]) Run(ctx context.Context, workers int, step func(context.Context, K) (belay.Progress, error)) {
	var scans kube.Scans
	turns := make(chan struct{}, workers)
	l.Queue.Run(ctx, workers*waitingPerWorker, func(ctx context.Context, key K) (belay.Progress, error) {
		turns <- struct{}{}
		defer func() { <-turns }()
		if ctx.Err() != nil {
			return belay.Progress{}, ctx.Err()
		}
		ctx = kube.Sharing(ctx, &scans, stepAside(turns))
		l.forget(key)
		reader := l.view.Reader(l.client, l.namespace, func(readers int) { l.queue.AddAfter(key, time.Duration(readers)*wakeGap) })
		reader.Patient = l.Patient
		l.waiting.Store(key, reader)
		progress, err := step(context.WithValue(ctx, readerKey{}, reader), key)
		if progress.Done {
			l.forget(key)
		}
		return progress, err
	})
	l.waiting.Range(func(key, _ any) bool {
		l.forget(key)
		return true
	})
	for i := len(l.ends) - 1; i >= 0; i-- {
		l.ends[i]()
	}
}

// stepAside lets another step have this one's turn while any of its reads waits. So
// nobody holds a turn while waiting for a step that needs one.
func stepAside(turns chan struct{}) func(wait func()) {
	var mu sync.Mutex
	var waiting int
	return func(wait func()) {
		mu.Lock()
		if waiting++; waiting == 1 {
			<-turns
		}
		mu.Unlock()
		wait()
		mu.Lock()
		defer mu.Unlock()
		if waiting--; waiting == 0 {
			turns <- struct{}{}
		}
	}
}

func (l *Loop[K]) forget(key any) {
	stored, _ := l.waiting.LoadAndDelete(key)
	if reader, ok := stored.(*view.Reader); ok {
		reader.Close()
	}
}
