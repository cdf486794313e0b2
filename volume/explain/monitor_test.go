package explain_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync/atomic"
	"testing"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	clienttesting "k8s.io/client-go/testing"
	testclock "k8s.io/utils/clock/testing"

	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

// scraper stands in for OpenTelemetry's SDK, which the library does not depend on.
type scraper struct {
	noop.Meter
	noop.Observer
	collect metric.Callback
	values  map[string]int64
}

type provider struct {
	noop.MeterProvider
	*scraper
}

type gauge struct {
	noop.Int64ObservableGauge
	name string
}

func (p provider) Meter(string, ...metric.MeterOption) metric.Meter { return p.scraper }

func (*scraper) Int64ObservableGauge(name string, _ ...metric.Int64ObservableGaugeOption) (metric.Int64ObservableGauge, error) {
	return gauge{name: name}, nil
}

func (s *scraper) RegisterCallback(collect metric.Callback, _ ...metric.Observable) (metric.Registration, error) {
	s.collect = collect
	return noop.Registration{}, nil
}

func (s *scraper) ObserveInt64(g metric.Int64Observable, value int64, with ...metric.ObserveOption) {
	name, attributes := g.(gauge).name, metric.NewObserveConfig(with).Attributes()
	for _, a := range attributes.ToSlice() {
		name += fmt.Sprint(" ", a.Value.Emit())
	}
	s.values[name] = value
}

func (s *scraper) scrape() map[string]int64 {
	s.values = map[string]int64{}
	must(0, s.collect(ctx, s))
	return s.values
}

func TestGaugesAreRightAtOnceAndNeverPassIgnoranceForHealth(t *testing.T) {
	w, meter, clock := newWorld(time.Hour), &scraper{}, testclock.NewFakeClock(now)
	overQuota(w)
	host := w.host()
	host.MeterProvider, host.Clock = provider{scraper: meter}, clock
	var failing atomic.Bool
	host.Client.(vt.Client).PrependReactor("list", "pods", func(clienttesting.Action) (bool, runtime.Object, error) {
		return failing.Load(), nil, errors.New("no answer")
	})
	start := func() (stop func()) {
		run, ended := must(w.explainerFor(host).Monitor("")), make(chan error)
		ctx, cancel := context.WithCancel(ctx)
		go func() { ended <- run(ctx) }()
		return func() { cancel(); must(0, <-ended) }
	}
	expect := func(when string, want map[string]int64) {
		if got := meter.scrape(); !maps.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", when, got, want)
		}
	}
	rests := func() {
		must(0, wait.PollUntilContextTimeout(ctx, time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return clock.HasWaiters(), nil }))
	}

	stop := start()
	want := map[string]int64{
		"belay.blockers OverQuota Stuck": 1, "belay.blockers.oldest.age": 3600, "belay.tokens.open": 0,
		"belay.nodes.without_fencer": 3, "belay.status.age": 0, "belay.status.hidden": 0,
	}
	expect("the first scrape", want)
	rests()
	failing.Store(true)
	clock.Step(time.Minute)
	rests()
	want["belay.blockers.oldest.age"], want["belay.status.age"] = 3660, 60
	expect("after a failed read", want)
	stop()

	defer start()()
	expect("a restart that cannot read", map[string]int64{"belay.status.age": 0})
}
