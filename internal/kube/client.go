// Package kube reads objects into typed views through the dynamic client, and
// makes the guarded writes that the safety rules ask for.
package kube

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay"
)

// DefaultLonghornNamespace is where Longhorn is conventionally installed.
const DefaultLonghornNamespace = "longhorn-system"

// Client is a belay.Host with its defaults filled in. Its reads are live unless
// their context came from Cached.
type Client struct{ belay.Host }

// NewClient checks the host and fills in its defaults. It does no I/O.
func NewClient(host belay.Host) (*Client, error) {
	if host.Client == nil {
		return nil, errors.New("belay.Host.Client is nil: set it to dynamic.NewForConfig(config)")
	}
	host = WithDefaults(host)
	if problems := validation.IsDNS1123Label(host.LonghornNamespace); len(problems) > 0 {
		return nil, fmt.Errorf("belay.Host.LonghornNamespace %q: %s", host.LonghornNamespace, strings.Join(problems, "; "))
	}
	return &Client{Host: host}, nil
}

// WithDefaults returns the host with its defaults filled in.
func WithDefaults(host belay.Host) belay.Host {
	if host.Name == "" {
		host.Name = "belay"
	}
	if host.LonghornNamespace == "" {
		host.LonghornNamespace = DefaultLonghornNamespace
	}
	if host.Clock == nil {
		host.Clock = clock.RealClock{}
	}
	return host
}

type cachedKey struct{}

// Cached returns a context whose reads come from the host's caches where it has
// them. What they show may tell a step to wait, never to write: writes under
// this context are refused.
func Cached(ctx context.Context) context.Context { return context.WithValue(ctx, cachedKey{}, true) }

// IsCached reports whether the context came from Cached.
func IsCached(ctx context.Context) bool { return ctx.Value(cachedKey{}) != nil }

// Logger returns the context's logger, or else the host's.
func (c *Client) Logger(ctx context.Context) logr.Logger {
	if log, err := logr.FromContext(ctx); err == nil {
		return log
	}
	return c.Log
}

// freshness is the longest that a live read may justify a write.
const freshness = 10 * time.Second

// Fresh returns the context for a live read and the write that it justifies.
// Kubernetes has no transaction across objects, so the gap between the two is
// bounded instead: a process that stalls in it writes nothing.
func Fresh(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, freshness)
}
