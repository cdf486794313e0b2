package view

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// Reader is the kube.Source of one key's steps. It reads a mirror that is running, or
// else the host's cache, or else starts a mirror.
type Reader struct {
	// Patient has every read wait for a mirror that is being filled, and none go live meanwhile.
	Patient bool

	client *kube.Client
	// view is nil outside a Run.
	view      *View
	namespace string
	wake      func(readers int)
	borrowed  atomic.Bool

	mu   sync.Mutex
	read map[reading]struct{}
}

type reading struct {
	*mirror
	query
}

// Lent returns a Reader of the host's caches alone.
func Lent(client *kube.Client) *Reader { return &Reader{client: client} }

// Reader returns one for a workflow that is limited to the namespace, unless that is
// empty. A change to what it has read calls wake, with the number of Readers that the
// change wakes. Reads of a whole namespace or resource wake nobody.
func (v *View) Reader(client *kube.Client, namespace string, wake func(readers int)) *Reader {
	return &Reader{client: client, view: v, namespace: namespace, wake: wake, read: map[reading]struct{}{}}
}

// Find implements kube.Source.
func (r *Reader) Find(ctx context.Context, kind kube.Kind, namespace string, filter kube.Filter) ([]metav1.Object, bool, error) {
	if ctx.Err() != nil {
		return nil, true, context.Cause(ctx)
	}
	q, lent := query{namespace, filter}, r.client.Caches[kind.GVR.GroupResource()]
	if r.view != nil && kind.Mirror != 0 {
		if kind.Mirror == kube.Everywhere && r.namespace == "" {
			namespace = ""
		}
		if m := r.view.mirror(kind, namespace, lent == nil); m != nil {
			if filter != kube.All {
				r.remember(reading{m, q})
			}
			return m.find(ctx, q, r.Patient)
		}
	}
	if lent == nil {
		return nil, false, nil
	}
	r.borrowed.Store(true)
	found, err := search(lent, q)
	return found, true, err
}

func search(cache belay.Cache, q query) (found []metav1.Object, err error) {
	items := make([]any, 1)
	if q.filter.Field != kube.Name {
		items = cache.List()
	} else if items[0], _, err = cache.GetByKey(strings.TrimPrefix(q.namespace+"/"+q.filter.Value, "/")); err != nil {
		return nil, err
	}
	for _, item := range items {
		if obj, ok := item.(metav1.Object); ok && (q.namespace == "" || obj.GetNamespace() == q.namespace) && q.filter.Passes(obj) {
			found = append(found, obj)
		}
	}
	return found, nil
}

// Borrowed reports whether a host's cache has answered, whose changes wake nobody.
func (r *Reader) Borrowed() bool { return r.borrowed.Load() }

func (r *Reader) remember(what reading) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.read[what] = struct{}{}
	what.remember(what.query, r)
}

// Close ends the calls to wake.
func (r *Reader) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for what := range r.read {
		what.forget(what.query, r)
	}
}
