package migration

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// RemoveMarks takes the bar off every VMI, its finalizers off the bar's policy, and the
// annotation cancellation.harvesterhci.io/last-migration off every VM. Call it when
// uninstalling, after the last controller has stopped. A bar whose target is being deleted
// and still runs is all that keeps the guest out of that pod: it stays, and is an error.
// With Options.Namespace it leaves the finalizer that the manifests gave the policy.
func (c *Controller) RemoveMarks(ctx context.Context) error {
	vmis, err := kubevirt.VMIs.List(ctx, c.client, c.opts.Namespace, kube.HasLabel(policy.LabelBarred))
	failures := []error{kube.UnlessAbsent(err)}
	for _, vmi := range vmis {
		failures = append(failures, retry.OnError(retry.DefaultRetry, kube.IsStale, func() error { return c.liftBar(ctx, kube.Key(vmi)) }))
	}
	// Behind a bar that is left, only a pinned policy lets an abort end.
	if failures = append(failures, c.sweepHolds(ctx)); errors.Join(failures...) == nil && c.opts.Namespace == "" && !c.opts.DryRun {
		failures = append(failures, retry.OnError(retry.DefaultRetry, kube.IsStale, func() error { return policy.Unpin(ctx, c.client, true) }))
	}
	vms, err := kubevirt.VMs.List(ctx, c.client, c.opts.Namespace, kube.All)
	failures = append(failures, kube.UnlessAbsent(err))
	for _, vm := range vms {
		if _, marked := vm.Annotations[annotationStatus]; marked {
			failures = append(failures, retry.OnError(retry.DefaultRetry, kube.IsStale, func() error { return c.dropStatus(ctx, kube.Key(vm)) }))
		}
	}
	return errors.Join(failures...)
}

func (c *Controller) liftBar(ctx context.Context, key types.NamespacedName) error {
	vmi, err := kubevirt.VMIs.Get(ctx, c.client, key.Namespace, key.Name)
	if vmi == nil {
		return err
	}
	m := guest.Migration{UID: types.UID(vmi.Labels[policy.LabelBarred]), VMI: vmi}
	if m.Pods, err = kubevirt.Launchers(ctx, c.client, key.Namespace, vmi.UID); err != nil {
		return err
	}
	// Under a hold, the target's deletion may still be on its way.
	holds, err := policy.Holds(ctx, c.client)
	if err != nil {
		return err
	}
	if m.AwaitsPorts() && m.TargetRuns() && (m.TargetLauncher().DeletionTimestamp != nil || slices.Contains(holds, holdOf(vmi))) {
		return fmt.Errorf("%s keeps its bar, and needs the policy %s, until %s has stopped: try again then",
			kubevirt.VMIs.RefTo(vmi), policy.Bar.Name, kube.Pods.RefTo(m.TargetLauncher()))
	}
	_, err = kubevirt.VMIs.Patch(ctx, c.client, vmi, kube.Fields{"metadata": kube.Fields{"labels": kube.Fields{policy.LabelBarred: nil}}})
	return err
}

func (c *Controller) dropStatus(ctx context.Context, key types.NamespacedName) error {
	vm, err := kubevirt.VMs.Get(ctx, c.client, key.Namespace, key.Name)
	if vm != nil {
		_, err = kubevirt.VMs.Patch(ctx, c.client, vm, kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{annotationStatus: nil}}})
	}
	return err
}
