// Package kube reads objects into typed views through the dynamic client, and
// makes the guarded writes that the safety rules ask for.
package kube

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime"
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

// Logger returns the context's logger, or else the host's.
func (c *Client) Logger(ctx context.Context) logr.Logger {
	if log, err := logr.FromContext(ctx); err == nil {
		return log
	}
	return c.Log
}

// Event leaves one on the object, if the host has a recorder.
func (c *Client) Event(object runtime.Object, eventType, reason, message string) {
	if c.Events != nil {
		c.Events.Event(object, eventType, reason, message)
	}
}
