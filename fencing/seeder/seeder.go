// Package seeder fences Harvester's nodes through their seeder Inventory.
//
// Seeder gives no fresh reading of the power: status.machinePowerState is minutes
// old and undated. So a node reads as off only after a shutdown that belay asked
// for during the node's present silence, whose job ends when the BMC says off.
// Even a node that has lost power must therefore pass failover's guards and grace
// period first; package redfish needs neither for that.
//
// That job also ends when a Redfish BMC says PoweringOff, and nothing in seeder tells
// the two apart. So the node reads as off only a settling time later. Seeder reads
// the first system of a BMC and powers off all of them: never use it with a BMC
// that has several.
//
// Seeder's "reboot" boots from the network, and is never used. If seeder itself ran
// on the dead node, fencing waits until its pod runs elsewhere.
package seeder

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/again"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
)

// Options configure the fencer.
type Options struct {
	// Namespace holds the Inventories, each named after its node. The default is
	// "harvester-system".
	Namespace string
	// Settle is how long a machine may still be powering off when seeder's job is
	// complete. The default is a minute, so give the fencer's stage two.
	Settle time.Duration
}

// fencer is a [fencing.Fencer] for nodes with out-of-band access in Harvester.
type fencer struct {
	client    *kube.Client
	namespace string
	settle    time.Duration
}

// New returns a fencer for the nodes that have an Inventory.
func New(host belay.Host, opts Options) (fencing.Fencer, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	if opts.Settle < 0 {
		return nil, fmt.Errorf("seeder: the settling time %s is negative", opts.Settle)
	}
	return &fencer{client: client, namespace: cmp.Or(opts.Namespace, "harvester-system"), settle: cmp.Or(opts.Settle, time.Minute)}, nil
}

// Name returns "seeder".
func (*fencer) Name() string { return "seeder" }

// Strength returns [fencing.Observed].
func (*fencer) Strength() fencing.Strength { return fencing.Observed }

// Status is [fencing.Off] once the shutdown for the present silence is complete and
// has settled, and never Running: seeder's undated "on" is [fencing.Powered].
func (f *fencer) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	inv, err := f.read(ctx, target)
	if err != nil {
		return fencing.Reading{}, err
	}
	reading, failure := inv.reading(target.Outage())
	if reading.State != fencing.Off && failure == nil {
		return reading, nil
	}
	// The API server's own stamp never goes back, as one process's estimate of it may.
	probe, err := kube.Leases.DryRunCreate(ctx, f.client, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: f.namespace, GenerateName: "belay-clock-"}})
	if err != nil {
		return fencing.Reading{}, cmp.Or(failure, err)
	}
	now := probe.CreationTimestamp.Time
	if failure != nil {
		return inv.afterRetryDelay(failure, now)
	}
	return inv.settled(reading, now, f.settle)
}

// PowerOff asks seeder for a hard shutdown, and again if that has failed. It
// does not interrupt another power action.
func (f *fencer) PowerOff(ctx context.Context, target fencing.Target) error {
	return again.IfStale(ctx, func(ctx context.Context) error { return f.step(ctx, target, (*inventory).planOff) })
}

// PowerOn withdraws a shutdown of belay's that seeder has yet to start, and
// otherwise follows it with a power-on. While the shutdown runs, it is an error.
// A node that someone else has shut down stays off.
func (f *fencer) PowerOn(ctx context.Context, target fencing.Target) error {
	return again.IfStale(ctx, func(ctx context.Context) error { return f.step(ctx, target, (*inventory).planOn) })
}

func (f *fencer) step(ctx context.Context, target fencing.Target, decide func(*inventory, string) (plan, error)) error {
	inv, err := f.read(ctx, target)
	if err != nil {
		return err
	}
	todo, err := decide(inv, target.Outage())
	if err != nil {
		return fmt.Errorf("%s: %w", inventories.RefTo(inv), err)
	}
	if todo.withdraw {
		_, err := f.setRequest(ctx, inv, nil, nil)
		return err
	}
	if todo.ask != nil {
		stamp, _ := json.Marshal(todo.ask) // strings cannot fail
		if inv, err = f.setRequest(ctx, inv, todo.ask.Action, string(stamp)); err != nil {
			return err
		}
		if inv.Spec.Action != todo.ask.Action {
			return fmt.Errorf("%s drops spec.powerActionRequested: this seeder is too old for power actions", inventories.RefTo(inv))
		}
	}
	// Seeder starts a job when the last one's name is gone.
	if todo.trigger {
		_, err = inventories.Patch(ctx, f.client, inv, kube.Fields{"status": kube.Fields{"powerAction": kube.Fields{"lastJobName": ""}}}, "status")
	}
	return err
}

// setRequest writes the action and its stamp together. Nil removes them.
func (f *fencer) setRequest(ctx context.Context, inv *inventory, action, stamp any) (*inventory, error) {
	return inventories.Patch(ctx, f.client, inv, kube.Fields{
		"metadata": kube.Fields{"annotations": kube.Fields{annotationRequest: stamp}},
		"spec":     kube.Fields{"powerActionRequested": action},
	})
}

func (f *fencer) read(ctx context.Context, target fencing.Target) (*inventory, error) {
	name := target.Node.Name
	inv, err := inventories.Get(ctx, f.client, f.namespace, name)
	switch ref := inventories.Ref(f.namespace, name); {
	case err != nil:
		return nil, err
	case inv == nil || inv.DeletionTimestamp != nil:
		return nil, fmt.Errorf("%w: there is no %s", fencing.ErrNotManaged, ref)
	case inv.Annotations[annotationLocal] != "true":
		// Seeder provisions such a machine, and boots it from the network when
		// its last job's name is cleared.
		return nil, fmt.Errorf("%w: %s lacks the annotation %s=true", fencing.ErrNotManaged, ref, annotationLocal)
	case inv.Annotations[annotationNode] != name:
		return nil, fmt.Errorf("%w: %s belongs to node %q", evidence.ErrWrongMachine, ref, inv.Annotations[annotationNode])
	}
	return inv, nil
}
