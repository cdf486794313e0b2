package explain

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/belay-k8s/belay/internal/retry"
	"github.com/belay-k8s/belay/internal/telemetry"
)

const (
	// A monitor rests for restFactor times as long as it read, so that its load on the
	// API server does not grow with the cluster, and for at least shortestRest.
	restFactor   = 20
	shortestRest = 30 * time.Second
	longestRead  = 5 * time.Minute
	// firstScrape is just under Prometheus' default timeout.
	firstScrape = 8 * time.Second
)

// Monitor publishes the [Status] of a namespace, or of the cluster, as gauges of the
// host's MeterProvider. It does no I/O: call run once, which keeps them fresh until its
// context ends. They rest on the cluster alone, so they are right after a restart, and
// a collection waits a few seconds for the first read.
func (e *Explainer) Monitor(namespace string) (run func(context.Context) error, err error) {
	m := &monitor{Explainer: e, namespace: namespace, tried: make(chan struct{})}
	m.last.Store(&reading{at: e.client.Clock.Now()})
	gauges, err := telemetry.Gauges(e.client.Host, m.collect)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) error {
		m.run(ctx)
		return gauges.Unregister()
	}, nil
}

type monitor struct {
	*Explainer
	namespace string
	// tried is closed once the first read has ended.
	tried chan struct{}
	last  atomic.Pointer[reading]
}

type reading struct {
	// status is nil until a read has succeeded. at is by the host's clock.
	status *Status
	at     time.Time
}

func (m *monitor) run(ctx context.Context) {
	clock, tried := m.client.Clock, sync.OnceFunc(func() { close(m.tried) })
	for {
		started, rest := clock.Now(), shortestRest
		bounded, cancel := context.WithTimeout(ctx, longestRead)
		status, err := m.Status(bounded, m.namespace)
		cancel()
		if err == nil {
			m.last.Store(&reading{status, started})
			rest = max(rest, restFactor*clock.Since(started))
		} else if ctx.Err() == nil {
			m.client.Logger(ctx).Error(err, "Cannot read the cluster's status")
		}
		if tried(); !retry.Sleep(ctx, clock, min(rest, 2*longestRead)) {
			return
		}
	}
}

func (m *monitor) collect(ctx context.Context) telemetry.Reading {
	ctx, cancel := context.WithTimeout(ctx, firstScrape)
	defer cancel()
	select {
	case <-m.tried:
	case <-ctx.Done():
	}
	last := m.last.Load()
	r := telemetry.Reading{Age: m.client.Clock.Since(last.at), Known: last.status != nil, Blockers: map[telemetry.Blocked]int{}}
	if status := last.status; r.Known {
		r.Hidden, r.OpenTokens, r.NodesWithoutFencer = len(status.Hidden), status.OpenTokens, status.NodesWithoutFencer
		for _, f := range status.Findings {
			r.Blockers[telemetry.Blocked{Reason: f.Reason, Severity: f.Severity}]++
			r.Oldest = max(r.Oldest, f.age(status.Time.Add(r.Age)))
		}
	}
	return r
}
