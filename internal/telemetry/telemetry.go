// Package telemetry holds belay's OpenTelemetry instruments, and carries a trace
// from one process to another as text.
package telemetry

import (
	"context"
	"errors"
	"runtime/debug"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/belay-k8s/belay"
)

const scope = "github.com/belay-k8s/belay"

// Attributes. Only spans carry those that name an object or a participant.
const (
	State       = attribute.Key("belay.state")
	Cause       = attribute.Key("belay.cause")
	Outcome     = attribute.Key("belay.outcome")
	Reason      = attribute.Key("belay.reason")
	Subject     = attribute.Key("belay.subject")
	Participant = attribute.Key("belay.participant")
	Host        = attribute.Key("belay.host")
)

// Instruments are the tracer and the metrics of one host.
type Instruments struct {
	trace.Tracer
	verdicts, outcomes, blockers metric.Int64Counter
	propagation, settling        metric.Float64Histogram
}

// New uses the host's providers, or else the global ones.
func New(host belay.Host) (*Instruments, error) {
	tracers, meter := host.TracerProvider, meterOf(host)
	if tracers == nil {
		tracers = otel.GetTracerProvider()
	}
	var failures []error
	counter := func(name, unit, description string) metric.Int64Counter {
		made, err := meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
		failures = append(failures, err)
		return made
	}
	seconds := func(name, description string, bounds ...float64) metric.Float64Histogram {
		made, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description), metric.WithExplicitBucketBoundaries(bounds...))
		failures = append(failures, err)
		return made
	}
	instruments := &Instruments{
		Tracer:      tracers.Tracer(scope, trace.WithInstrumentationVersion(version())),
		verdicts:    counter("belay.token.verdicts", "{token}", "Tokens that this process cancelled or committed."),
		outcomes:    counter("belay.token.outcomes", "{token}", "Tokens that this process settled."),
		blockers:    counter("belay.token.blockers", "{blocker}", "Blockers that this process raised."),
		propagation: seconds("belay.token.propagation.duration", "Time from a cancel to this process learning of it.", 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 15, 60),
		settling:    seconds("belay.token.settle.duration", "Time from a verdict to its verified outcome.", 1, 2, 5, 10, 30, 60, 120, 300, 900, 3600),
	}
	return instruments, errors.Join(failures...)
}

func meterOf(host belay.Host) metric.Meter {
	meters := host.MeterProvider
	if meters == nil {
		meters = otel.GetMeterProvider()
	}
	return meters.Meter(scope, metric.WithInstrumentationVersion(version()))
}

// Decided counts a verdict. The cause is empty for a commit.
func (i *Instruments) Decided(ctx context.Context, state, cause string) {
	i.verdicts.Add(ctx, 1, metric.WithAttributes(State.String(state), Cause.String(cause)))
}

// Propagated records how long a cancel took to get here.
func (i *Instruments) Propagated(ctx context.Context, cause string, took time.Duration) {
	i.propagation.Record(ctx, max(took, 0).Seconds(), metric.WithAttributes(Cause.String(cause)))
}

// Settled counts an outcome, and records how long after the verdict it came.
func (i *Instruments) Settled(ctx context.Context, outcome string, took time.Duration) {
	with := metric.WithAttributes(Outcome.String(outcome))
	i.outcomes.Add(ctx, 1, with)
	i.settling.Record(ctx, max(took, 0).Seconds(), with)
}

// Blocked counts a blocker that was not there before.
func (i *Instruments) Blocked(ctx context.Context, reason belay.Reason) {
	i.blockers.Add(ctx, 1, metric.WithAttributes(Reason.String(string(reason))))
}

// End ends the span, as failed if there is an error.
func End(span trace.Span, err error) {
	if err != nil {
		span.RecordError(err)
		span.SetStatus(codes.Error, err.Error())
	}
	span.End()
}

const traceparent = "traceparent"

// Inject returns the W3C traceparent of the context's span, or "" if it has
// none. The global propagator is not used: by default it carries nothing.
func Inject(ctx context.Context) string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return carrier[traceparent]
}

// Extract returns a context whose spans continue the trace that Inject gave.
// Text that is no traceparent changes nothing.
func Extract(ctx context.Context, text string) context.Context {
	if text == "" {
		return ctx
	}
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{traceparent: text})
}

var version = sync.OnceValue(func() string {
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range build.Deps {
			if module.Path == scope {
				return module.Version
			}
		}
	}
	return "(devel)"
})
