package teardown

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

const (
	defaultInterval = 2 * time.Second
	// claimPatience is how many intervals pass between looks for a claim that
	// has yet to be created.
	claimPatience = 15
)

// Options configure a Controller.
type Options struct {
	// Namespace limits Run to one namespace. The default is all.
	Namespace string
	// Allow names other controllers' finalizers that may be removed from a
	// deleted VM's VMI and claims once their guard passes. See [Guards.For]. Those
	// of a migration are always allowed, as nothing else would remove them.
	Allow []string
	// Grace is how long such a finalizer is left to its own controller. The
	// default is a minute.
	Grace time.Duration
	// Evidence tells a fenced node from a silent one. Teardown forces nothing
	// even so: a failover clears a fenced node.
	Evidence fencing.Reader
	// Interval is the time between steps that wait. The default is two seconds.
	Interval time.Duration
	// DryRun returns the actions without making them.
	DryRun bool
}

// Controller holds VMs, and tears them down when they are deleted. Call Run, or
// else call Step when a VM or a migration changes and StepClaim when a claim
// does. Several may run at once.
type Controller struct {
	client *kube.Client
	tokens *cancellation.Manager
	editor *finalizer.Editor
	read   *reader
	guards *Guards
	news   engine.News[types.NamespacedName]
	opts   Options
}

// New returns a Controller. It does no I/O.
func New(host belay.Host, tokens *cancellation.Manager, opts Options) (*Controller, error) {
	if tokens == nil {
		return nil, errors.New("teardown.New: the token manager is nil")
	}
	if opts.Interval < 0 {
		return nil, fmt.Errorf("teardown.Options.Interval is negative: %v", opts.Interval)
	}
	for _, name := range opts.Allow {
		if name != FinalizerClaim && !slices.Contains(migrationFinalizers, name) && !slices.Contains(vmiFinalizers, name) {
			return nil, fmt.Errorf("teardown.Options.Allow names %q, which is not a guarded finalizer of a migration, a VMI or a claim", name)
		}
	}
	opts.Allow = slices.Concat(opts.Allow, migrationFinalizers)
	opts.Interval = cmp.Or(opts.Interval, defaultInterval)
	guards, err := NewGuards(host, GuardOptions{Evidence: opts.Evidence})
	if err != nil {
		return nil, err
	}
	editor, err := finalizer.NewEditor(host, finalizer.Options{Allow: opts.Allow, Grace: opts.Grace, DryRun: opts.DryRun})
	if err != nil {
		return nil, err
	}
	return &Controller{client: guards.read.client, tokens: tokens, editor: editor, read: guards.read, guards: guards, opts: opts}, nil
}

// Step holds a living VM and its claims, or takes a deleted one's teardown as
// far as it can go. The VM may have gone, or never have existed: a migration of
// that name that has outlived its VMI is cleared all the same.
//
// Each new blocker is logged and, if the host has a recorder, is an Event on the VM.
func (c *Controller) Step(ctx context.Context, vm types.NamespacedName) (belay.Progress, error) {
	return engine.Step(ctx, c.client, func(ctx context.Context) (belay.Progress, error) { return c.step(ctx, vm) })
}

func (c *Controller) step(ctx context.Context, vm types.NamespacedName) (belay.Progress, error) {
	var tally engine.Tally
	s, err := c.observe(ctx, vm)
	if tally.Check(err) {
		tally.Add(c.act(ctx, s, decide(s, c.opts.Allow)))
	}
	if err == nil && s.vm == nil {
		claims, err := kube.Claims.List(ctx, c.client, vm.Namespace, kube.All)
		if tally.Check(err) {
			c.releaseOrphans(ctx, &tally, claims...)
		}
	}
	progress, err := tally.Result()
	if err != nil || ctx.Err() != nil {
		return progress, err
	}
	// So that whoever deleted a VM can see why it stays.
	for _, blocker := range c.news.Of(vm, progress.Blockers) {
		c.client.Logger(ctx).Info("Teardown waits", "vm", vm, "blocker", blocker.String())
		if s.vm != nil {
			c.client.Event(kubevirt.VMs.Reference(s.vm), corev1.EventTypeNormal, string(blocker.Reason), blocker.Condition().Message)
		}
	}
	return progress, nil
}

// StepClaim steps the VMs that hold a deleted claim, and releases any hold
// whose VM has gone.
func (c *Controller) StepClaim(ctx context.Context, claim types.NamespacedName) (belay.Progress, error) {
	return engine.Step(ctx, c.client, func(ctx context.Context) (belay.Progress, error) {
		var tally engine.Tally
		seen, err := kube.Claims.Get(ctx, c.client, claim.Namespace, claim.Name)
		if tally.Check(err) && seen != nil && deleting(seen) {
			for _, vm := range c.releaseOrphans(ctx, &tally, seen) {
				tally.Add(c.step(ctx, vm))
				// The VM's step may have read a cache that has yet to show the deletion.
				tally.Wait(c.opts.Interval)
			}
		}
		return tally.Result()
	})
}

// Quiesce cancels a living VM's migrations, and is done when none is left and each
// is verified. Deleting the VM after that takes its volumes from one node, with no
// migration to confirm. It does not stop a new one from starting, and leaves the
// VM's backups alone.
func (c *Controller) Quiesce(ctx context.Context, vm types.NamespacedName) (belay.Progress, error) {
	s, err := c.observeCompute(ctx, vm)
	if err == nil && s.vm != nil {
		s.operations, err = c.operations(ctx, s)
	}
	if err != nil {
		return engine.Failed(err)
	}
	var d decision
	d.stopOperations(s)
	d.awaitTokens(s)
	return c.act(ctx, s, d)
}

// ReleaseHolds removes every hold from the VMs and claims of a namespace, or of
// all if it is empty. To uninstall, stop every Controller, and then call this
// until it is done; otherwise no held object can ever be deleted.
func ReleaseHolds(ctx context.Context, editor *finalizer.Editor, namespace string) (belay.Progress, error) {
	return withQuotaRemedy(editor.ReleaseHolds(ctx, namespace, kube.Claims.GVR, kubevirt.VMs.GVR))
}

// withQuotaRemedy says how to get a hold's removal past Harvester's quota check.
// Harvester refuses any update of a VM that has no pod and could not start, even
// of a deleted VM, unless it is halted.
func withQuotaRemedy(progress belay.Progress, err error) (belay.Progress, error) {
	for i, b := range progress.Blockers {
		if b.Reason == belay.ReasonWebhookDenied && b.Object.Kind == kubevirt.VMs.Kind && strings.Contains(b.Message, harvester.QuotaDenial) {
			progress.Blockers[i].Remedy = fmt.Sprintf(
				`Raise the quota, or halt the VM: kubectl patch virtualmachines.kubevirt.io %q -n %q --type merge -p '{"spec":{"runStrategy":"Halted","running":null}}'.`,
				b.Object.Name, b.Object.Namespace)
		}
	}
	return progress, err
}
