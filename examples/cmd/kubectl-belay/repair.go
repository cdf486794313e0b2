package main

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// The repairs, as the command line names them.
const (
	extraEngine       = "extra-engine"
	leftoverMigration = "leftover-migration"
	stalledMigration  = "stalled-migration"
	stuckAttachment   = "attachment"
)

var (
	repairs        = []string{extraEngine, leftoverMigration, stalledMigration, stuckAttachment}
	kindVolume     = kind{name: "Volume", short: "volume", groupVersion: lh.GroupVersion, clusterWide: true}
	kindAttachment = kind{name: "VolumeAttachment", short: "va", groupVersion: kube.Attachments.GVR.GroupVersion(), clusterWide: true}
)

type repairer struct {
	*session
	progress  follower
	keep      string
	confirmed bool
}

type step = func(context.Context) (belay.Progress, error)

func repairCommand(s *session) *cobra.Command {
	r := &repairer{session: s, progress: follower{printer: &s.printer}}
	command := &cobra.Command{
		Use:   "repair REPAIR KIND/NAME",
		Short: "End a state that Longhorn or Kubernetes cannot leave by itself",
		Long: `End a state that Longhorn or Kubernetes cannot leave by itself, and wait until that is
verified. Each repair refuses unless it is proven safe, and none stops a pod.

  extra-engine        delete the extra one of two active engines
  leftover-migration  blank the field that keeps an unused volume attaching and detaching
  stalled-migration   end a volume's migration whose source engine died; needs --keep
  attachment          on a fenced node, delete an unused VolumeAttachment, or free
                      a deleted one once the storage has detached

KIND is pvc, or volume for Longhorn's own name of it. For attachment it is volumeattachment.`,
		Example: "  kubectl belay repair extra-engine pvc/db-0-root --dry-run\n  kubectl belay repair stalled-migration pvc/db-0-root --keep node-2",
		Args:    cobra.MaximumNArgs(3),
		RunE:    s.connected(r.run),
	}
	r.progress.bind(command.Flags())
	command.Flags().StringVar(&r.keep, "keep", "", "For stalled-migration: the `node` where the workload is to run")
	command.Flags().BoolVarP(&r.confirmed, "yes", "y", false, "Ask for no confirmation")
	return command
}

func (r *repairer) run(ctx context.Context, args []string) error {
	if len(args) == 0 || !slices.Contains(repairs, args[0]) {
		return fail(exitUsage, "expected REPAIR KIND/NAME, where REPAIR is one of %s", strings.Join(repairs, ", "))
	}
	repair, kinds := args[0], []kind{kindClaim, kindVolume}
	if repair == stuckAttachment {
		kinds = []kind{kindAttachment}
	}
	t, err := parseTarget(args[1:], r.namespace, kinds...)
	if err != nil {
		return err
	}
	if (repair == stalledMigration) != (r.keep != "") {
		return fail(exitUsage, "--keep NODE goes with stalled-migration, and with no other repair")
	}
	if err := r.progress.check(); err != nil {
		return err
	}
	claim, err := r.find(ctx, t)
	if err != nil {
		return err
	}
	rehearse, err := r.step(repair, claim, true)
	if err != nil {
		return err
	}
	planned, err := rehearse(ctx)
	if err != nil {
		return err
	}
	if refused := len(planned.Actions) == 0 && slices.ContainsFunc(planned.Blockers, refuses); refused || planned.Done && len(planned.Actions) == 0 || r.progress.dryRun {
		r.progress.note(planned)
		return r.report("Nothing to repair.", refused)
	}
	if !r.confirmed {
		for _, action := range planned.Actions {
			writeLine(r.ErrOut, "This will %s", action)
		}
		for _, blocker := range planned.Blockers {
			writeLine(r.ErrOut, "It is held by %s", blocker)
		}
		if err := r.typed(ctx, t.kind.name, t.Name); err != nil {
			return err
		}
	}
	act, err := r.step(repair, claim, false)
	if err != nil {
		return err
	}
	return errors.Join(r.progress.follow(ctx, act), r.report("Repaired, and verified.", false))
}

