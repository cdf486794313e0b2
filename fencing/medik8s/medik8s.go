// Package medik8s fences nodes through FenceAgentsRemediation or
// SelfNodeRemediation, and adopts what NodeHealthCheck started.
//
// SelfNodeRemediation only waits out a watchdog, and has been known to report a
// node that never rebooted: its readings are [fencing.Assumed]. Both operators
// also delete the node's pods by themselves when they think it fenced, whatever
// belay's guards or a heartbeat say.
//
// A remediation counts only for the node's present silence. One that belay asks
// for is stamped with it; any other must have been created after the API server
// last heard from the node. One that is being deleted, has failed or was timed
// out counts for nothing.
//
// Both operators reboot by default. A node that is back with a new boot ID voids the
// evidence, and belay then deletes its own remediation.
package medik8s

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/again"
	"github.com/belay-k8s/belay/fencing/internal/remedy"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/retry"
)

// PowerOn waits this long for an operator to clean up, before it reports that.
const cleanupPolls, cleanupPoll = 12, 250 * time.Millisecond

// Kind is a kind of remediation. Storage Based Remediation is none here: it taints a node
// before anything has stopped, so its success is no evidence.
type Kind string

// The kinds of remediation.
const (
	// FenceAgents runs a fence agent against the node's BMC.
	FenceAgents Kind = "FenceAgentsRemediation"
	// SelfNode has the node's own watchdog reboot it.
	SelfNode Kind = "SelfNodeRemediation"
)

// Options configure the fencer.
type Options struct {
	// Template names the remediation template that requests are made from, as
	// NodeHealthCheck makes them. Without one, the fencer asks for nothing and
	// only adopts.
	Template string
}

// fencer is a [fencing.Fencer] that works through one kind of remediation.
type fencer struct {
	client    *kube.Client
	operator  operator
	namespace string
	template  string
}

// New returns a fencer for the remediations in a namespace: that of their
// templates, which is usually the operator's.
func New(host belay.Host, kind Kind, namespace string, opts Options) (fencing.Fencer, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	operator, ok := operators[kind]
	if kind == "StorageBasedRemediation" {
		return nil, fmt.Errorf("medik8s: %s taints a node before anything has stopped, so its success is no evidence", kind)
	} else if !ok {
		return nil, fmt.Errorf("medik8s: the kind %q is neither %s nor %s", kind, FenceAgents, SelfNode)
	}
	if namespace == "" {
		return nil, errors.New("medik8s: the namespace of the remediations is empty")
	}
	return &fencer{client: client, operator: operator, namespace: namespace, template: opts.Template}, nil
}

// Name returns "fence-agents-remediation" or "self-node-remediation".
func (f *fencer) Name() string { return f.operator.name }

// Strength returns [fencing.Observed] for [FenceAgents], and [fencing.Assumed]
// for [SelfNode].
func (f *fencer) Strength() fencing.Strength { return f.operator.strength }

// Status is [fencing.Rebooted] once a remediation of the present silence has
// ended the node's boot, and never Running: medik8s does not read the power.
// With nothing to adopt and no way to ask, the node is not managed, so that
// failover leaves the node's lock to NodeHealthCheck.
func (f *fencer) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	seen, err := f.observe(ctx, target)
	if err != nil {
		return fencing.Reading{}, err
	}
	reading, err := seen.reading()
	if cannot := f.mayRequest(target); cannot != nil && !seen.current() {
		return fencing.Reading{}, fmt.Errorf("%w, and %s", cannot, reading.Detail)
	}
	reading.Delegated = true
	return reading, err
}

// PowerOff creates a remediation that is named after the node, unless the node
// has one. It replaces belay's own from an earlier silence, and nobody else's.
func (f *fencer) PowerOff(ctx context.Context, target fencing.Target) error {
	return again.IfStale(ctx, func(ctx context.Context) error { return f.remediate(ctx, target) })
}

