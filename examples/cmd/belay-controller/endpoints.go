package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	sdk "go.opentelemetry.io/otel/sdk/metric"
)

// endpoints are the HTTP handlers by address. Health and metrics may share one.
type endpoints map[string]*http.ServeMux

func (e endpoints) at(address string) *http.ServeMux {
	if e[address] == nil {
		e[address] = http.NewServeMux()
	}
	return e[address]
}

func (e endpoints) addHealth(address string, ready *atomic.Bool) {
	if address == "" {
		return
	}
	e.at(address).HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	e.at(address).HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !ready.Load() {
			http.Error(w, "the tokens have not been read yet", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
}

// addMetrics returns the provider whose instruments it serves.
func (e endpoints) addMetrics(address string) (metric.MeterProvider, error) {
	if address == "" {
		return noop.NewMeterProvider(), nil
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo())
	if err != nil {
		return nil, err
	}
	e.at(address).Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return sdk.NewMeterProvider(sdk.WithReader(reader)), nil
}

func (e endpoints) tasks() []task {
	var tasks []task
	for address, handler := range e {
		tasks = append(tasks, func(ctx context.Context) error { return serve(ctx, address, handler) })
	}
	return tasks
}

func serve(ctx context.Context, address string, handler http.Handler) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("serve on %q: %w", address, err)
	}
	logr.FromContextOrDiscard(ctx).Info("Serving", "address", listener.Addr().String())
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
