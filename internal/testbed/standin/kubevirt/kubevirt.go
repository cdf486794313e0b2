// Package kubevirt plays KubeVirt in one world: virt-api's admission,
// virt-controller, the virt-handlers and the launchers. It follows recordings of
// KubeVirt 1.7 and the source of other releases, hazards included, and tells the
// world's Truth where each guest really runs. It knows nothing of belay.
//
// Short delays follow the world's time scale. Timeouts, which are minutes long,
// do not, so that a slow machine never trips one: Skip makes them pass. For the
// same reason an abort that KubeVirt knows of wins its race with the transfer,
// unless Migration.LoseAbort says otherwise.
//
// If $BELAY_VIRT_CONTROLLER names a real virt-controller, that runs in place of
// the played one. Holds work on it too, but neither the scale nor Skip does.
//
// Not played: Events, disruption budgets, and paused and cross-cluster migrations.
package kubevirt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Options choose how KubeVirt behaves.
type Options struct {
	// Release is DefaultRelease if empty.
	Release Release
	// Migrations is written to the KubeVirt object, named "kubevirt" in the
	// world's TokenNamespace. Later edits of that object take effect too.
	Migrations Configuration
	// Heartbeat is the handlers' period, unscaled. The default is a scaled
	// minute, and at least a second.
	Heartbeat time.Duration
	// VolumeUpdates turns on storage migration, and the workload updater that it takes.
	VolumeUpdates bool
}

// KubeVirt is a running stand-in.
type KubeVirt struct {
	world *standin.World
	opts  Options

	vms        *store[vmObject, *vmObject]
	vmis       *store[VMI, *VMI]
	migrations *store[VMIM, *VMIM]
	pods       *store[corev1.Pod, *corev1.Pod]
	nodes      cache.GenericLister
	// launcherKeys leads from a hotplug pod's owner to its VM.
	launcherKeys sync.Map
	// updated holds the UIDs of the VMIs that the workload updater has migrated.
	updated sync.Map

	controller, evacuation, nodeController *standin.Runner
	handlers, heartbeats                   *standin.Runner
	webhooks                               *standin.Webhooks
	// real is nil while virt-controller is played.
	real *realController

	configuration atomic.Pointer[Configuration]
	stopped       atomic.Bool
	clock         clock
	script        script
	// starting makes counting the running migrations and adding one atomic.
	starting sync.Mutex

	transfersMu sync.Mutex
	transfers   map[types.UID]*transfer
}

// Start installs KubeVirt in a world whose nodes and namespaces exist, on a
// control plane that has its CRDs.
func Start(w *standin.World, opts Options) (*KubeVirt, error) {
	var err error
	if opts.Release, err = opts.Release.orDefault(); err != nil {
		return nil, err
	}
	if opts.Heartbeat == 0 {
		opts.Heartbeat = max(time.Second, w.Scaled(time.Minute))
	}
	k := &KubeVirt{world: w, opts: opts, transfers: map[types.UID]*transfer{}}
	k.configuration.Store(&opts.Migrations)
	k.vms = newStore(w, VMs, "VirtualMachine", ownKey[*vmObject])
	k.vmis = newStore(w, VMIs, "VirtualMachineInstance", ownKey[*VMI])
	k.migrations = newStore(w, VMIMs, "VirtualMachineInstanceMigration", func(m *VMIM) string { return key(m.Namespace, m.Spec.VMIName) })
	k.pods = newStore(w, standin.Pods, "Pod", k.podKey)
	nodes, err := w.Informer(standin.Nodes)
	if err != nil {
		return nil, err
	}
	k.nodes = nodes.Lister()

	steps := []func(context.Context) error{k.admit, k.install, k.startHeartbeats, k.watch}
	syncController := k.whilePlayed(k.syncController)
	if crds.VirtController() != "" {
		k.real = &realController{KubeVirt: k}
		steps, syncController = slices.Insert(steps, 0, k.real.start), k.real.resume
	}
	k.controller = w.NewRunner(authorController, syncController)
	k.evacuation = w.NewRunner("virt-controller (evacuation)", k.whilePlayed(k.syncEvacuation))
	k.nodeController = w.NewRunner("virt-controller (node)", k.whilePlayed(k.syncNode))
	k.handlers = w.NewRunner(authorHandler, k.syncHandlers)
	k.heartbeats = w.NewRunner("virt-handler (heartbeat)", k.syncHeartbeat)
	w.Hold(standin.PodStart, k.holdsPod)

	for _, step := range steps {
		if err := step(w.Context()); err != nil {
			return nil, fmt.Errorf("start KubeVirt: %w", err)
		}
	}
	return k, nil
}

