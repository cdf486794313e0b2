// Package longhorn plays Longhorn v1.11 for one world of the testbed: its CSI
// controller, attachment and volume controllers, engines and replicas, nodes,
// pods and webhooks. It follows recordings of the real controllers, hazards
// included, and tells the world's Truth where each volume is really served.
//
// It moves no data unless Options.DataPlane asks, and leaves out snapshots, share managers, the v2 data engine
// and the replacement of failed replicas. Where upstream discards and re-creates
// a migration's engine for as long as a rebuild lasts, this one waits.
//
// Volumes are named by their CSI handle throughout.
package longhorn

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Options are the stand-in's delays, which the world scales. Zero means at once.
type Options struct {
	// EngineStart is how long an engine takes to start.
	EngineStart time.Duration
	// InstanceDelete is how long a deleted engine or replica lingers.
	InstanceDelete time.Duration
	// DataPlane plays what v1 engines were seen to do with their replicas: the processes'
	// UUIDs, guests' writes, the revision counter and salvage. The Truth then records two
	// writers on a replica, a stale one chosen, and two mixed. It needs the
	// "instancemanagers" CRD, and plays no migration.
	DataPlane bool
}

// Longhorn is one installation, in the world's LonghornNamespace.
type Longhorn struct {
	w    *standin.World
	opts Options

	volumes     table[VolumeSpec, VolumeStatus]
	attachments table[AttachmentSpec, AttachmentStatus]
	engines     table[EngineSpec, EngineStatus]
	replicas    table[ReplicaSpec, InstanceStatus]
	nodes       table[nodeSpec, nodeStatus]
	managers    table[managerSpec, managerStatus]

	kubeNodes, kubeVolumes, kubeAttachments cache.GenericLister

	perVolume                     [controllers]*standin.Runner
	perNode, cluster, provisioner *standin.Runner
	perManager                    *standin.Runner
	webhooks                      *standin.Webhooks
	webhookMu                     sync.Mutex

	mu       sync.Mutex
	pods     map[types.UID]*corev1.Pod
	stopped  map[string]func()
	hung     map[string]bool
	holds    map[hold]int
	pauses   map[pausePoint]*Pause
	quirks   map[string]quirks
	orders   map[string]order
	backlogs map[string]backlog
	signals  map[string]chan struct{}

	processes processes
	// lastSeen belongs to noticeChanges.
	lastSeen string
}

// Start installs Longhorn, and returns once all its nodes are Ready. The world
// needs the "longhorn" CRDs and a kubelet.
func Start(w *standin.World, opts Options) (*Longhorn, error) {
	l := &Longhorn{
		w: w, opts: opts,
		pods: map[types.UID]*corev1.Pod{}, stopped: map[string]func(){}, hung: map[string]bool{},
		holds: map[hold]int{}, pauses: map[pausePoint]*Pause{}, quirks: map[string]quirks{},
		orders: map[string]order{}, backlogs: map[string]backlog{}, signals: map[string]chan struct{}{},
		processes: processes{
			byVolume: map[string][]*process{},
			data:     dataPlane{contents: map[string]map[string]*content{}, severed: map[[2]string]bool{}, frozen: map[string]bool{}},
		},
	}
	if err := l.start(); err != nil {
		return nil, fmt.Errorf("start Longhorn: %w", err)
	}
	return l, nil
}

