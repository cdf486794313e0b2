// Package maintenance calls off Harvester's maintenance mode before it is reached.
//
// A node that is entering maintenance has a token, the parent of its drain's. An abort
// withdraws the request, uncordons the node, calls the evacuations off and starts the VMs
// that Harvester stopped. It moves no VM back. Package migration must run too, in any
// process: it carries out the aborts of the migrations.
//
// Nothing stops a drain that Harvester has begun. It evicts the VMs again every five
// seconds for up to four minutes, so the abort answers each eviction until they end.
package maintenance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// Reasons why the abort of a maintenance has no outcome yet.
const (
	// ReasonDrainRunning: Harvester's drain may still evict the node's VMs.
	ReasonDrainRunning belay.Reason = "MaintenanceDrainRunning"
	// ReasonRestarting: a VM that Harvester stopped does not run yet.
	ReasonRestarting belay.Reason = "MaintenanceVMRestarting"
)

// Options configure the controller. The zero value aborts nothing unasked.
type Options struct {
	// Timeout, if set, aborts any maintenance that takes longer to reach.
	Timeout time.Duration
	// Quiet is how long no VM must have been evicted for Harvester's drain to count as
	// over. The default is 20 seconds, or four of its retries.
	Quiet time.Duration

	// NodeSelector is a label selector for the nodes to look after, and Namespace the
	// only one in which they have VMs. Both default to all.
	NodeSelector, Namespace string
	// KubeVirtNamespace holds the KubeVirt CR. By default all are searched.
	KubeVirtNamespace string
	// DryRun makes no write, not even to a token, and returns the actions unmade.
	DryRun bool
}

var (
	nodes = operation.Resource{GroupVersionResource: kube.Nodes.GVR, Kind: kube.Nodes.Kind}
	vms   = operation.Resource{GroupVersionResource: kubevirt.VMs.GVR, Kind: kubevirt.VMs.Kind}
)

type observer struct {
	Options
	client   *kube.Client
	tokens   *cancellation.Manager
	drains   *evacuation.Controller
	selector labels.Selector
	// cordoned has the UIDs of the nodes last seen cordoned, with no maintenance.
	cordoned *lru.Cache
	// unheld has, for each node, when KubeVirt last could not clear its marks.
	unheld *lru.Cache
}

// remembered bounds each memory of nodes, since one that is deleted may never be observed again.
const remembered = 1 << 13

func newObserver(opts Options, tokens *cancellation.Manager) *observer {
	return &observer{Options: opts, tokens: tokens, cordoned: lru.New(remembered), unheld: lru.New(remembered)}
}

// New returns the controller, whose keys are the names of nodes. It does no I/O.
func New(host belay.Host, tokens *cancellation.Manager, opts Options) (_ *operation.Controller, err error) {
	if opts.Quiet < 0 {
		return nil, fmt.Errorf("the option Quiet is %s, and must not be negative", opts.Quiet)
	}
	opts.Quiet = cmp.Or(opts.Quiet, 20*time.Second)
	o := newObserver(opts, tokens)
	if o.selector, err = labels.Parse(opts.NodeSelector); err != nil {
		return nil, fmt.Errorf("the option NodeSelector: %w", err)
	}
	if o.client, err = kube.NewClient(host); err != nil {
		return nil, err
	}
	migrations, err := migration.New(host, tokens, migration.Options{Roles: []migration.Role{migration.Owner}, Namespace: opts.Namespace, KubeVirtNamespace: opts.KubeVirtNamespace})
	if err != nil {
		return nil, err
	}
	if o.drains, err = evacuation.New(host, tokens, migrations, evacuation.Options{Namespace: opts.Namespace, KubeVirtNamespace: opts.KubeVirtNamespace}); err != nil {
		return nil, err
	}
	return operation.New(host, tokens, operation.Description[corev1.Node]{
		Resource: nodes, Name: annotations.MaintenanceOperation, Recurs: true, Participant: cancellation.Participant{Name: "maintenance"},
		Observe: o.observe, Timeout: opts.Timeout, DryRun: opts.DryRun,
	})
}

