package standin

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"
)

// CellLabel marks the namespaces and nodes of a world with its name.
const CellLabel = "testbed.belay.test/cell"

// Layout names the slice of a cluster that one world has to itself.
type Layout struct {
	// Name is unique on the control plane.
	Name string
	// Namespace holds workloads. The others play harvester-system,
	// longhorn-system and belay-fencing.
	Namespace, TokenNamespace, LonghornNamespace, EvidenceNamespace string
	// Nodes are the only ones that the pods of these namespaces run on.
	Nodes []string
	// Scale multiplies recorded delays: 1 replays real timing.
	Scale float64
	// Tenants are further namespaces for workloads.
	Tenants []string
}

// Namespaces returns all of them.
func (l Layout) Namespaces() []string {
	return append([]string{l.Namespace, l.TokenNamespace, l.LonghornNamespace, l.EvidenceNamespace}, l.Tenants...)
}

// World is one cell as stand-ins see it. A stand-in starts once per world, and
// what it registers ends with the world.
type World struct {
	*Cluster
	Layout
	// Truth is what really happens, whatever the API says.
	Truth *Truth
	// Logf notes something for whoever reads a failed test.
	Logf func(format string, args ...any)

	ctx   context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	mu      sync.Mutex
	closers []func()
	timers  map[string]time.Time
	drivers map[string]Driver
	holds   map[*hold]struct{}
}

// NewWorld returns a world whose machines are on. It creates no object.
func (c *Cluster) NewWorld(layout Layout, logf func(format string, args ...any)) *World {
	ctx, stop := context.WithCancel(c.ctx)
	return &World{
		Cluster: c, Layout: layout, Truth: newTruth(layout.Nodes), Logf: logf,
		ctx: ctx, stop: stop,
		timers: map[string]time.Time{}, drivers: map[string]Driver{}, holds: map[*hold]struct{}{},
	}
}

// Context ends when the world does.
func (w *World) Context() context.Context { return w.ctx }

// Go runs a task, which must return when its context ends.
func (w *World) Go(task func(ctx context.Context)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ctx.Err() == nil {
		w.tasks.Go(func() { task(w.ctx) })
	}
}

// OnClose registers a function to call once the world's tasks have returned.
func (w *World) OnClose(closer func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closers = append(w.closers, closer)
}

// Close stops every stand-in, and waits for it.
func (w *World) Close() {
	w.mu.Lock()
	w.stop()
	w.mu.Unlock()
	w.tasks.Wait()
	w.mu.Lock()
	closers := w.closers
	w.closers = nil
	w.mu.Unlock()
	for _, closer := range slices.Backward(closers) {
		closer()
	}
}

// Unique returns a name for a cluster-scoped object of this world.
func (w *World) Unique(name string) string { return w.Name + "-" + name }

// Owns reports whether an object belongs to this world: by its namespace or, if
// it has none, by a name from Unique, by CellLabel or by the node it attaches to.
func (w *World) Owns(object metav1.Object) bool {
	if namespace := object.GetNamespace(); namespace != "" {
		return slices.Contains(w.Namespaces(), namespace)
	}
	if attachment, ok := object.(*storagev1.VolumeAttachment); ok && strings.HasPrefix(attachment.Spec.NodeName, w.Unique("")) {
		return true
	}
	return strings.Contains(object.GetName(), w.Unique("")) || object.GetLabels()[CellLabel] == w.Name
}

// Event is a change to an object. Its objects are shared: do not modify them.
type Event struct {
	// Object is the new state or, if Gone, the last. Old is nil at first sight.
	Old, Object metav1.Object
	Gone        bool
}

// Watch calls handle, in order, with each of this world's objects of a resource
// and then with each change. Built-in kinds arrive typed, as *corev1.Pod, and
// custom ones as *unstructured.Unstructured. The lister holds every world's.
func (w *World) Watch(resource schema.GroupVersionResource, handle func(Event)) (cache.GenericLister, error) {
	informer, err := w.Informer(resource)
	if err != nil {
		return nil, err
	}
	deliver := func(old, current any, gone bool) {
		if tombstone, ok := current.(cache.DeletedFinalStateUnknown); ok {
			current = tombstone.Obj
		}
		if object, ok := current.(metav1.Object); ok && w.ctx.Err() == nil && w.Owns(object) {
			previous, _ := old.(metav1.Object)
			handle(Event{Old: previous, Object: object, Gone: gone})
		}
	}
	registration, err := informer.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { deliver(nil, object, false) },
		UpdateFunc: func(old, object any) { deliver(old, object, false) },
		DeleteFunc: func(object any) { deliver(object, object, true) },
	})
	if err != nil {
		return nil, err
	}
	w.OnClose(func() { _ = informer.Informer().RemoveEventHandler(registration) })
	return informer.Lister(), nil
}

// Scaled turns a recorded delay into this world's.
func (w *World) Scaled(recorded time.Duration) time.Duration {
	return time.Duration(float64(recorded) * w.Scale)
}

// Sleep waits out a recorded delay, or returns the context's error.
func (w *World) Sleep(ctx context.Context, recorded time.Duration) error {
	select {
	case <-time.After(w.Scaled(recorded)):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Remaining returns what is left of a recorded delay that began with the first
// call under this key, or zero. A reconciler returns it to be called again.
func (w *World) Remaining(key string, recorded time.Duration) time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, ok := w.timers[key]; !ok {
		w.timers[key] = time.Now()
	}
	return max(0, w.Scaled(recorded)-time.Since(w.timers[key]))
}
