package teardown

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func (c *Controller) act(ctx context.Context, s *snapshot, d decision) (belay.Progress, error) {
	var tally engine.Tally
	if len(d.blockers) > 0 {
		tally.Wait(c.opts.Interval, d.blockers...)
	}
	if d.incomplete {
		tally.Wait(claimPatience * c.opts.Interval)
	}
	for _, op := range d.cancel {
		tally.Add(c.cancel(ctx, op, s))
	}
	for _, obj := range d.hold {
		progress, err := c.editor.Add(ctx, obj, holdOf(s.vm.UID))
		if errors.Is(err, finalizer.ErrTooLate) {
			progress, err = belay.Progress{RequeueAfter: c.opts.Interval}, nil
		}
		tally.Add(progress, err)
	}
	for _, stages := range c.guards.plans(s, d) {
		if plan, err := finalizer.NewPlan(stages...); tally.Check(err) {
			tally.Add(withQuotaRemedy(c.editor.Step(ctx, plan)))
		}
	}
	progress, err := tally.Result()
	// Done takes a later look that finds nothing to write.
	wrote := len(progress.Actions) > 0 && !c.opts.DryRun
	if wrote || progress.Done && len(d.cancel)+len(d.release) > 0 {
		progress.Done, progress.RequeueAfter = false, engine.Soon
	}
	return progress, err
}

// plans puts the removals that are due in teardown's order. A migration that has
// outlived its VMI has a plan of its own, as the VM may be a later one.
func (g *Guards) plans(s *snapshot, d decision) (plans [][]finalizer.Stage) {
	override := func(kind string, guard finalizer.Guard) finalizer.Stage {
		return finalizer.Stage{Name: "free " + kind, Guard: guard, Remove: slices.DeleteFunc(slices.Clone(d.override), func(r finalizer.Removal) bool {
			return r.Object.Kind != kind
		})}
	}
	release := func(kind string) finalizer.Stage {
		stage := finalizer.Stage{Name: "release " + kind}
		for _, obj := range d.release {
			if obj.Kind == kind {
				stage.Remove = append(stage.Remove, finalizer.Removal{Object: obj, Finalizer: holdOf(s.vm.UID)})
			}
		}
		return stage
	}
	for _, stages := range [][]finalizer.Stage{
		{override(kubevirt.Migrations.Kind, g.ofMigration())},
		{override(kubevirt.VMIs.Kind, g.ofVMI()), release(kube.Claims.Kind), override(kube.Claims.Kind, g.ofClaim()), release(kubevirt.VMs.Kind)},
	} {
		if stages = slices.DeleteFunc(stages, func(stage finalizer.Stage) bool { return len(stage.Remove) == 0 }); len(stages) > 0 {
			plans = append(plans, stages)
		}
	}
	return plans
}

// releaseOrphans frees claims of one namespace from VMs that have gone, as when
// someone stripped a VM's own hold, and returns the holders that exist. The
// claims were read first, so a VM that holds one cannot be too new to be listed.
func (c *Controller) releaseOrphans(ctx context.Context, tally *engine.Tally, claims ...*corev1.PersistentVolumeClaim) (holders []types.NamespacedName) {
	claims = slices.DeleteFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool { return len(holdingVMs(claim)) == 0 })
	if len(claims) == 0 {
		return nil
	}
	vms, err := kubevirt.VMs.List(ctx, c.client, claims[0].Namespace, kube.All)
	if !tally.Check(kube.UnlessAbsent(err)) {
		return nil
	}
	living := map[types.UID]types.NamespacedName{}
	for _, vm := range vms {
		living[vm.UID] = kube.Key(vm)
	}
	for _, claim := range claims {
		for _, uid := range holdingVMs(claim) {
			if vm, lives := living[uid]; lives {
				holders = append(holders, vm)
			} else {
				tally.Add(c.editor.Remove(ctx, object(kube.Claims, claim), holdOf(uid)))
			}
		}
	}
	return holders
}
