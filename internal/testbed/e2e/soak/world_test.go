package soak_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// Keys of a token's Lease.
const (
	keyCause   = "cancellation.harvesterhci.io/cause"
	keyOutcome = "cancellation.harvesterhci.io/outcome"
)

// patience is longer than the testbed's, since faults pile up.
const patience = 4 * time.Minute

type world struct {
	*testbed.Cell
	kv         *kubevirt.KubeVirt
	lh         *longhorn.Longhorn
	guests     []*guest
	controller *controller
	// tokens belongs to the user who cancels.
	tokens      *cancellation.Manager
	attachments cache.GenericLister

	saboteur saboteur
	counts   counts
	// flights holds a *flight by its migration's UID, until that has been checked.
	flights sync.Map
}

// guest is a VM with one Longhorn disk, which must never be restarted.
type guest struct {
	*kubevirt.VM
	disk longhorn.Disk
	vmi  types.UID
}

func newWorld(t *testing.T, guests int) *world {
	w := &world{Cell: testbed.NewCell(t, testbed.CellOptions{}), guests: make([]*guest, guests)}
	var errs [5]error
	w.kv, errs[0] = kubevirt.Start(w.World, kubevirt.Options{
		Heartbeat: time.Minute, Migrations: kubevirt.Configuration{ParallelPerCluster: guests, ParallelPerNode: guests},
	})
	w.lh, errs[1] = longhorn.Start(w.World, longhorn.Options{})
	w.tokens, errs[2] = cancellation.NewManager(w.Host("tokens"), cancellation.Options{Namespace: w.TokenNamespace})
	w.attachments, errs[3] = w.Watch(standin.VolumeAttachments, func(standin.Event) {})
	_, errs[4] = w.Watch(standin.Leases, w.sawLease)
	w.Must(errors.Join(errs[:]...))
	w.SetDriver(longhorn.Driver, forgetfulDriver{w.Driver(longhorn.Driver), w})

	var group errgroup.Group
	for i := range w.guests {
		g, name := &guest{}, fmt.Sprint("vm", i+1)
		w.guests[i] = g
		group.Go(func() (err error) {
			if g.disk, err = w.lh.CreateVolume(w.Context(), name, longhorn.VolumeOptions{ReplicaNodes: w.Nodes[:1]}); err != nil {
				return err
			}
			if g.VM, err = w.kv.CreateVM(w.Context(), kubevirt.VMOptions{Name: name, Claims: []string{name}, Node: w.Nodes[i%len(w.Nodes)]}); err == nil {
				g.vmi = g.VMI().UID
			}
			return err
		})
	}
	w.Must(group.Wait())

	client := w.Client("tokens", "migration-owner", "migration-compute", "migration-storage")
	client.Before(w.checkOutcome)
	client.After(w.sabotage)
	w.controller = &controller{cell: w.Cell, kubeconfig: client.Kubeconfig()}
	w.Must(w.controller.start())
	t.Cleanup(w.controller.kill)
	return w
}

// sawLease keeps what a token said, since it is collected soon after it settles.
func (w *world) sawLease(event standin.Event) {
	if f := w.flightOf(event.Object); f != nil {
		annotations := event.Object.GetAnnotations()
		f.token.Store(&annotations)
	}
}

func (w *world) flightOf(lease metav1.Object) *flight {
	found, _ := w.flights.Load(types.UID(lease.GetLabels()["harvesterhci.io/migration-uid"]))
	f, _ := found.(*flight)
	return f
}

// checkOutcome holds an outcome to the ground truth at the moment that it is written.
func (w *world) checkOutcome(write testbed.Write) error {
	var lease coordinationv1.Lease
	if !write.Is("update", standin.Leases) || json.Unmarshal(write.Body, &lease) != nil || lease.Annotations[keyOutcome] == "" {
		return nil
	}
	f := w.flightOf(&lease)
	if f == nil || f.judged.Swap(true) {
		return nil
	}
	node := f.nodeAfter(cancellation.Outcome(lease.Annotations[keyOutcome]))
	err := w.lh.RolledBack(w.Context(), f.disk.Handle, node)
	if (err != nil || f.RunsOn() != node) && w.Context().Err() == nil {
		w.Truth.Violate("the outcome %s was written while %s, and of its volume: %v", lease.Annotations[keyOutcome], f.guest, err)
	}
	return nil
}

// atRest returns what a migration has left over, if the guest should be on the node.
func (w *world) atRest(g *guest, node string) error {
	vmi := g.VMI()
	if vmi == nil || vmi.UID != g.vmi || g.RunsOn() != node || vmi.Status.NodeName != node {
		return fmt.Errorf("want the first VMI on %s", node)
	}
	if running := slices.DeleteFunc(slices.Clone(g.Pods()), stopped); len(running) != 1 {
		return fmt.Errorf("%d pods have not stopped", len(running))
	}
	for _, other := range w.Nodes {
		if _, err := w.attachments.Get(longhorn.TicketID(g.disk.Handle, other)); (err == nil) != (other == node) {
			return fmt.Errorf("is there a VolumeAttachment on %s? %t", other, err == nil)
		}
	}
	if served := w.Truth.Served(g.disk.Handle); !slices.Equal(served, []string{node}) {
		return fmt.Errorf("the disk is served on %v", served)
	}
	return w.lh.Cached(g.disk.Handle).RolledBack(node)
}

func stopped(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func (w *world) usage() usage {
	u, err := w.controller.measure()
	w.Must(err)
	return u
}

// restingUsage waits until every token has been collected. It takes the least of
// several readings, since a watch that is being resumed has goroutines to spare.
func (w *world) restingUsage() usage {
	w.Within(patience, "every token to be collected", func() error {
		tokens, err := w.tokens.List(w.Context())
		if len(tokens) > 0 {
			return fmt.Errorf("%d remain, such as %+v", len(tokens), tokens[0])
		}
		return err
	})
	least := w.usage()
	for range 10 {
		w.Must(pause(w.Context(), 200*time.Millisecond))
		u := w.usage()
		least = usage{min(least.Heap, u.Heap), min(least.Goroutines, u.Goroutines), max(least.Watches, u.Watches)}
	}
	return least
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// persist tries until it succeeds. Unlike Cell.Within, any goroutine may call it.
func persist(ctx context.Context, what string, try func() error) error {
	for started := time.Now(); ; {
		err := try()
		if err == nil {
			return nil
		}
		if waited := time.Since(started); waited > patience || pause(ctx, min(20*time.Millisecond+waited/10, 250*time.Millisecond)) != nil {
			return fmt.Errorf("waited %s for %s: %w", waited.Round(time.Second), what, err)
		}
	}
}
