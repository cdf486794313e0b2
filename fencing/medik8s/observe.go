package medik8s

import (
	"context"
	"fmt"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
)

func (f *fencer) observe(ctx context.Context, target fencing.Target) (*snapshot, error) {
	found, err := f.list(ctx, target.Node.Name)
	if err != nil {
		return nil, err
	}
	seen := &snapshot{operator: f.operator, node: target.Node.Name, outage: target.Outage(), remediations: found}
	if slices.ContainsFunc(found, func(r *remediation) bool { return !r.ours() }) {
		node, lease, err := f.readNode(ctx, target)
		if err != nil {
			return nil, err
		}
		seen.lastHeard = lastHeard(node, lease)
	}
	return seen, nil
}

// list returns the node's remediations. NodeHealthCheck may generate their names.
func (f *fencer) list(ctx context.Context, node string) ([]*remediation, error) {
	all, err := f.operator.remediations.List(ctx, f.client, f.namespace, kube.All)
	return slices.DeleteFunc(all, func(r *remediation) bool { return r.node() != node }), err
}

// readNode returns the target's Node and its Lease, which may be nil.
func (f *fencer) readNode(ctx context.Context, target fencing.Target) (*corev1.Node, *coordinationv1.Lease, error) {
	node, err := kube.Nodes.Get(ctx, f.client, "", target.Node.Name)
	if err != nil {
		return nil, nil, err
	}
	if node == nil || node.UID != target.Node.UID {
		return nil, nil, fmt.Errorf("node %s has been deleted", target.Node.Name)
	}
	lease, err := kube.Leases.Get(ctx, f.client, corev1.NamespaceNodeLease, node.Name)
	return node, lease, err
}

// checkSilent refuses a target that is out of date. Acting on it would reboot a
// node that is back, or withdraw the request for a later silence.
func (f *fencer) checkSilent(ctx context.Context, target fencing.Target) error {
	node, lease, err := f.readNode(ctx, target)
	if err != nil {
		return err
	}
	live := fencing.Target{Node: node}
	if lease != nil && lease.Spec.RenewTime != nil {
		live.Renewed = lease.Spec.RenewTime.Time
	}
	if live.Outage() != target.Outage() {
		return fmt.Errorf("node %s has given a sign of life", node.Name)
	}
	return nil
}

// lastHeard returns when the kubelet last wrote its Lease or the Node's status,
// or zero if that is not known. The times in those objects are the node's, which
// may be minutes off. Those of their managed fields are the API server's, like a
// remediation's creationTimestamp.
func lastHeard(node *corev1.Node, lease *coordinationv1.Lease) time.Time {
	if lease == nil {
		return time.Time{}
	}
	renewed := kube.LastWrite(lease, "renewTime")
	if posted := kube.LastWrite(node, "bootID"); !renewed.IsZero() && posted.After(renewed) {
		return posted
	}
	return renewed
}
