package view

import (
	"context"
	"slices"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/belay-k8s/belay/internal/kube"
)

// mirror is the copy of one scope. Unlike an informer it knows whether its watch is
// sound, and answers only then.
type mirror struct {
	kind kube.Kind
	// tried is closed once the first attempt to fill it has ended.
	tried chan struct{}

	mu      sync.Mutex
	objects map[types.NamespacedName]metav1.Object
	sound   bool
	failure error
	// indexes are built when a field is first asked for.
	indexes  map[kube.Field]map[string][]types.NamespacedName
	readers  map[query]sets.Set[*Reader]
	watchers sets.Set[*func(metav1.Object)]
}

// query is a read, whose namespace is empty for all.
type query struct {
	namespace string
	filter    kube.Filter
}

func newMirror(kind kube.Kind) *mirror {
	return &mirror{
		kind: kind, tried: make(chan struct{}), objects: map[types.NamespacedName]metav1.Object{},
		indexes: map[kube.Field]map[string][]types.NamespacedName{}, readers: map[query]sets.Set[*Reader]{},
		watchers: sets.New[*func(metav1.Object)](),
	}
}

func (m *mirror) find(ctx context.Context, q query, patient bool) (found []metav1.Object, known bool, err error) {
	// A read of everything costs as much as the list that is under way.
	if _, narrows := q.filter.Selector(m.kind.GVR.Resource); patient || !narrows {
		select {
		case <-m.tried:
		case <-ctx.Done():
			return nil, true, ctx.Err()
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	keep := func(obj metav1.Object) {
		if obj != nil && (q.namespace == "" || obj.GetNamespace() == q.namespace) {
			found = append(found, obj)
		}
	}
	switch {
	case apierrors.IsNotFound(m.failure):
		return nil, true, kube.ErrNotServed
	case !m.sound:
		return nil, false, nil
	case q.filter.Field == kube.Name:
		keep(m.objects[types.NamespacedName{Namespace: q.namespace, Name: q.filter.Value}])
	case q.filter == kube.All:
		for _, obj := range m.objects {
			keep(obj)
		}
	default:
		for _, key := range m.index(q.filter.Field)[q.filter.Value] {
			keep(m.objects[key])
		}
	}
	return found, true, nil
}

func (m *mirror) index(field kube.Field) map[string][]types.NamespacedName {
	if m.indexes[field] == nil {
		m.indexes[field] = map[string][]types.NamespacedName{}
		for key, obj := range m.objects {
			m.reindex(field, key, nil, field.Of(obj))
		}
	}
	return m.indexes[field]
}

func (m *mirror) reindex(field kube.Field, key types.NamespacedName, from, to []string) {
	if slices.Equal(from, to) {
		return
	}
	index := m.indexes[field]
	for _, value := range from {
		if index[value] = slices.DeleteFunc(index[value], func(other types.NamespacedName) bool { return other == key }); len(index[value]) == 0 {
			delete(index, value)
		}
	}
	for value := range sets.New(to...) {
		index[value] = append(index[value], key)
	}
}

// put records a change, and tells whoever watches or has read the object.
func (m *mirror) put(obj metav1.Object, gone bool) {
	key := kube.Key(obj)
	old, now := m.objects[key], obj
	if m.objects[key] = obj; gone {
		delete(m.objects, key)
		now = nil
	}
	m.wake(key.Namespace, kube.Name, []string{key.Name})
	for field := range m.indexes {
		from, to := valuesOf(field, old), valuesOf(field, now)
		m.reindex(field, key, from, to)
		m.wake(key.Namespace, field, slices.Concat(from, to))
	}
	for seen := range m.watchers {
		(*seen)(obj)
	}
}

func valuesOf(field kube.Field, obj metav1.Object) []string {
	if obj == nil {
		return nil
	}
	return field.Of(obj)
}

func (m *mirror) wake(namespace string, field kube.Field, values []string) {
	for _, value := range values {
		for _, in := range []string{namespace, ""} {
			readers := m.readers[query{in, kube.Filter{Field: field, Value: value}}]
			for reader := range readers {
				reader.wake(len(readers))
			}
		}
	}
}

// remember has a change to what the query returns wake the reader, until forget.
func (m *mirror) remember(q query, reader *Reader) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.readers[q] == nil {
		m.readers[q] = sets.New[*Reader]()
	}
	m.readers[q].Insert(reader)
	if q.filter.Field != kube.Name {
		m.index(q.filter.Field)
	}
}

func (m *mirror) forget(q query, reader *Reader) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.readers[q].Delete(reader).Len() == 0 {
		delete(m.readers, q)
	}
}

func (m *mirror) watch(seen func(metav1.Object)) (stop func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.watchers.Insert(&seen)
	for _, obj := range m.objects {
		seen(obj)
	}
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.watchers.Delete(&seen)
	}
}
