package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes/scheme"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/examples/internal/version"
	"github.com/belay-k8s/belay/internal/retry"
	"github.com/belay-k8s/belay/lease"
)

func run(ctx context.Context, o options) (err error) {
	var fencers fencingconfig.Config
	if o.fencingConfig != "" {
		if fencers, err = fencingconfig.Load(o.fencingConfig); err != nil {
			return err
		}
	}
	config, err := o.config()
	if err != nil {
		return err
	}
	host, err := newHost(ctx, config)
	if err != nil {
		return err
	}
	if host.Events, err = newRecorder(ctx, config); err != nil {
		return err
	}
	var ready atomic.Bool
	endpoints := endpoints{}
	endpoints.addHealth(o.healthAddress, &ready)
	if host.MeterProvider, err = endpoints.addMetrics(o.metricsAddress); err != nil {
		return err
	}
	w, err := newWorkflows(host, fencers, o)
	if err != nil {
		return err
	}

	err = together(ctx, slices.Concat(endpoints.tasks(), w.everywhere, []task{logPolicies(host, o.tokenNamespace), func(ctx context.Context) error {
		host.Log.V(1).Info("Connecting", "server", config.Host, "tokens", o.tokenNamespace, "evidence", o.evidenceNamespace)
		if err := tryNamespace(ctx, host, w.tokens); err != nil {
			return fmt.Errorf("use namespace %s for tokens: %w", o.tokenNamespace, err)
		}
		if err := w.tokens.WaitForSync(ctx); err != nil {
			return err
		}
		ready.Store(true)
		host.Log.Info("Started", "version", version.String(), "roles", strings.Join(o.roles, ","), "server", config.Host)
		if o.leaderElect && len(w.elected) > 0 {
			return lead(ctx, host, o, w.elected)
		}
		return together(ctx, w.elected)
	}}))
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// tryNamespace outlasts an API server that is busy or slow, since a restart would hold up
// failover for longer each time. One that cannot be reached may be a wrong address.
func tryNamespace(ctx context.Context, host belay.Host, tokens *cancellation.Manager) error {
	for pauses := retry.NewBackoff(clock.RealClock{}); ; {
		// Reading the clock is a dry-run create, so it also finds a missing namespace.
		_, err := tokens.Now(ctx)
		busy := errors.As(err, new(*apierrors.StatusError)) && retry.Transient(err) || errors.Is(err, context.DeadlineExceeded)
		if !busy || ctx.Err() != nil {
			return err
		}
		host.Log.Error(err, "Waiting for the API server")
		if !retry.Sleep(ctx, clock.RealClock{}, pauses.Next(err)) {
			return err
		}
	}
}

func newHost(ctx context.Context, config *rest.Config) (belay.Host, error) {
	client, err := dynamic.NewForConfig(config)
	return belay.Host{Client: client, Name: programName, Log: logr.FromContextOrDiscard(ctx)}, err
}

func newRecorder(ctx context.Context, config *rest.Config) (record.EventRecorder, error) {
	core, err := corev1client.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	broadcaster.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: core.Events("")})
	return broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: programName}), nil
}

// together runs tasks until all have returned. The first to fail stops the rest.
func together(ctx context.Context, tasks []task) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, run := range tasks {
		group.Go(func() error { return run(ctx) })
	}
	return group.Wait()
}

// lead runs tasks whenever this replica is the leader. Losing the lead ends no
// process, since failover must go on, and two leaders would only repeat work.
func lead(ctx context.Context, host belay.Host, o options, tasks []task) error {
	name := leaderLease(o)
	lock, err := lease.NewLock(host, o.tokenNamespace, name, lease.LockOptions{})
	if err != nil {
		return err
	}
	for {
		host.Log.Info("Waiting to lead", "lease", name)
		err := lock.Run(ctx, func(ctx context.Context, _ lease.Grant) error {
			host.Log.Info("Leading")
			return together(ctx, tasks)
		})
		if !errors.Is(err, lease.ErrLost) || ctx.Err() != nil {
			return err
		}
		host.Log.Error(err, "No longer leading")
	}
}

// leaderLease is shared by exactly the replicas that have the same work to do.
func leaderLease(o options) string {
	roles := slices.DeleteFunc(slices.Clone(o.roles), func(role string) bool { return role == roleFailover || role == roleStatus })
	return strings.TrimSuffix(programName+"-"+strings.Join(roles, "-")+"."+o.namespace, ".")
}
