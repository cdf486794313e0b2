package main

import (
	"context"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/examples/internal/operations"
)

// workflows are the controllers of everything that can be aborted.
type workflows struct {
	migrations *migration.Controller
	drains     *evacuation.Controller
	backups    *backup.Controller
	// described are those of package operations, by name.
	described map[string]*operation.Controller
}

type workflowOptions struct{ dryRun, deleteVM bool }

func (s *session) newWorkflows(opts workflowOptions) (w workflows, err error) {
	w.migrations, err = migration.New(s.host, s.tokens, migration.Options{
		Evidence: s.evidence, KubeVirtNamespace: s.kubeVirtNamespace, DryRun: opts.dryRun,
	})
	if err != nil {
		return w, err
	}
	w.drains, err = evacuation.New(s.host, s.tokens, w.migrations, evacuation.Options{KubeVirtNamespace: s.kubeVirtNamespace, DryRun: opts.dryRun})
	if err != nil {
		return w, err
	}
	w.described = map[string]*operation.Controller{}
	for _, row := range operations.All {
		if w.described[row.Name], err = row.New(s.host, s.tokens, operations.Options{KubeVirtNamespace: s.kubeVirtNamespace, DryRun: opts.dryRun}); err != nil {
			return w, err
		}
	}
	w.backups, err = backup.New(s.host, s.tokens, backup.Options{DeleteRestoredVM: opts.deleteVM, DryRun: opts.dryRun})
	return w, err
}

// step advances a migration, a backup or a restore.
func (w workflows) step(ctx context.Context, t target) (belay.Progress, error) {
	switch t.kind {
	case kindBackup:
		return w.backups.Step(ctx, t.NamespacedName)
	case kindRestore:
		return w.backups.StepRestore(ctx, t.NamespacedName)
	}
	return w.migrations.Step(ctx, t.NamespacedName)
}

// abort cancels a migration, a backup or a restore.
func (w workflows) abort(ctx context.Context, t target, reason string) (belay.Progress, error) {
	switch t.kind {
	case kindBackup:
		return w.backups.Abort(ctx, t.NamespacedName, reason)
	case kindRestore:
		return w.backups.AbortRestore(ctx, t.NamespacedName, reason)
	}
	return w.migrations.Abort(ctx, t.NamespacedName, reason)
}