func (o *observer) observe(ctx context.Context, seen operation.Seen[corev1.Node]) (status operation.Status, err error) {
	node := seen.Object
	if node == nil {
		status.Undo = func(context.Context) (operation.Undo, error) { return operation.Undo{Note: "The node is gone."}, nil }
		return status, nil
	}
	s := &snapshot{Options: o.Options, client: o.client, node: node, token: seen.Subject.UID, now: seen.Now, facts: labels.Merge(seen.Facts, nil)}
	if s.withdrawal, err = withdrawalOf(node, s.token); err != nil {
		return status, err
	}
	switch {
	case !o.selector.Matches(labels.Set(node.Labels)):
		status.Finished = "is not among the nodes that this controller looks after"
	case s.withdrawn():
	case harvester.InMaintenance(node):
		status.Finished = "has reached maintenance mode, which Harvester's action Disable Maintenance Mode ends"
	case !harvester.EnteringMaintenance(node):
		status.Finished, status.Note = "is not entering maintenance mode", "Harvester has dropped the request, or someone has withdrawn it. Any cordon stays, and so do stopped VMs."
		status.Lost = true
		if o.cordoned.Remove(node.UID); node.Spec.Unschedulable {
			o.cordoned.Add(node.UID, nil)
		}
	case harvester.Upgrading(node):
		status.Committed = "Harvester is upgrading the node, and may shut down a VM whose evacuation is aborted"
	}
	if status.Finished != "" {
		return status, nil
	}
	if _, cordoned := o.cordoned.Get(node.UID); cordoned && seen.Token.State == "" {
		s.facts[factCordoned] = "true"
	}
	if s.withdrawal != nil && seen.Token.State != cancellation.Cancelled {
		status.Blockers = []belay.Blocker{{
			Reason: ReasonDrainRunning, Object: seen.Subject.Ref(), Message: "The abort of its maintenance lost its token, and is unfinished.",
			Remedy: "Run `kubectl belay abort node/" + node.Name + "`.",
		}}
	}
	// The VMs come first: a VMI that is missing afterwards has really gone.
	if s.vms, status.Incomplete = kubevirt.VMs.List(ctx, o.client, o.Namespace, kube.All); status.Incomplete == nil {
		s.vmis, status.Incomplete = kubevirt.VMIs.List(ctx, o.client, o.Namespace, kube.All)
	}
	s.learn()
	status.Facts, status.Undo = s.facts, func(ctx context.Context) (operation.Undo, error) {
		err := o.observeRest(ctx, s)
		return s.undo(o.drainWrites(s, seen.Token.Cause.Reason)), err
	}
	return status, nil
}

// observeRest reads what only an abort needs.
func (o *observer) observeRest(ctx context.Context, s *snapshot) (err error) {
	all, err := kube.Nodes.List(ctx, o.client, "", kube.All)
	if err != nil {
		return err
	}
	s.others = map[string]time.Time{}
	for _, other := range all {
		if other.UID != s.node.UID && o.selector.Matches(labels.Set(other.Labels)) && asked(other) {
			s.others[other.Name] = began(other)
		}
	}
	if s.drain, err = o.drains.Explain(ctx, s.node.Name); err != nil {
		return err
	}
	for _, e := range s.drain.Evacuations {
		if e.StartedBy == "" {
			continue
		}
		tokens, err := o.tokens.Find(ctx, e.Migration)
		if err != nil {
			return err
		}
		s.migrating = s.migrating || len(tokens) == 0 || tokens[len(tokens)-1].State == cancellation.Active
	}
	unheld, _ := o.unheld.Get(s.node.Name)
	s.unheld, _ = unheld.(time.Time)
	if !slices.ContainsFunc(s.vms, func(vm *kubevirt.VM) bool {
		return s.mayHaveStopped(vm) || vm.Annotations[annotations.RestartedFor] == s.node.Name
	}) {
		return nil
	}
	// A view does not show who halted or started a VM, or when.
	if err := kube.NeedLive(ctx); err != nil {
		return err
	}
	restores, err := harvester.Restores.List(ctx, o.client, o.Namespace, kube.All)
	for _, r := range restores {
		if !r.Status.Complete {
			s.restoring = append(s.restoring, types.NamespacedName{Namespace: r.Namespace, Name: r.Spec.Target.Name})
		}
	}
	return kube.UnlessAbsent(err)
}

// drainWrites returns the two things that an abort has the drain's own controller do.
func (o *observer) drainWrites(s *snapshot, reason string) (callOff, settle operation.Write) {
	drain := belay.Ref{Kind: "Drain", Name: s.node.Name}
	callOff.Action = belay.Action{Verb: "call off", Object: drain, Detail: "clear the marks of its evictions, and abort its migrations"}
	callOff.Do = func(ctx context.Context) error {
		report, err := o.drains.Abort(ctx, s.node.Name, evacuation.AbortOptions{Reason: reason, Hold: true})
		if errors.Is(err, cancellation.ErrNothingToAbort) {
			return kube.ErrChanged
		}
		for _, b := range report.Blockers {
			if b.Reason == evacuation.ReasonHoldUnavailable {
				o.unheld.Add(s.node.Name, s.now)
			}
			if b.Reason == belay.ReasonForbidden {
				return kube.Nodes.Fail("call off the drain of", "", s.node.Name, &apierrors.StatusError{ErrStatus: metav1.Status{Reason: metav1.StatusReasonForbidden, Message: b.String()}})
			}
		}
		return err
	}
	settle.Action = belay.Action{Verb: "settle", Object: drain}
	settle.Do = func(ctx context.Context) error {
		_, err := o.drains.Step(ctx, s.node.Name)
		return err
	}
	return callOff, settle
}
