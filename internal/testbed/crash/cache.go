package crash

import (
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// lag is longer than most of a workflow on shortened timers.
const lag = time.Second

// laggard is an informer's store that was synced once, and learns of each change late.
type laggard struct {
	mu      sync.Mutex
	store   cache.Store
	pending []lateEvent
}

type lateEvent struct {
	standin.Event
	due time.Time
}

func laggingCaches(cell *testbed.Cell, resources ...schema.GroupVersionResource) map[schema.GroupResource]belay.Cache {
	caches := map[schema.GroupResource]belay.Cache{}
	for _, resource := range resources {
		l := &laggard{store: cache.NewStore(cache.MetaNamespaceKeyFunc)}
		lister, err := cell.Watch(resource, func(event standin.Event) {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.pending = append(l.pending, lateEvent{event, time.Now().Add(lag)})
		})
		cell.Must(err)
		objects, err := lister.List(labels.Everything())
		cell.Must(err)
		for _, item := range objects {
			if object, ok := item.(metav1.Object); ok && cell.Owns(object) {
				cell.Must(l.store.Add(item))
			}
		}
		caches[resource.GroupResource()] = l
	}
	return caches
}

func (l *laggard) caughtUp() cache.Store {
	l.mu.Lock()
	defer l.mu.Unlock()
	for ; len(l.pending) > 0 && time.Now().After(l.pending[0].due); l.pending = l.pending[1:] {
		// Only a missing key fails, and every object has one.
		if event := l.pending[0]; event.Gone {
			_ = l.store.Delete(event.Object)
		} else {
			_ = l.store.Update(event.Object)
		}
	}
	return l.store
}

func (l *laggard) GetByKey(key string) (any, bool, error) { return l.caughtUp().GetByKey(key) }

func (l *laggard) List() []any { return l.caughtUp().List() }