// refuses reports whether a person must act before the repair can.
func refuses(b belay.Blocker) bool {
	return slices.Contains([]belay.Reason{
		longhorn.ReasonRepairRefused, longhorn.ReasonRemovalRefused, belay.ReasonPodRunning, belay.ReasonFencingRequired,
		volume.ReasonWouldHandOver, volume.ReasonUnverified, volume.ReasonPVMissing, volume.ReasonDetachFailing,
		volume.ReasonStillMounted, volume.ReasonPluginMissing,
	}, b.Reason)
}

func (r *repairer) report(done string, refused bool) error {
	f := &r.progress
	err := r.result(f.view(), func() {
		if r.sayBlockers(f.Blockers); f.Done && (!f.dryRun || len(f.Actions) == 0) {
			r.say("%s", done)
		}
	})
	switch {
	case err != nil:
		return err
	case refused:
		return fail(exitRefused, "the repair is refused, and nothing was changed")
	case f.dryRun && len(f.Actions) == 0 && !f.Done:
		return exitQuietly(exitBlocked)
	}
	return nil
}

// find checks that the target exists. For a Longhorn volume it returns the claim, through
// which a repair learns what uses it.
func (r *repairer) find(ctx context.Context, t target) (types.NamespacedName, error) {
	if t.kind != kindVolume {
		_, err := r.get(ctx, t)
		return t.NamespacedName, err
	}
	pvs, err := kube.Volumes.List(ctx, &kube.Client{Host: r.host}, "", kube.All)
	if err != nil {
		return types.NamespacedName{}, err
	}
	for _, pv := range pvs {
		if v, _ := volume.FromPV(pv); v.Driver == lh.Driver && v.Handle == t.Name && v.Claim.Name != "" {
			return v.Claim, nil
		}
	}
	return types.NamespacedName{}, fail(exitNotFound, "no claim is bound to a Longhorn volume %s. If the volume exists, create a PV and a PVC for it in Longhorn's UI", t.Name)
}

func (r *repairer) step(repair string, key types.NamespacedName, dryRun bool) (step, error) {
	backend, err := longhorn.New(r.host, longhorn.Options{DryRun: dryRun})
	if err != nil {
		return nil, err
	}
	if repair == stuckAttachment {
		releaser, err := volume.NewReleaser(r.host, volume.ReleaseOptions{
			Backends: []volume.Backend{backend}, Evidence: r.evidence, DeleteAttachments: true, DryRun: dryRun,
		})
		return func(ctx context.Context) (belay.Progress, error) { return r.detach(ctx, releaser, key.Name) }, err
	}
	fix, err := longhorn.NewRepairer(r.host, backend, longhorn.RepairOptions{Evidence: r.evidence})
	return func(ctx context.Context) (belay.Progress, error) {
		switch repair {
		case extraEngine:
			return fix.RemoveExtraEngine(ctx, key)
		case leftoverMigration:
			return fix.ClearMigration(ctx, key)
		}
		return fix.KeepOnly(ctx, key, r.keep)
	}, err
}

// detach is done only once the VolumeAttachment has gone, and the storage has let go too.
func (r *repairer) detach(ctx context.Context, releaser *volume.Releaser, name string) (belay.Progress, error) {
	object, err := kube.Attachments.Get(ctx, &kube.Client{Host: r.host}, "", name)
	if err != nil {
		return belay.Progress{}, err
	}
	if object == nil || object.DeletionTimestamp == nil || !slices.Contains(object.Finalizers, kube.AttacherFinalizer(object.Spec.Attacher)) {
		return releaser.Detach(ctx, name)
	}
	if evidence, err := r.evidence.Evidence(ctx, object.Spec.NodeName); err != nil {
		return belay.Progress{}, err
	} else if evidence == nil {
		return releaser.Detach(ctx, name)
	}
	progress, err := releaser.RemoveFinalizer(ctx, name)
	progress.Done = false
	return progress, err
}
