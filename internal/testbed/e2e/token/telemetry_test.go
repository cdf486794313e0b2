package token_test

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
)

type eventLog struct {
	mu     sync.Mutex
	events []string
}

func (l *eventLog) Event(object runtime.Object, eventType, reason, _ string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.events = append(l.events, fmt.Sprint(object.(*corev1.ObjectReference).Name, " ", eventType, " ", reason))
}

func TestTelemetryFollowsACancel(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	client, spans, reader, events := c.Client("tokens"), tracetest.NewSpanRecorder(), sdkmetric.NewManualReader(), &eventLog{}
	tracers, meters := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)), sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	host := func(name string) belay.Host {
		host := client.Host()
		host.Name, host.TracerProvider, host.MeterProvider, host.Events = name, tracers, meters, events
		return host
	}
	cli, worker := c.manager(host("cli"), cancellation.Options{}), c.running(host("worker"), cancellation.Options{})
	ctx := c.Context()
	c.ok(cli.Open(ctx, cancellation.Spec{Subject: subject("drain")}))
	c.ok(cli.Open(ctx, cancellation.Spec{Subject: subject("child"), Parent: "drain"}))
	joined := c.join(worker, "child", "compute", 0)

	traced, root := tracers.Tracer("test").Start(ctx, "abort")
	c.ok(cli.Cancel(traced, "drain", cancellation.CauseRequested, "maintenance"))
	c.Until("the child's context to end", func() bool { return joined.Err() != nil })
	cleanup, done := joined.Cleanup(testbed.Patience)
	for wait := range 2 {
		blocker := belay.Blocker{Reason: belay.ReasonPodRunning, Object: belay.Ref{Kind: "Pod", Name: "secret-name"}, Message: fmt.Sprint(time.Duration(wait))}
		c.ok(worker.Update(cleanup, "child", cancellation.Change{Report: &cancellation.Report{Participant: cancellation.Participant{Name: "compute"}, Blockers: []belay.Blocker{blocker}}}))
	}
	c.Must(joined.ReportStopped(cleanup))
	done()
	c.ok(cli.Settle(ctx, "child", cancellation.Aborted, ""))
	c.ok(cli.Settle(ctx, "child", cancellation.Aborted, ""))

	c.Eventually("one trace of everything", func() error {
		var got []string
		for _, span := range spans.Ended() {
			set := attribute.NewSet(span.Attributes()...)
			by, _ := set.Value("belay.host")
			got = append(got, fmt.Sprint(by.AsString(), " ", span.Name(), " ", span.SpanContext().TraceID() == root.SpanContext().TraceID()))
		}
		return differ(got, "cli belay.cancel true", "worker belay.observe true", "worker belay.cancel true", "worker belay.observe true",
			"worker belay.cleanup true", "worker belay.stopped true", "cli belay.settle true")
	})
	c.Eventually("an Event for each transition", func() error {
		events.mu.Lock()
		defer events.mu.Unlock()
		return differ(events.events, "job-drain Normal TokenOpened", "job-child Normal TokenOpened", "job-drain Warning TokenCancelled",
			"job-child Warning TokenCancelled", "job-child Warning TokenBlocked", "job-child Normal TokenSettled")
	})
	c.Eventually("the metrics", func() error {
		var collected metricdata.ResourceMetrics
		c.Must(reader.Collect(ctx, &collected))
		return differ(series(collected),
			"belay.token.verdicts{belay.cause=Requested,belay.state=Cancelled} 1",
			"belay.token.verdicts{belay.cause=ParentCancelled,belay.state=Cancelled} 1",
			"belay.token.propagation.duration{belay.cause=Requested} 1",
			"belay.token.propagation.duration{belay.cause=ParentCancelled} 1",
			"belay.token.blockers{belay.reason=PodRunning} 1",
			"belay.token.outcomes{belay.outcome=Aborted} 1",
			"belay.token.settle.duration{belay.outcome=Aborted} 1")
	})
}

// series lists each counter's value and each histogram's count.
func series(collected metricdata.ResourceMetrics) []string {
	lines := map[string]bool{}
	add := func(name string, set attribute.Set, value any) {
		lines[fmt.Sprintf("%s{%s} %d", name, set.Encoded(attribute.DefaultEncoder()), value)] = true
	}
	for _, scope := range collected.ScopeMetrics {
		for _, metric := range scope.Metrics {
			switch data := metric.Data.(type) {
			case metricdata.Sum[int64]:
				for _, point := range data.DataPoints {
					add(metric.Name, point.Attributes, point.Value)
				}
			case metricdata.Histogram[float64]:
				for _, point := range data.DataPoints {
					add(metric.Name, point.Attributes, point.Count)
				}
			}
		}
	}
	return slices.Collect(maps.Keys(lines))
}

// differ compares in any order.
func differ(got []string, want ...string) error {
	if diff := cmp.Diff(slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got))); diff != "" {
		return fmt.Errorf("-want +got:\n%s", diff)
	}
	return nil
}
