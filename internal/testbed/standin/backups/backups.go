// Package backups plays all that a Harvester backup or restore passes through:
// Harvester's two controllers, its validator and its handler for a deleted VM, the
// CSI snapshot controller and sidecar, Longhorn's backup controller, and a
// provisioner for restored claims.
// It follows the source of Harvester 1.8, Longhorn 1.11 and the external
// snapshotter; nothing here was recorded. Garbage collection is Kubernetes' own.
//
// Each write is one move, decided on live reads, so a test can put anything
// between any two of them.
//
// Not played: schedules, progress, a change of backup target, Longhorn's local
// snapshots, restoring Secrets, restores across namespaces, and handing a deleted
// VM's VolumeSnapshots to their claims.
package backups

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Move is a kind of write that a test can hold back or get in front of.
type Move string

// The moves that tests name, in the order of a backup and then of a restore.
const (
	InitBackup     Move = "list the backup's disks"
	CreateSnapshot Move = "create a snapshot"
	CreateUpload   Move = "create an upload"
	FinishUpload   Move = "finish an upload"
	FinishBackup   Move = "mark the backup ready"

	ReleaseBackup  Move = "release a deleted backup"
	ReleaseContent Move = "release a deleted content"
	ReleaseUpload  Move = "release a deleted upload"
	RemoveTicket   Move = "remove an upload's ticket"

	CreateVM      Move = "create the restored VM"
	Provision     Move = "provision a restored claim"
	FinishRestore Move = "mark the restore complete"
	Reclaim       Move = "delete a released volume"
)

// Fault is a lasting failure.
type Fault int

const (
	// TargetDown makes the backup target unreachable: no upload starts or ends,
	// and neither a backup nor an upload can be finalized.
	TargetDown Fault = iota
	// HandleLost makes the driver fail after it has created an upload. The sidecar
	// then never learns of that upload, and never deletes it.
	HandleLost
)

// move is one write that is due.
type move struct {
	name Move
	make func(context.Context) error
}

// Controllers are the stand-in of one world.
type Controllers struct {
	w      *standin.World
	api    apis
	runner *standin.Runner
	// Webhooks are Harvester's.
	Webhooks *standin.Webhooks

	// stepping is held from a move's reads to its write.
	stepping sync.Mutex

	mu     sync.Mutex
	paused bool
	held   map[Move]bool
	faults map[Fault]bool
	before map[Move]func()
	// deletedVMs still have their snapshots.
	deletedVMs []string
}

// Start needs the "harvester", "snapshots", "longhorn" and "kubevirt" CRDs. The
// stand-ins for Longhorn and KubeVirt may run too.
func Start(w *standin.World) (_ *Controllers, err error) {
	c := &Controllers{w: w, api: newAPIs(w), held: map[Move]bool{}, faults: map[Fault]bool{}, before: map[Move]func(){}}
	if c.Webhooks, err = w.Admit(c.validator()); err != nil {
		return nil, err
	}
	c.runner = w.NewRunner("backups", func(ctx context.Context, _ string) (time.Duration, error) {
		made, err := c.step(ctx, false)
		if made != "" {
			c.wake()
		}
		return 0, err
	})
	_, err = w.Watch(vms, c.sawVM)
	for _, resource := range []schema.GroupVersionResource{Backups, Restores, Snapshots, Contents, Uploads, vms, standin.Claims, standin.PersistentVolumes} {
		_, failed := w.Watch(resource, func(standin.Event) { c.wake() })
		err = errors.Join(err, failed)
	}
	return c, err
}

func (c *Controllers) wake() { c.runner.Add("") }

func (c *Controllers) set(change func()) {
	c.mu.Lock()
	change()
	c.mu.Unlock()
	c.wake()
}

// Hold keeps back a kind of move, until released.
func (c *Controllers) Hold(name Move) (release func()) {
	c.set(func() { c.held[name] = true })
	return func() { c.set(func() { c.held[name] = false }) }
}

// Inject starts a fault, until cured.
func (c *Controllers) Inject(fault Fault) (cure func()) {
	c.set(func() { c.faults[fault] = true })
	return func() { c.set(func() { c.faults[fault] = false }) }
}

// Before calls race once, between the reads and the write of the next such move.
func (c *Controllers) Before(name Move, race func()) { c.set(func() { c.before[name] = race }) }

// Pause stops all moves but those of Step. None is under way when it returns.
func (c *Controllers) Pause() (resume func()) {
	c.stepping.Lock()
	defer c.stepping.Unlock()
	c.set(func() { c.paused = true })
	return func() { c.set(func() { c.paused = false }) }
}

// Step makes the next move that is due and not held, and returns it, or else "".
func (c *Controllers) Step(ctx context.Context) (Move, error) { return c.step(ctx, true) }

func (c *Controllers) step(ctx context.Context, evenIfPaused bool) (Move, error) {
	c.stepping.Lock()
	defer c.stepping.Unlock()
	c.mu.Lock()
	paused := c.paused
	c.mu.Unlock()
	if paused && !evenIfPaused {
		return "", nil
	}
	s, err := c.read(ctx)
	if err != nil {
		return "", err
	}

	c.mu.Lock()
	s.targetDown, s.handleLost = c.faults[TargetDown], c.faults[HandleLost]
	due := slices.Concat(s.uploadMoves(), s.contentMoves(), s.snapshotMoves(), s.backupMoves(), c.vmMoves(), s.restoreMoves(), s.volumeMoves())
	due = slices.DeleteFunc(due, func(m move) bool { return c.held[m.name] })
	c.mu.Unlock()
	// A move that fails, as when a webhook is down, holds up no other.
	for _, m := range due {
		c.mu.Lock()
		race := c.before[m.name]
		delete(c.before, m.name)
		c.mu.Unlock()
		if race != nil {
			race()
		}
		failed := m.make(ctx)
		if failed == nil {
			return m.name, nil
		}
		err = errors.Join(err, failed)
	}
	return "", err
}
