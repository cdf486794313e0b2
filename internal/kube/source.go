package kube

import (
	"context"
	"errors"
	"reflect"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Source answers reads from memory. What it shows may be stale, and keeps no order
// across resources, so it may tell a step to wait and never to destroy or to conclude.
type Source interface {
	// Find returns the objects that pass the filter, which must not be modified. It
	// returns false if the read has to be live.
	Find(ctx context.Context, kind Kind, namespace string, filter Filter) (found []metav1.Object, known bool, err error)
}

// Kind is a Resource without its type.
type Kind struct {
	GVR    schema.GroupVersionResource
	Mirror Scope
	// Type and Lean tell the ways of reading one resource apart.
	Type reflect.Type
	Lean bool
	// Trim returns as little of an object as the Resource reads.
	Trim func(metav1.Object) metav1.Object
}

// Scope is how much of a resource may be kept in memory.
type Scope int

// The scopes. With none, as for Secrets, every read is live.
const (
	// Everywhere is all namespaces, unless the workflow is limited to one.
	Everywhere Scope = iota + 1
	// OneNamespace is just the namespace that is read, such as Longhorn's.
	OneNamespace
)

type (
	cachedKey struct{}
	cached    struct {
		source Source
		end    context.CancelCauseFunc
	}
)

// Cached returns a context whose reads come from the source, and whose writes end it.
func Cached(ctx context.Context, source Source) (context.Context, context.CancelFunc) {
	ctx, end := context.WithCancelCause(ctx)
	return context.WithValue(ctx, cachedKey{}, cached{source, end}), func() { end(nil) }
}

// WithSource is Cached for a few reads, whose context a write does not end.
func WithSource(ctx context.Context, source Source) context.Context {
	return context.WithValue(ctx, cachedKey{}, cached{source, func(error) {}})
}

// Live returns a context whose reads go to the API server.
func Live(ctx context.Context) context.Context { return context.WithValue(ctx, cachedKey{}, nil) }

// IsCached reports whether the context came from Cached.
func IsCached(ctx context.Context) bool { return ctx.Value(cachedKey{}) != nil }

var errNotLive = errors.New("a cached read cannot justify a write")

// NeedLive guards what only live reads may decide. It ends a context that came from
// Cached, so that nothing more is done with what that showed, and returns an error.
func NeedLive(ctx context.Context) error {
	c, ok := ctx.Value(cachedKey{}).(cached)
	if !ok {
		return nil
	}
	c.end(errNotLive)
	return errNotLive
}

// freshness is the longest that a live read may justify a write.
const freshness = 10 * time.Second

// Fresh returns the context for a live read and the write that it justifies.
// Kubernetes has no transaction across objects, so the gap between the two is
// bounded instead: a process that stalls in it writes nothing.
func Fresh(ctx context.Context) (context.Context, context.CancelFunc) { return FreshAfter(ctx, 0) }

// FreshAfter is Fresh for reads that have just taken that long, and would otherwise never
// fit on a slow API server. Even so the limit is at most a minute.
func FreshAfter(ctx context.Context, reading time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, min(freshness+2*max(reading, 0), time.Minute))
}
