package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
)

func sweepCommand(s *session) *cobra.Command {
	progress := &follower{printer: &s.printer}
	var repair bool
	command := &cobra.Command{
		Use:   "sweep",
		Short: "Find the attachments that nothing will clean up",
		Long: `Find the attachments that nothing will clean up: those of a node that is gone,
Longhorn tickets with no VolumeAttachment, and volumes attached twice with no
migration. It also shows a detach or a migration that the storage has yet to finish.
It looks at the whole cluster, and the exit code is 5 if anything remains.

With --repair it removes unused tickets, and the unused VolumeAttachments of
fenced nodes. It then waits for the storage to finish. It never stops a pod.`,
		Example: "  kubectl belay sweep\n  kubectl belay sweep --repair --dry-run",
		Args:    cobra.NoArgs,
		RunE:    s.connected(func(ctx context.Context, _ []string) error { return s.sweep(ctx, progress, repair) }),
	}
	progress.bind(command.Flags())
	command.Flags().BoolVar(&repair, "repair", false, "Remove what is proven unused")
	return command
}

func (s *session) sweep(ctx context.Context, f *follower, repair bool) error {
	if err := f.check(); err != nil {
		return err
	}
	backend, err := longhorn.New(s.host, longhorn.Options{})
	if err != nil {
		return err
	}
	releaser, err := volume.NewReleaser(s.host, volume.ReleaseOptions{
		Backends: []volume.Backend{backend}, Evidence: s.evidence, DeleteAttachments: repair, RemoveOrphans: repair, DryRun: f.dryRun,
	})
	if err != nil {
		return err
	}
	first, err := releaser.Sweep(ctx)
	f.note(first)
	if err != nil {
		return err
	}
	if repair && !f.dryRun && !swept(first) {
		err = f.follow(ctx, func(ctx context.Context) (belay.Progress, error) {
			progress, err := releaser.Sweep(ctx)
			progress.Done = swept(progress)
			return progress, err
		})
	}
	err = errors.Join(err, s.result(f.view(), func() {
		if s.sayBlockers(f.Blockers); len(f.Blockers) == 0 && f.Done {
			s.say("Nothing is left over.")
		}
	}))
	if err == nil && len(f.Blockers) > 0 {
		return exitQuietly(exitBlocked)
	}
	return err
}

// swept reports whether nothing is left to wait for. A sweep asks for a long pause
// when all that is left waits for a person.
func swept(progress belay.Progress) bool {
	return len(progress.Actions) == 0 && (progress.Done || progress.RequeueAfter > longestPause)
}
