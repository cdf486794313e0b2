package soak_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// fault begins after one of the controller's writes, so that it falls amid the
// work however slow the machine is.
type fault struct {
	name string
	// write counts from the start of the round.
	write   int64
	lasting time.Duration
	begin   func(context.Context) (end func() error, err error)
}

func (w *world) drawFaults(draw *rand.Rand, mayKill bool) (faults []fault) {
	add := func(name string, chance float64, begin func(context.Context) (func() error, error)) {
		f := fault{name, 1 + draw.Int64N(5*int64(len(w.guests))), between(draw, 200*time.Millisecond, 3*time.Second), begin}
		if draw.Float64() < chance {
			faults = append(faults, f)
		}
	}
	simple := func(begin func() (end func())) func(context.Context) (func() error, error) {
		return func(context.Context) (func() error, error) {
			end := begin()
			return func() error { end(); return nil }, nil
		}
	}
	if mayKill {
		add("the controller is killed", 0.8, func(context.Context) (func() error, error) {
			w.controller.kill()
			return w.controller.start, nil
		})
	}
	add("a third of the replies are lost", 0.3, simple(func() func() {
		w.saboteur.lossy.Store(true)
		return func() { w.saboteur.lossy.Store(false) }
	}))
	add("KubeVirt's webhooks are down", 0.25, simple(func() func() {
		w.kv.SetWebhooksDown(true)
		return func() { w.kv.SetWebhooksDown(false) }
	}))
	add("Longhorn's managers and webhooks are down", 0.15, func(ctx context.Context) (func() error, error) {
		return func() error { return w.lh.StartManagers(ctx) }, w.lh.StopManagers(ctx)
	})
	node := w.Nodes[draw.IntN(len(w.Nodes))]
	add("a handler is silent", 0.25, simple(func() func() { return w.kv.SilenceHandler(node) }))
	w.saboteur.writes.Store(0)
	return faults
}

func between(draw *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(draw.Int64N(int64(most-least)))
}

func (w *world) inflict(ctx context.Context, f fault) error {
	// A round that takes fewer writes has the fault at its end.
	for begun := false; w.saboteur.writes.Load() < f.write && (!begun || w.saboteur.flying.Load() > 0); {
		begun = begun || w.saboteur.writes.Load() > 0
		if err := pause(ctx, 5*time.Millisecond); err != nil {
			return err
		}
	}
	w.counts.add("fault: " + f.name)
	w.Logf("%s for %s", f.name, f.lasting)
	end, err := f.begin(ctx)
	if err != nil {
		return err
	}
	return errors.Join(pause(ctx, f.lasting), end())
}

// saboteur is the state of the faults that sit in a request's path.
type saboteur struct {
	writes, flying atomic.Int64
	lossy          atomic.Bool
	// orphans holds the handles of the volumes whose detaches never reach Longhorn.
	orphans sync.Map
	// orphaned holds those to which that has ever happened.
	orphaned sync.Map
}

// sabotage sees the reply to each of the controller's writes.
func (w *world) sabotage(write testbed.Write) error {
	if write.OK() && write.Resource != standin.Leases {
		w.counts.add("belay: " + write.Verb + " " + write.Resource.GroupResource().String())
	}
	if w.saboteur.writes.Add(1)%3 == 0 && w.saboteur.lossy.Load() {
		w.counts.add("fault: one reply lost")
		return errors.New("the reply was lost")
	}
	return nil
}

// forgetfulDriver lets a VolumeAttachment go while its ticket stays, as stripping
// its finalizer does.
type forgetfulDriver struct {
	standin.Driver
	w *world
}

func (d forgetfulDriver) Unpublish(ctx context.Context, volume *corev1.PersistentVolume, node string) error {
	if _, orphan := d.w.saboteur.orphans.Load(volume.Spec.CSI.VolumeHandle); orphan {
		d.w.saboteur.orphaned.Store(volume.Spec.CSI.VolumeHandle, nil)
		return nil
	}
	return d.Driver.Unpublish(ctx, volume, node)
}
