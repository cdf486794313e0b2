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
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

const (
	defaultInterval = 2 * time.Second
	// claimPatience is how many intervals pass between looks for a claim that
	// has yet to be created.
	claimPatience = 15
	// soon is when to verify a step's writes.
	soon = 20 * time.Millisecond
)

// Options configure a Controller.
type Options struct {
	// Namespace limits Run to one namespace. The default is all.
	Namespace string
	// Allow names other controllers' finalizers that may be removed from a
	// deleted VM's VMI and claims once their guard passes: FinalizerVMI,
	// FinalizerVMILegacy, FinalizerVMController or FinalizerClaim.
	// FinalizerMigration and FinalizerSynchronization are always allowed, as
	// nothing else would remove them.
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
	told   *reporter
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
	client := guards.read.client
	return &Controller{
		client: client, tokens: tokens, editor: editor, read: guards.read, guards: guards, opts: opts,
		told: &reporter{client: client, told: map[types.NamespacedName][]belay.Blocker{}},
	}, nil
}

// Step holds a living VM and its claims, or takes a deleted one's teardown as
// far as it can go. The VM may have gone, or never have existed: a migration of
// that name that has outlived its VMI is cleared all the same.
//
// Each new blocker is logged and, if the host has a recorder, is an Event on the VM.
func (c *Controller) Step(ctx context.Context, vm types.NamespacedName) (belay.Progress, error) {
	s, err := c.observe(ctx, vm)
	var progress belay.Progress
	if err == nil {
		progress, err = c.step(ctx, vm.Namespace, s)
	} else {
		progress, err = c.failed(err)
	}
	if err == nil {
		c.told.report(ctx, vm, s.vm, progress.Blockers)
	}
	return progress, err
}

func (c *Controller) step(ctx context.Context, namespace string, s *snapshot) (belay.Progress, error) {
	var tally kube.Tally
	tally.Add(c.act(ctx, s, decide(s, c.opts.Allow)))
	if s.vm == nil {
		claims, err := kube.Claims.List(ctx, c.client, namespace, nil)
		if err == nil {
			_, err = c.releaseOrphans(ctx, &tally, claims...)
		}
		tally.Add(kube.Blocked(belay.Progress{Done: true}, err))
	}
	return tally.Result()
}

// StepClaim steps the VMs that hold a deleted claim, and releases any hold
// whose VM has gone.
func (c *Controller) StepClaim(ctx context.Context, claim types.NamespacedName) (belay.Progress, error) {
	seen, err := kube.Claims.Get(ctx, c.client, claim.Namespace, claim.Name)
	if err != nil {
		return c.failed(err)
	}
	if seen == nil || !deleting(seen) {
		return belay.Progress{Done: true}, nil
	}
	var tally kube.Tally
	holders, err := c.releaseOrphans(ctx, &tally, seen)
	tally.Add(kube.Blocked(belay.Progress{Done: true}, err))
	for _, vm := range holders {
		progress, err := c.Step(ctx, vm)
		// The VM's step may have read a cache that has yet to show the deletion.
		progress.Done, progress.RequeueAfter = false, cmp.Or(progress.RequeueAfter, c.opts.Interval)
		tally.Add(progress, err)
	}
	return tally.Result()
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
		return c.failed(err)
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

// failed is the result of a step that an error cut short.
func (c *Controller) failed(err error) (belay.Progress, error) {
	return kube.Blocked(belay.Progress{RequeueAfter: c.opts.Interval}, err)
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

func (c *Controller) act(ctx context.Context, s *snapshot, d decision) (belay.Progress, error) {
	var tally kube.Tally
	tally.Add(belay.Progress{Done: len(d.blockers) == 0, RequeueAfter: c.opts.Interval, Blockers: d.blockers}, nil)
	tally.Add(belay.Progress{Done: !d.incomplete, RequeueAfter: claimPatience * c.opts.Interval}, nil)
	for _, op := range d.cancel {
		tally.Add(kube.Blocked(c.cancel(ctx, op, s)))
	}
	for _, obj := range d.hold {
		progress, err := c.editor.Add(ctx, obj, holdOf(s.vm.UID))
		if errors.Is(err, finalizer.ErrTooLate) {
			progress, err = belay.Progress{RequeueAfter: c.opts.Interval}, nil
		}
		tally.Add(progress, err)
	}
	for _, removal := range d.override {
		guard, err := c.guards.For(removal.Finalizer)
		if err != nil {
			return c.failed(err)
		}
		tally.Add(c.editor.Override(ctx, removal.Object, removal.Finalizer, guard))
	}
	for _, obj := range d.release {
		tally.Add(withQuotaRemedy(c.editor.Remove(ctx, obj, holdOf(s.vm.UID))))
	}
	progress, err := tally.Result()
	// Done takes a later look that finds nothing to write.
	wrote := len(progress.Actions) > 0 && !c.opts.DryRun
	if wrote || progress.Done && len(d.cancel)+len(d.release) > 0 {
		progress.Done, progress.RequeueAfter = false, soon
	}
	return progress, err
}

// releaseOrphans frees claims of one namespace from VMs that have gone, as when
// someone stripped a VM's own hold, and returns the holders that exist. The
// claims were read first, so a VM that holds one cannot be too new to be listed.
func (c *Controller) releaseOrphans(ctx context.Context, tally *kube.Tally, claims ...*corev1.PersistentVolumeClaim) ([]types.NamespacedName, error) {
	claims = slices.DeleteFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool { return len(holdingVMs(claim)) == 0 })
	if len(claims) == 0 {
		return nil, nil
	}
	vms, err := kubevirt.VMs.List(ctx, c.client, claims[0].Namespace, nil)
	if err != nil && !errors.Is(err, kube.ErrNotServed) {
		return nil, err
	}
	var holders []types.NamespacedName
	for _, claim := range claims {
		for _, uid := range holdingVMs(claim) {
			if i := slices.IndexFunc(vms, func(vm *kubevirt.VM) bool { return vm.UID == uid }); i >= 0 {
				holders = append(holders, types.NamespacedName{Namespace: claim.Namespace, Name: vms[i].Name})
			} else {
				tally.Add(c.editor.Remove(ctx, object(kube.Claims, claim), holdOf(uid)))
			}
		}
	}
	return holders, nil
}