// watch wires the controllers as upstream does. A pod's change does not wake the
// evacuation controller, which is why a replacement can be a heartbeat late.
func (k *KubeVirt) watch(context.Context) error {
	wakeNode := func(vmi *VMI) {
		if vmi != nil && vmi.Status.NodeName != "" {
			k.evacuation.Add(vmi.Status.NodeName)
			k.nodeController.Add(vmi.Status.NodeName)
		}
	}
	_, err := k.world.Watch(standin.Nodes, func(event standin.Event) {
		k.evacuation.Add(event.Object.GetName())
		k.nodeController.Add(event.Object.GetName())
	})
	_, podsErr := k.world.Watch(standin.Pods, k.runRecoveryPod)
	k.watchTruth()
	return errors.Join(err, podsErr,
		k.vms.watch(func(key string, _ *vmObject) { k.controller.Add(key) }),
		k.vmis.watch(func(key string, vmi *VMI) { k.wake(key); wakeNode(vmi) }),
		k.migrations.watch(func(key string, _ *VMIM) { k.wake(key); wakeNode(k.vmis.get(key)) }),
		k.pods.watch(func(key string, _ *corev1.Pod) { k.wake(key) }),
	)
}

// watchTruth wakes only the VMs whose processes or machines have changed.
func (k *KubeVirt) watchTruth() {
	type sight struct{ running, connected bool }
	last := map[types.UID]sight{}
	connected := map[string]bool{}
	scan := k.world.NewRunner("kubevirt (truth)", func(context.Context, string) (time.Duration, error) {
		for _, node := range k.world.Nodes {
			now := k.world.Connected(node)
			if was, known := connected[node]; known && was != now {
				k.heartbeats.Add(node)
				k.handlers.AddAll()
			}
			connected[node] = now
		}
		for _, pod := range k.pods.all() {
			if now := (sight{k.world.Truth.Running(pod.UID), connected[pod.Spec.NodeName]}); now != last[pod.UID] {
				last[pod.UID] = now
				k.handlers.Add(k.podKey(pod))
			}
		}
		return 0, nil
	})
	scan.Add("")
	k.world.Truth.OnChange(scan.AddAll)
}

func (k *KubeVirt) wake(key string) {
	k.controller.Add(key)
	k.handlers.Add(key)
}

func (k *KubeVirt) wakeAll() {
	k.controller.AddAll()
	k.handlers.AddAll()
}

// whilePlayed runs a part of virt-controller unless that is stopped, or real.
func (k *KubeVirt) whilePlayed(reconcile standin.Reconcile) standin.Reconcile {
	return func(ctx context.Context, key string) (time.Duration, error) {
		if k.stopped.Load() || k.real != nil {
			return 0, nil
		}
		return reconcile(ctx, key)
	}
}

func (k *KubeVirt) syncController(ctx context.Context, key string) (time.Duration, error) {
	var next soonest
	var failures []error
	hadVMI := k.vmis.get(key) != nil
	for _, migration := range k.migrations.list(key) {
		failures = append(failures, k.syncMigration(ctx, key, migration, &next))
	}
	if err := k.syncVMI(ctx, key); err != nil {
		failures = append(failures, err)
	}
	failures = append(failures, k.syncVM(ctx, key, hadVMI), k.syncWorkloadUpdate(ctx, key, &next))
	return time.Duration(next), errors.Join(failures...)
}

// VMIFinalizer returns the finalizer that keeps a VMI until its pods have gone.
func (k *KubeVirt) VMIFinalizer() string {
	if k.legacy() {
		return "foregroundDeleteVirtualMachine"
	}
	return "kubevirt.io/foregroundDeleteVirtualMachine"
}

// StopController stops virt-controller. Handlers, launchers and webhooks go on.
func (k *KubeVirt) StopController() (start func()) {
	set := func(stopped bool) {
		k.stopped.Store(stopped)
		if k.real != nil {
			k.real.setStopped(stopped)
		}
	}
	set(true)
	return func() {
		set(false)
		k.wakeAll()
		k.evacuation.AddAll()
		k.nodeController.AddAll()
	}
}

// SetWebhooksDown takes virt-api down, or brings it back. Updates of VMs, VMIs
// and migrations then fail, KubeVirt's own too. Deletions still work.
func (k *KubeVirt) SetWebhooksDown(down bool) { k.webhooks.SetDown(down) }
