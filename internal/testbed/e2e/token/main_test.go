// Package token_test tests tokens and locks on a real API server. Each manager has
// a client of its own and shares no memory with the others, as in another process.
package token_test

import (
	"context"
	"errors"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testsupport/tokencontract"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

func TestContract(t *testing.T) {
	t.Parallel()
	contract(t, func(c cell, world *tokencontract.World) { world.Host = c.Host("tokens") })
}

func TestContractWithATypedClient(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	contract(t, func(c cell, world *tokencontract.World) {
		config := c.Config("tokens")
		config.AcceptContentTypes = runtime.ContentTypeProtobuf
		world.Client = coordinationclient.NewForConfigOrDie(config).Leases(c.TokenNamespace)
	})
}

func contract(t *testing.T, connect func(cell, *tokencontract.World)) {
	newWorld := func(t *testing.T) tokencontract.World {
		c := newCell(t)
		world := tokencontract.World{Namespace: c.TokenNamespace, Leases: c.Kube.CoordinationV1().Leases(c.TokenNamespace)}
		connect(c, &world)
		return world
	}
	tokencontract.Tokens(t, newWorld)
	tokencontract.Leases(t, newWorld)
}

// cell is a testbed cell without nodes, with shorthands.
type cell struct {
	*testbed.Cell
	t *testing.T
}

func newCell(t *testing.T) cell { return cell{testbed.NewCell(t, testbed.CellOptions{Nodes: -1}), t} }

func (c cell) manager(host belay.Host, opts cancellation.Options) *cancellation.Manager {
	c.t.Helper()
	if opts.Namespace == "" {
		opts.Namespace = c.TokenNamespace
	}
	m, err := cancellation.NewManager(host, opts)
	c.Must(err)
	return m
}

// start runs the manager until the test ends, or stop is called.
func (c cell) start(m *cancellation.Manager) (stop func()) {
	ctx, cancel := context.WithCancel(c.Context())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if err := m.Run(ctx); err != nil {
			c.t.Errorf("Run: %v", err)
		}
	}()
	stop = func() {
		cancel()
		<-stopped
	}
	c.t.Cleanup(stop)
	return stop
}

func (c cell) running(host belay.Host, opts cancellation.Options) *cancellation.Manager {
	c.t.Helper()
	m := c.manager(host, opts)
	c.start(m)
	c.Must(m.WaitForSync(c.Context()))
	return m
}

func (c cell) ok(token cancellation.Token, err error) cancellation.Token {
	c.t.Helper()
	c.Must(err)
	return token
}

func (c cell) join(m *cancellation.Manager, uid types.UID, name string, stage int) *cancellation.Context {
	c.t.Helper()
	joined, err := m.Join(c.Context(), uid, cancellation.Participant{Name: name, Stage: stage})
	c.Must(err)
	return joined
}

func (c cell) awaitEnd(ctx context.Context) cancellation.Cause {
	c.t.Helper()
	c.Until("the context to end", func() bool { return ctx.Err() != nil })
	var cause cancellation.Cause
	if !errors.As(context.Cause(ctx), &cause) {
		c.t.Fatalf("the context ended with %v", context.Cause(ctx))
	}
	return cause
}

func subject(uid types.UID) cancellation.Subject {
	return cancellation.Subject{APIVersion: "batch/v1", Kind: "Job", Namespace: "default", Name: "job-" + string(uid), UID: uid}
}

func leaseName(uid types.UID) string { return "harvester-cancellation-" + string(uid) }
