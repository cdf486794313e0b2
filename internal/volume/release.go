package volume

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
)

const (
	pollInterval  = time.Second
	sweepInterval = 30 * time.Second
)

// ReleaseOptions are described in the public package.
type ReleaseOptions struct {
	Backends          []Backend
	Evidence          fencing.Reader
	DeleteAttachments bool
	RemoveOrphans     bool
	FinalizerGrace    time.Duration
	DryRun            bool
}

// Releaser takes volumes off nodes that no longer use them. The public package describes it.
type Releaser struct {
	inspector     *Inspector
	client        *kube.Client
	allowedWrites allowedWrites
	dryRun        bool
	writer        *engine.Writer
	editor        *finalizer.Editor
}

// NewReleaser returns a Releaser. It does no I/O.
func NewReleaser(host belay.Host, opts ReleaseOptions) (*Releaser, error) {
	inspector, err := NewInspector(host, InspectOptions{Backends: opts.Backends, Evidence: opts.Evidence})
	if err != nil {
		return nil, err
	}
	if opts.RemoveOrphans && len(opts.Backends) == 0 {
		return nil, errors.New("volume.ReleaseOptions.RemoveOrphans needs a backend to remove them from")
	}
	var allow []string
	for _, backend := range opts.Backends {
		allow = append(allow, kube.AttacherFinalizer(backend.Driver()))
	}
	editor, err := finalizer.NewEditor(host, finalizer.Options{Allow: allow, Grace: opts.FinalizerGrace, DryRun: opts.DryRun})
	if err != nil {
		return nil, err
	}
	client := inspector.reader.client
	return &Releaser{
		inspector: inspector, client: client, writer: engine.NewWriter(client, opts.DryRun), editor: editor, dryRun: opts.DryRun,
		allowedWrites: allowedWrites{deleteAttachments: opts.DeleteAttachments, removeOrphans: opts.RemoveOrphans},
	}, nil
}

// Step releases the volumes of a node, which may have been deleted. It is done
// when none has a pod, a VolumeAttachment or a trace in its backend there.
func (r *Releaser) Step(ctx context.Context, node string) (belay.Progress, error) {
	if node == "" {
		return belay.Progress{}, errors.New("release volumes: the node's name is empty")
	}
	return engine.Step(ctx, r.client, func(ctx context.Context) (belay.Progress, error) {
		c, err := r.inspector.listAll(ctx, node)
		if err != nil {
			return belay.Progress{}, err
		}
		reports := slices.DeleteFunc(c.reports(), func(report Report) bool { return len(report.holding(report.Attachments[0])) == 0 })
		if reports, err = r.inspector.finish(ctx, reports, func(Attachment) bool { return true }); err != nil {
			return belay.Progress{}, err
		}
		return r.release(ctx, reports, pollInterval, func(Report, Attachment) bool { return true })
	})
}

// Detach is Step for one VolumeAttachment, which may have gone already.
func (r *Releaser) Detach(ctx context.Context, attachment string) (belay.Progress, error) {
	reports, err := r.inspector.All(ctx)
	if err != nil {
		return engine.Result(belay.Progress{RequeueAfter: pollInterval}, err)
	}
	return r.release(ctx, reports, pollInterval, func(_ Report, a Attachment) bool { return a.Ref().Name == attachment })
}

// Sweep finds what nothing will clean up, and repairs what the options allow.
func (r *Releaser) Sweep(ctx context.Context, nodes ...string) (belay.Progress, error) {
	reports, err := r.inspector.All(ctx)
	if err != nil {
		return engine.Result(belay.Progress{RequeueAfter: sweepInterval}, err)
	}
	inScope := func(a Attachment) bool { return len(nodes) == 0 || slices.Contains(nodes, a.Node) }
	progress, err := r.release(ctx, reports, sweepInterval, func(report Report, a Attachment) bool {
		return inScope(a) && (len(report.findings(a)) > 0 || report.leaving(a))
	})
	for _, report := range reports {
		if left := report.abandonedMigration(); len(left) > 0 && (len(nodes) == 0 || slices.ContainsFunc(report.Attachments, inScope)) {
			progress.Done, progress.RequeueAfter = false, pollInterval
			progress.Blockers = append(progress.Blockers, left...)
		}
	}
	progress.Blockers = withoutRepeats(progress.Blockers)
	return progress, err
}

// release works on the chosen attachments. One that fails holds up no other.
func (r *Releaser) release(ctx context.Context, reports []Report, wait time.Duration, chosen func(Report, Attachment) bool) (belay.Progress, error) {
	var total belay.Progress
	var errs []error
	for _, report := range reports {
		for _, a := range report.Attachments {
			if !chosen(report, a) {
				continue
			}
			if write := r.allowedWrites.candidate(report, a); write != removeNothing && ctx.Err() == nil {
				progress, err := engine.Result(r.writer.Write(kube.Live(ctx), r.remove(write, report, a)))
				total.Actions = append(total.Actions, progress.Actions...)
				total.Blockers = append(total.Blockers, progress.Blockers...)
				errs = append(errs, err)
				if len(progress.Blockers) == 0 && !r.dryRun {
					wait = pollInterval
				}
			}
			if report.leaving(a) && (a.Object == nil || a.Object.Status.DetachError == nil) {
				wait = pollInterval
			}
			total.Blockers = append(append(total.Blockers, report.findings(a)...), report.holding(a)...)
		}
	}
	err := errors.Join(errs...)
	total.Blockers = withoutRepeats(total.Blockers)
	// What was just written is verified by the next step.
	if total.Done = err == nil && len(total.Blockers)+len(total.Actions) == 0; !total.Done {
		total.RequeueAfter = wait
	}
	return total, err
}

// remove plans one write, which reading its volume again must lead to as well.
func (r *Releaser) remove(what removal, report Report, a Attachment) engine.Write {
	v, node, backend := report.Volume, a.Node, r.inspector.backends[report.Volume.Driver]
	write := engine.Write{Confirm: func(ctx context.Context) (blockers []belay.Blocker, err error) {
		if report, err = r.inspector.Reread(ctx, v, node); err != nil {
			return nil, err
		}
		now, blockers := r.allowedWrites.decide(report, node)
		if a, _ = report.On(node); now != what && len(blockers) == 0 {
			return nil, kube.ErrChanged
		}
		return blockers, nil
	}}
	switch what {
	case removeOrphan:
		write.Action = belay.Action{Verb: "unpublish", Object: report.Backend.Ref(), Detail: "from node " + node}
		write.Delegate = func(ctx context.Context) (belay.Progress, error) { return backend.Unpublish(ctx, report.Backend, node) }
	case removeLock:
		write.Action = belay.Action{Verb: "unlock", Object: a.Ref(), Detail: "left on node " + node}
		write.Delegate = func(ctx context.Context) (belay.Progress, error) {
			if backend, ok := backend.(unlocker); ok {
				return backend.Unlock(ctx, v.Handle, node)
			}
			return belay.Progress{Blockers: a.lock()}, nil
		}
	default:
		write.Action = belay.Action{Verb: "delete", Object: a.Ref(), Detail: fmt.Sprintf("no pod wants volume %s on node %s, which is fenced", v.PV, node)}
		write.Target = kube.Attachments.Reference(a.Object)
		write.Do = func(ctx context.Context) error { return kube.Attachments.Delete(ctx, r.client, a.Object) }
	}
	return write
}

// unlocker is a Backend whose Unpublish takes a lock.
type unlocker interface {
	Unlock(ctx context.Context, handle, node string) (belay.Progress, error)
}
