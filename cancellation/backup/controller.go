package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/volume"
)

// Stage is the one at which a Controller takes part in a token. After a cancel
// it deletes nothing until every participant of an earlier stage has stopped.
const Stage = 10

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
	client  *kube.Client
	tokens  *cancellation.Manager
	volumes *volume.Reader
	writer  *engine.Writer
	opts    Options
}

// New returns a Controller. It does no I/O.
func New(host belay.Host, tokens *cancellation.Manager, opts Options) (*Controller, error) {
	if tokens == nil {
		return nil, errors.New("backup: a cancellation.Manager is required")
	}
	if opts.Timeout < 0 {
		return nil, fmt.Errorf("backup: the option Timeout is %s, and must not be negative", opts.Timeout)
	}
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	volumes, err := volume.NewReader(host)
	if err != nil {
		return nil, err
	}
	return &Controller{client: client, tokens: tokens, volumes: volumes, writer: engine.NewWriter(client, opts.DryRun), opts: opts}, nil
}

// Step advances the VirtualMachineBackup of that name, which may be gone, and any
// earlier one of the same name that has not settled. Call it when the backup or
// its token changes, and again after Progress.RequeueAfter.
//
// It is done when the token has its outcome. A backup that has finished gets no
// token.
func (c *Controller) Step(ctx context.Context, key types.NamespacedName) (belay.Progress, error) {
	return c.step(ctx, harvester.Backups.Kind, key)
}

// StepRestore is Step for a VirtualMachineRestore.
func (c *Controller) StepRestore(ctx context.Context, key types.NamespacedName) (belay.Progress, error) {
	return c.step(ctx, harvester.Restores.Kind, key)
}

// Abort cancels the VirtualMachineBackup of that name, opening its token if need
// be, and takes one step. It does not wait: the token's outcome says how it ended.
//
// For a backup that has finished the error is cancellation.ErrNothingToAbort. Aborting twice
// is no error.
func (c *Controller) Abort(ctx context.Context, key types.NamespacedName, reason string) (belay.Progress, error) {
	return c.abort(ctx, harvester.Backups.Kind, key, reason)
}

// AbortRestore is Abort for a VirtualMachineRestore. If that replaces a VM, or its
// new VM has booted, the error is a *cancellation.CommittedError, which says so.
func (c *Controller) AbortRestore(ctx context.Context, key types.NamespacedName, reason string) (belay.Progress, error) {
	return c.abort(ctx, harvester.Restores.Kind, key, reason)
}

func (c *Controller) step(ctx context.Context, kind string, key types.NamespacedName) (belay.Progress, error) {
	return engine.Step(ctx, c.client, func(ctx context.Context) (belay.Progress, error) {
		subjects, err := c.named(ctx, kind, key)
		var tally engine.Tally
		if tally.Check(err) {
			for _, subject := range subjects {
				p := pass{Controller: c, subject: subject}
				tally.Add(p.run(ctx))
			}
		}
		return tally.Result()
	})
}

func (c *Controller) abort(ctx context.Context, kind string, key types.NamespacedName, reason string) (belay.Progress, error) {
	subjects, err := c.named(ctx, kind, key)
	if err != nil {
		return belay.Progress{RequeueAfter: latest}, err
	}
	if len(subjects) == 0 {
		return owner.NothingToAbort("there is no %s", subjectOf(kind, key).Ref())
	}
	p := pass{Controller: c, subject: subjects[len(subjects)-1], abort: owner.Cancel(cancellation.CauseRequested, reason)}
	progress, err := p.run(ctx)
	if p.finished != "" || p.token.Outcome == cancellation.Completed {
		_, over := owner.NothingToAbort("%s %s", p.subject.Ref(), cmp.Or(p.finished, "has finished"))
		return progress, errors.Join(over, err)
	}
	return p.owner().Aborted(progress, err)
}

// named returns the operations that have had the name, the latest last.
func (c *Controller) named(ctx context.Context, kind string, key types.NamespacedName) ([]cancellation.Subject, error) {
	tokens, err := c.tokens.Find(ctx, subjectOf(kind, key).Ref())
	if err != nil {
		return nil, err
	}
	live, err := c.liveUID(ctx, kind, key)
	return owner.Subjects(subjectOf(kind, key), tokens, live), err
}

func (c *Controller) liveUID(ctx context.Context, kind string, key types.NamespacedName) (types.UID, error) {
	if kind == harvester.Backups.Kind {
		backup, err := harvester.Backups.Get(ctx, c.client, key.Namespace, key.Name)
		if backup == nil {
			return "", err
		}
		return backup.UID, nil
	}
	restore, err := harvester.Restores.Get(ctx, c.client, key.Namespace, key.Name)
	if restore == nil {
		return "", err
	}
	return restore.UID, nil
}

func subjectOf(kind string, key types.NamespacedName) cancellation.Subject {
	return cancellation.Subject{APIVersion: harvester.GroupVersion.String(), Kind: kind, Namespace: key.Namespace, Name: key.Name}
}
