package fencingtest_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/fencingtest"
)

// Relay is a simulated device that switches one machine.
type Relay struct {
	open, broken atomic.Bool
	stops        atomic.Int32
}

func (r *Relay) IsOpen(ctx context.Context) (bool, error) {
	if r.broken.Load() {
		return false, errors.New("the relay does not answer")
	}
	return r.open.Load(), ctx.Err()
}

func (r *Relay) Set(ctx context.Context, open bool) error {
	_, err := r.IsOpen(ctx)
	if err == nil && r.open.CompareAndSwap(!open, open) && open {
		r.stops.Add(1)
	}
	return err
}

// Relays is a fencing.Fencer. Its keys are node names.
type Relays map[string]*Relay

func (Relays) Name() string               { return "relay" }
func (Relays) Strength() fencing.Strength { return fencing.Observed }

func (f Relays) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	relay, ok := f[target.Node.Name]
	if !ok {
		return fencing.Reading{}, fencing.ErrNotManaged
	}
	switch open, err := relay.IsOpen(ctx); {
	case err != nil:
		return fencing.Reading{}, err
	case open:
		return fencing.Reading{State: fencing.Off, Strength: fencing.Observed}, nil
	}
	return fencing.Reading{State: fencing.Running}, nil
}

func (f Relays) PowerOff(ctx context.Context, target fencing.Target) error {
	return f.set(ctx, target, true)
}

func (f Relays) PowerOn(ctx context.Context, target fencing.Target) error {
	return f.set(ctx, target, false)
}

func (f Relays) set(ctx context.Context, target fencing.Target, open bool) error {
	if relay, ok := f[target.Node.Name]; ok {
		return relay.Set(ctx, open)
	}
	return fencing.ErrNotManaged
}

// newRig is the set-up of a test: fencingtest.Run(t, newRig).
func newRig(*testing.T) fencingtest.Rig {
	relay, node := &Relay{}, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}}
	return fencingtest.Rig{
		NewFencer: func() (fencing.Fencer, error) { return Relays{node.Name: relay}, nil },
		Target:    func() fencing.Target { return fencing.Target{Node: node.DeepCopy()} },
		Running:   func() bool { return !relay.open.Load() },
		Stops:     func() int { return int(relay.stops.Load()) },
		Revive:    func() { node.Status.NodeInfo.BootID += "+" },
		Break:     func() { relay.broken.Store(true) },
	}
}

// A fencer of one's own, and the rig that holds it to the contract.
func Example() {
	fencer, ctx := Relays{"node-1": {}}, context.Background()
	target := fencing.Target{Node: &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}}}
	fmt.Println(fencer.PowerOff(ctx, target))
	reading, err := fencer.Status(ctx, target)
	fmt.Println(reading.State, reading.Strength, err)
	// Output:
	// <nil>
	// Off Observed <nil>
}
