// Package nodedown plays Harvester's node-down controller, which releases the
// VMs of an unready node on a timer and never asks whether it has stopped.
package nodedown

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Author is who the stand-in writes as.
const Author = "harvester-node-down"

// Generation is one of the controller's two designs.
type Generation int

const (
	// Tainting is Harvester 1.7 and later. It taints an Unknown node, leaves the
	// rest to Kubernetes, and strips those taints from a Ready node.
	Tainting Generation = iota
	// Deleting is Harvester 1.3 to 1.6. It deletes an unready node's launchers
	// and their attachments itself.
	Deleting
)

// Options is the setting vm-force-reset-policy. The zero value is Harvester's
// default. Its durations are real ones, which the world scales.
type Options struct {
	Generation Generation
	Disabled   bool
	// Period is 15 s for Tainting and 300 s for Deleting.
	Period time.Duration
	// MigrationTimeout, 180 s, follows the period for Tainting.
	MigrationTimeout time.Duration
}

type controller struct {
	standin.Clients
	world *standin.World
	opts  Options
}

// Start runs the controller for the world's nodes, until the world ends.
func Start(w *standin.World, opts Options) error {
	if opts.Period == 0 {
		opts.Period = map[Generation]time.Duration{Tainting: 15 * time.Second, Deleting: 300 * time.Second}[opts.Generation]
	}
	if opts.MigrationTimeout == 0 {
		opts.MigrationTimeout = 180 * time.Second
	}
	c := &controller{Clients: w.As(Author), world: w, opts: opts}
	runner := w.NewRunner(Author, c.reconcile)
	_, err := w.Watch(standin.Nodes, func(event standin.Event) { runner.Add(event.Object.GetName()) })
	return err
}

func (c *controller) reconcile(ctx context.Context, name string) (time.Duration, error) {
	node, err := c.Kube.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	ready := condition(node, corev1.NodeReady)
	switch {
	case ready == nil || node.DeletionTimestamp != nil:
		return 0, nil
	case c.opts.Generation == Deleting:
		return c.deleteLaunchers(ctx, node, ready)
	default:
		return c.taint(ctx, node, ready)
	}
}

// left returns what remains of a delay that runs from a condition's transition.
func (c *controller) left(node *corev1.Node, from *corev1.NodeCondition, delay time.Duration) time.Duration {
	return c.world.Remaining(fmt.Sprint(Author, node.UID, from.Type, from.Status, from.LastTransitionTime.Unix()), delay)
}

func condition(node *corev1.Node, kind corev1.NodeConditionType) *corev1.NodeCondition {
	i := slices.IndexFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == kind })
	if i < 0 {
		return nil
	}
	return &node.Status.Conditions[i]
}
