package backup

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/volume"
)

// stage is the one at which a Controller takes part in a token. After a cancel
// it deletes nothing until every participant of an earlier stage has stopped.
const stage = 10

// Options configure a Controller. The zero value sets no deadline, and never
// deletes a VM.
type Options struct {
	// Timeout, if set, is a hard deadline for every backup and restore, from the
	// opening of its token.
	Timeout time.Duration
	// DeleteRestoredVM lets an abort delete the VM that a restore has made and
	// that has not booted. Without it, a cancelled restore goes on.
	DeleteRestoredVM bool

	// Namespace limits Run to one namespace's backups and restores.
	Namespace string
	// DryRun makes no write, not even to a token, and returns the actions unmade.
	DryRun bool
}

// Controller owns the tokens of backups and restores. Its methods may be called
// from any goroutine, and by several processes at once.
type Controller struct {
	client      *kube.Client
	volumes     *volume.Reader
	mayDeleteVM bool
	backups     *operation.Controller
	restores    *operation.Controller
}

// New returns a Controller. It does no I/O.
func New(host belay.Host, tokens *cancellation.Manager, opts Options) (*Controller, error) {
	c, participant := &Controller{mayDeleteVM: opts.DeleteRestoredVM}, cancellation.Participant{Name: "backup", Stage: stage}
	var err error
	if c.backups, err = operation.New(host, tokens, operation.Description[harvester.Backup]{
		Resource: backups, Observe: c.observeBackup, Participant: participant, Timeout: opts.Timeout, Namespace: opts.Namespace, DryRun: opts.DryRun,
	}); err != nil {
		return nil, fmt.Errorf("backup: %w", err)
	}
	if c.restores, err = operation.New(host, tokens, operation.Description[harvester.Restore]{
		Resource: restores, Observe: c.observeRestore, Participant: participant, Timeout: opts.Timeout, Namespace: opts.Namespace, DryRun: opts.DryRun,
	}); err != nil {
		return nil, err
	}
	if c.client, err = kube.NewClient(host); err != nil {
		return nil, err
	}
	if c.volumes, err = volume.NewReader(host); err != nil {
		return nil, err
	}
	return c, nil
}

// Step advances the VirtualMachineBackup of that name, which may be gone, and any
// earlier one of the same name that has not settled. Call it when the backup or
// its token changes, and again after Progress.RequeueAfter.
//
// It is done when the token has its outcome. A backup that has finished gets no
// token.
func (c *Controller) Step(ctx context.Context, key types.NamespacedName) (belay.Progress, error) {
	return c.backups.Step(ctx, key)
}

// StepRestore is Step for a VirtualMachineRestore.
func (c *Controller) StepRestore(ctx context.Context, key types.NamespacedName) (belay.Progress, error) {
	return c.restores.Step(ctx, key)
}

// Abort cancels the VirtualMachineBackup of that name, opening its token if need
// be, and takes one step. It does not wait: the token's outcome says how it ended.
//
// For a backup that has finished the error is cancellation.ErrNothingToAbort. Aborting twice
// is no error.
func (c *Controller) Abort(ctx context.Context, key types.NamespacedName, reason string) (belay.Progress, error) {
	return c.backups.Abort(ctx, key, reason)
}

// AbortRestore is Abort for a VirtualMachineRestore. If that replaces a VM, or its
// new VM has booted, the error is a *cancellation.CommittedError, which says so.
func (c *Controller) AbortRestore(ctx context.Context, key types.NamespacedName, reason string) (belay.Progress, error) {
	return c.restores.Abort(ctx, key, reason)
}

// Run steps every backup and restore until ctx ends. The token manager must be
// running too. It fails only at the start, if the tokens cannot be read. On a
// cluster without Harvester's CRDs it waits for them.
func (c *Controller) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan error)
	go func() { ended <- c.backups.Run(ctx) }()
	go func() { ended <- c.restores.Run(ctx) }()
	err := <-ended
	stop()
	return cmp.Or(err, <-ended)
}

// Subscribe is for a host with queues of its own. It calls enqueue with the key of each backup
// or restore whose token is unsettled, and again whenever a token changes. It must not block.
// Give the key to both Step and StepRestore: the one that finds nothing is done at once.
func (c *Controller) Subscribe(enqueue func(types.NamespacedName)) (unsubscribe func()) {
	backups, restores := c.backups.Subscribe(enqueue), c.restores.Subscribe(enqueue)
	return func() {
		backups()
		restores()
	}
}
