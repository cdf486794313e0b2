package migration

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/testsupport/sim"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// simulated is a Controller and a token manager, as the simulation runs them. One
// schedule in sixteen calls the exported steps, as do those whose caches lag. The rest take quickStep.
func simulated(env sim.Environment) func(context.Context, sim.Look) error {
	c, err := simulatedController(env)
	if err != nil {
		panic(err)
	}
	return func(ctx context.Context, look sim.Look) (err error) {
		key := types.NamespacedName{Namespace: sim.Namespace, Name: look.Name}
		switch {
		case look.Sweep:
			err = c.sweepHolds(ctx)
		case env.Setup.Variant >= 16 && !env.Setup.Lagging:
			err = quickStep(ctx, c, look, func(*pass) {})
		case look.Abort:
			_, err = c.Abort(ctx, key, "by a caller")
		case look.ViaVMI:
			_, err = c.StepVMI(ctx, types.NamespacedName{Namespace: sim.Namespace, Name: sim.VM})
		default:
			_, err = c.Step(ctx, key)
		}
		return err
	}
}

// simulatedController plays every role, unless there is a process for each.
func simulatedController(env sim.Environment) (*Controller, error) {
	tokens, err := cancellation.NewManager(env.Host, cancellation.Options{Leases: env.Leases})
	if err != nil {
		return nil, err
	}
	opts := Options{Evidence: env.Evidence, MigrationTimeout: 800 * time.Second, NodeDownTimeout: 300 * time.Second, Strict: env.Setup.Variant%8 == 0}
	if env.Setup.Processes == 3 {
		opts.Roles = [][]Role{{Owner}, {Compute}, {Storage}}[env.Index]
	}
	return New(env.Host, tokens, opts)
}

// quickStep is pass.advance, but takes what it observes from the model's typed
// objects, which costs a fraction of decoding them. Those reads are live too.
func quickStep(ctx context.Context, c *Controller, look sim.Look, tamper func(*pass)) error {
	if _, finished := c.finished.Get(look.UID); finished && !hasToken(ctx, c, look.UID) {
		return nil
	}
	current, err := kubevirt.Migrations.Get(engine.Peek(ctx, c.client), c.client, sim.Namespace, look.Name)
	if err != nil {
		return err
	}
	p := c.newPass(subject(sim.Namespace, look.Name, look.UID), current)
	if look.ViaVMI {
		p.vmiName = sim.VM
	}
	if look.Abort {
		p.abort = owner.Cancel(cancellation.CauseRequested, "by a caller")
	}
	if err := p.owner().Read(ctx); err != nil {
		return err
	}
	undecided := p.token.State == "" || p.token.State == cancellation.Active
	if p.token.Settled() || undecided && !p.plays(Owner) && !look.Abort {
		return nil
	}
	reads := engine.Peek(ctx, c.client)
	if err := p.observe(reads); err != nil {
		return err
	}
	tamper(p)
	if p.facts.target == "" {
		reads = ctx // The search for an unknown target shares its live lists.
	}
	if p.token.State == "" && p.over() {
		if left, err := p.leftAnything(ctx); !left || err != nil {
			return err
		}
	}
	if undecided {
		if err := p.own(ctx); err != nil || p.token.State == cancellation.Active {
			return err
		}
	}
	plan, err := p.plan(reads)
	if err != nil {
		return err
	}
	return p.carryOut(ctx, plan)
}

func hasToken(ctx context.Context, c *Controller, uid types.UID) bool {
	_, err := c.tokens.Get(ctx, uid)
	return !errors.Is(err, cancellation.ErrNotFound)
}