func (f *fencer) remediate(ctx context.Context, target fencing.Target) error {
	seen, err := f.observe(ctx, target)
	if err != nil {
		return err
	}
	if seen.current() {
		_, err := seen.reading()
		return err
	}
	if err := f.mayRequest(target); err != nil {
		return err
	}
	if err := f.checkSilent(ctx, target); err != nil {
		return err
	}
	if len(seen.remediations) == 0 {
		return f.request(ctx, target)
	}
	for _, r := range seen.remediations {
		if !r.ours() {
			return fmt.Errorf("%s is in the way, and is not belay's to delete: it %s", seen.ref(r), seen.obsolete(r))
		}
	}
	return f.withdraw(ctx, seen.remediations)
}

// PowerOn deletes the remediations that belay asked for, which lifts the
// operator's taints, and fails until they have gone. It cannot start a machine
// that a template with the action "off" has left off.
func (f *fencer) PowerOn(ctx context.Context, target fencing.Target) error {
	var left []*remediation
	withdraw := func(ctx context.Context) error {
		found, err := f.list(ctx, target.Node.Name)
		if err != nil && !errors.Is(err, kube.ErrNotServed) {
			return err
		}
		left = slices.DeleteFunc(found, func(r *remediation) bool { return !r.ours() })
		return f.withdraw(ctx, left)
	}
	for range cleanupPolls {
		if err := again.IfStale(ctx, withdraw); err != nil || len(left) == 0 {
			return err
		}
		if !retry.Sleep(ctx, f.client.Clock, cleanupPoll) {
			break
		}
	}
	return remedy.With(fmt.Errorf("%s is deleted, but its operator has yet to let it go and lift its taint", f.operator.remediations.RefTo(left[0])),
		"Wait. If it lasts, check that the operator runs. SelfNodeRemediation before 0.11 first completes the remediation, and deletes the node's pods: upgrade it.")
}

func (f *fencer) mayRequest(target fencing.Target) error {
	if f.template == "" {
		return fmt.Errorf("%w: with no template it only adopts", fencing.ErrNotManaged)
	}
	if key := f.operator.capable; key != "" && target.Node.Annotations[key] != "true" {
		return fmt.Errorf("%w: node %s cannot reboot itself: it lacks the annotation %s=true", fencing.ErrNotManaged, target.Node.Name, key)
	}
	return nil
}

func (f *fencer) request(ctx context.Context, target fencing.Target) error {
	template, err := f.operator.templates.Get(ctx, f.client, f.namespace, f.template)
	if err != nil {
		return err
	}
	if template == nil {
		return fmt.Errorf("%s does not exist", f.operator.templates.Ref(f.namespace, f.template))
	}
	// The operator would delete the pods of a node that runs.
	if err := checkAgent(template.Spec.Template.Spec, target.Node.Name); err != nil {
		return fmt.Errorf("%s is not used: %w", f.operator.templates.RefTo(template), err)
	}
	// The name makes the request exclusive: of two that race, one is refused.
	_, err = f.operator.remediations.Create(ctx, f.client, &remediation{
		ObjectMeta: metav1.ObjectMeta{
			Name: target.Node.Name, Namespace: f.namespace,
			Labels:      map[string]string{labelOutage: target.Outage()},
			Annotations: map[string]string{annotationNode: target.Node.Name},
		},
		Spec: template.Spec.Template.Spec,
	})
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

// withdraw deletes remediations of belay's.
func (f *fencer) withdraw(ctx context.Context, remediations []*remediation) error {
	for _, r := range remediations {
		// A SelfNodeRemediation that is only deleted no longer reboots the node,
		// yet still deletes its pods when the time is up. From 0.11, this stops it for good.
		if !r.timedOut() && !r.is(conditionSucceeded, metav1.ConditionTrue) {
			stop := kube.Fields{annotationTimedOut: f.client.Clock.Now().UTC().Format(time.RFC3339)}
			var err error
			if r, err = f.operator.remediations.Patch(ctx, f.client, r, kube.Fields{"metadata": kube.Fields{"annotations": stop}}); err != nil {
				return err
			}
		}
		if r.DeletionTimestamp == nil {
			if err := f.operator.remediations.Delete(ctx, f.client, r); err != nil {
				return err
			}
		}
	}
	return nil
}
