package kube

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
)

// Scans lets concurrent steps share live reads. Before Kubernetes 1.31, or with an old
// etcd, a list by label decodes the whole namespace, so hundreds of aborts that each made
// their own would keep the API server busy for minutes.
//
// A step only ever gets a list that began after it asked, so its reads are as live, and
// as ordered, as if it had made them. The zero value is ready for use.
type Scans struct {
	mu            sync.Mutex
	running, next map[scanKey]*scan
}

// scanKey tells apart the lists that cannot be one. Those by different values of one
// label can, so their filter has no value.
type scanKey struct {
	client    *Client
	gvr       schema.GroupVersionResource
	namespace string
	filter    Filter
}

type scan struct {
	filters []Filter
	done    chan struct{}
	found   []metav1.Object
	err     error
}

// mostFilters keeps a selector within what proxies allow of a URL.
const mostFilters = 100

type (
	sharingKey struct{}
	sharing    struct {
		scans *Scans
		aside func(wait func())
	}
)

// Sharing returns a context whose live reads are shared. While a step waits for
// others, it does so inside aside. So hold no lock across a read that has no deadline.
func Sharing(ctx context.Context, scans *Scans, aside func(wait func())) context.Context {
	return context.WithValue(ctx, sharingKey{}, sharing{scans, aside})
}

// share returns at least the objects that pass the filters, which have one Field. They
// must not be modified.
func share(ctx context.Context, key scanKey, filters []Filter, list func([]Filter) ([]metav1.Object, error)) ([]metav1.Object, error) {
	with, shared := ctx.Value(sharingKey{}).(sharing)
	// A confirmation has no time to wait, and one tenant's bad label must fail nobody else.
	_, hurried := ctx.Deadline()
	if !shared || hurried || slices.ContainsFunc(filters, func(f Filter) bool { return len(validation.IsValidLabelValue(f.Value)) > 0 }) {
		return list(filters)
	}
	if key.filter = filters[0]; key.filter.Field.kind == byLabel {
		key.filter.Value = ""
	}
	own, before, leads := with.scans.join(key, filters)
	switch {
	case own == nil:
		return list(filters)
	case leads:
		// Going to the back of the line lets all the steps in it join. That pays only for a list.
		if before != nil || key.filter.Field != Name {
			with.aside(func() { before.ends(ctx, patience) })
		}
		with.scans.run(key, own, list)
	default:
		var ended bool
		with.aside(func() { ended = own.ends(ctx, 3*patience) })
		// The leader's request has stalled, or its context has ended.
		if !ended || errors.Is(own.err, context.Canceled) {
			return list(filters)
		}
	}
	return own.found, own.err
}

// patience is how long one list may hold up the next.
const patience = 5 * time.Second

func (s *scan) ends(ctx context.Context, within time.Duration) bool {
	if s == nil {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	select {
	case <-s.done:
		return true
	case <-ctx.Done():
		return false
	}
}

// join adds the filters to the next list, and returns nil if that is full. The first to
// join leads it, and makes it once the one before has ended.
func (s *Scans) join(key scanKey, filters []Filter) (own, before *scan, leads bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next, s.running = map[scanKey]*scan{}, map[scanKey]*scan{}
	}
	own = s.next[key]
	if leads = own == nil; leads {
		own = &scan{done: make(chan struct{})}
		s.next[key] = own
	} else if len(own.filters)+len(filters) > mostFilters {
		return nil, nil, false
	}
	for _, filter := range filters {
		if !slices.Contains(own.filters, filter) {
			own.filters = append(own.filters, filter)
		}
	}
	return own, s.running[key], leads
}

func (s *Scans) run(key scanKey, own *scan, list func([]Filter) ([]metav1.Object, error)) {
	s.mu.Lock()
	delete(s.next, key)
	s.running[key] = own
	s.mu.Unlock()

	own.found, own.err = list(own.filters)

	s.mu.Lock()
	if s.running[key] == own {
		delete(s.running, key)
	}
	s.mu.Unlock()
	close(own.done)
}
