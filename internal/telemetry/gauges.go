package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/belay-k8s/belay"
)

// Severity is an attribute of the gauge of blockers.
const Severity = attribute.Key("belay.severity")

// Reading is the cluster's state, as the gauges show it.
type Reading struct {
	// Age is how long ago it was read or, until Known, how long the first read has taken.
	Age   time.Duration
	Known bool

	Blockers map[Blocked]int
	Oldest   time.Duration
	Hidden   int
	// These are nil if they could not be read.
	OpenTokens, NodesWithoutFencer *int
}

// Blocked is what blockers are counted by.
type Blocked struct {
	Reason   belay.Reason
	Severity string
}

// Gauges has each collection call read, until it is unregistered. What is not known has
// no series, so that it never looks like zero.
func Gauges(host belay.Host, read func(context.Context) Reading) (metric.Registration, error) {
	meter := meterOf(host)
	var failures []error
	var all []metric.Observable
	gauge := func(name, unit, description string) metric.Int64ObservableGauge {
		made, err := meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
		all, failures = append(all, made), append(failures, err)
		return made
	}
	age := gauge("belay.status.age", "s", "Time since the other gauges were read from the cluster.")
	hidden := gauge("belay.status.hidden", "{resource}", "Resources that could not be read, for want of rights.")
	blockers := gauge("belay.blockers", "{blocker}", "Causes that hold something up.")
	oldest := gauge("belay.blockers.oldest.age", "s", "How long the oldest of them has lasted, or 0.")
	tokens := gauge("belay.tokens.open", "{token}", "Tokens that have no outcome.")
	nodes := gauge("belay.nodes.without_fencer", "{node}", "Ready nodes that no trusted fencer has read as on during this boot.")
	if err := errors.Join(failures...); err != nil {
		return nil, err
	}
	return meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		r := read(ctx)
		if o.ObserveInt64(age, int64(r.Age.Seconds())); !r.Known {
			return nil
		}
		o.ObserveInt64(hidden, int64(r.Hidden))
		o.ObserveInt64(oldest, int64(r.Oldest.Seconds()))
		for by, count := range r.Blockers {
			o.ObserveInt64(blockers, int64(count), metric.WithAttributes(Reason.String(string(by.Reason)), Severity.String(by.Severity)))
		}
		if r.OpenTokens != nil {
			o.ObserveInt64(tokens, int64(*r.OpenTokens))
		}
		if r.NodesWithoutFencer != nil {
			o.ObserveInt64(nodes, int64(*r.NodesWithoutFencer))
		}
		return nil
	}, all...)
}
