package belay

import (
	"github.com/go-logr/logr"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/utils/clock"
)

// Host is what the embedding controller lends to belay. Only Client is
// required.
type Host struct {
	// Client makes every request. Workflows that run with the same Client share
	// their watches. Lift client-go's default limit of five requests a second:
	// an abort takes several dozen.
	Client dynamic.Interface

	// Name is the field manager of every write, and the "who" of a cancel.
	// The default is "belay".
	Name string

	// LonghornNamespace is where Longhorn runs, for every workflow. The default
	// is "longhorn-system".
	LonghornNamespace string

	// Log is used when the context of a call carries no logr.Logger. The
	// zero value discards.
	Log logr.Logger

	// Events, if set, receives an Event at each transition. client-go's
	// record.EventRecorder fits.
	Events interface {
		Event(object runtime.Object, eventType, reason, message string)
	}

	// Caches are informer stores that the host already fills, by resource.
	// They spare requests while a step only waits, and spare a Run its own copy.
	// Whatever destroys or concludes anything is decided on live reads. Each
	// must be synced and hold whole objects.
	Caches map[schema.GroupResource]Cache

	// Clock defaults to the real one. Only its intervals matter: times that
	// are stored come from the API server.
	Clock clock.WithTickerAndDelayedExecution

	// TracerProvider and MeterProvider default to OpenTelemetry's globals.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// Cache is the part of client-go's cache.Store that belay uses. Its objects may
// be typed or unstructured, and are never modified.
type Cache interface {
	GetByKey(key string) (item any, exists bool, err error)
	List() []any
}