func (l *Longhorn) start() (err error) {
	if l.webhooks, err = l.w.Admit(l.admission()...); err != nil {
		return err
	}
	if l.opts.DataPlane {
		if err := l.startInstanceManagers(); err != nil {
			return err
		}
	}
	if err := l.startControllers(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(l.w.Context(), 2*time.Minute)
	defer cancel()
	if err := l.install(ctx); err != nil {
		return err
	}
	l.w.SetDriver(Driver, driver{l})
	if err := l.awaitReady(ctx, l.w.Nodes...); err != nil {
		return err
	}
	// They were down while no manager had a pod, and noticeChanges may lag.
	l.syncWebhooks()
	return nil
}

func (l *Longhorn) startControllers() error {
	w := l.w
	// Each watch delivers at once, but no controller may run before all exist.
	watching := make(chan struct{})
	defer close(watching)
	run := func(name string, reconcile standin.Reconcile) *standin.Runner {
		return w.NewRunner("longhorn "+name, func(ctx context.Context, key string) (time.Duration, error) {
			<-watching
			return reconcile(ctx, key)
		})
	}
	untimed := func(sync func(context.Context, string) error) standin.Reconcile {
		return func(ctx context.Context, key string) (time.Duration, error) { return 0, sync(ctx, key) }
	}
	l.perVolume = [...]*standin.Runner{
		run("tickets", l.counted(0, untimed(l.syncTickets))),
		run("volume", l.counted(1, untimed(l.syncVolume))),
		run("instances", l.counted(2, l.syncInstances)),
	}
	l.perNode = run("node", l.syncNode)
	l.provisioner = run("provisioner", l.reclaim)
	l.cluster = run("cluster", untimed(func(context.Context, string) error { l.noticeChanges(); return nil }))
	look := func(string) { l.cluster.Add("") }

	var errs [4]error
	l.kubeNodes, errs[0] = w.Watch(standin.Nodes, func(e standin.Event) { l.perNode.Add(e.Object.GetName()) })
	l.kubeVolumes, errs[1] = w.Watch(standin.PersistentVolumes, l.onPersistentVolume)
	l.kubeAttachments, errs[2] = w.Watch(standin.VolumeAttachments, func(standin.Event) {})
	_, errs[3] = w.Watch(standin.Pods, l.onPod)
	w.Truth.OnChange(func() { look("") })
	return errors.Join(errors.Join(errs[:]...),
		l.volumes.follow(w, Volumes, "Volume", l.wake),
		l.attachments.follow(w, Attachments, "VolumeAttachment", l.wake),
		l.engines.follow(w, Engines, "Engine", l.wake),
		l.replicas.follow(w, Replicas, "Replica", l.wake),
		l.nodes.follow(w, Nodes, "Node", look),
	)
}

// Cached returns a volume's objects without a request. It has all of Longhorn's
// own writes, but may lag behind those of others.
func (l *Longhorn) Cached(volume string) State {
	return State{l.volumes.get(volume), l.attachments.get(volume), l.engines.list(volume), l.replicas.list(volume)}
}

// Read returns a volume's objects from the API server.
func (l *Longhorn) Read(ctx context.Context, volume string) (s State, err error) {
	if s.Attachment, err = l.attachments.readOne(ctx, volume); err != nil {
		return s, err
	}
	if s.Volume, err = l.volumes.readOne(ctx, volume); err != nil {
		return s, err
	}
	if s.Engines, err = l.engines.read(ctx, volume); err != nil {
		return s, err
	}
	s.Replicas, err = l.replicas.read(ctx, volume)
	return s, err
}

// Await waits, without polling, until the volume's cached state satisfies done.
// Its error shows the last state.
func (l *Longhorn) Await(ctx context.Context, volume string, done func(State) bool) error {
	if err := l.until(ctx, volume, func() bool { return done(l.Cached(volume)) }); err != nil {
		return fmt.Errorf("waiting for volume %s: %w\n%s", volume, err, l.Cached(volume))
	}
	return nil
}

// RolledBack evaluates State.RolledBack on what the API server has now.
func (l *Longhorn) RolledBack(ctx context.Context, volume, node string) error {
	s, err := l.Read(ctx, volume)
	if err != nil {
		return err
	}
	return s.RolledBack(node)
}

// AwaitRolledBack waits until RolledBack holds.
func (l *Longhorn) AwaitRolledBack(ctx context.Context, volume, node string) error {
	// Reading brings the cache up to date with what the caller has written.
	if _, err := l.Read(ctx, volume); err != nil {
		return err
	}
	if err := l.Await(ctx, volume, func(s State) bool { return s.RolledBack(node) == nil }); err != nil {
		return errors.Join(l.Cached(volume).RolledBack(node), err)
	}
	return nil
}
