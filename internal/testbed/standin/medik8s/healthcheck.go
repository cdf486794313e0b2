package medik8s

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// HealthCheckHolder is who the health check holds a node's Lease as.
const HealthCheckHolder = "NodeHealthCheck-workers"

const (
	labelPartOf = "app.kubernetes.io/part-of"
	partOf      = "node-healthcheck-controller"

	leaseSeconds = 11 * 60
	leaseRetry   = time.Minute
)

// HealthCheck is a NodeHealthCheck for all of a world's nodes, with a minHealthy
// of 51%.
type HealthCheck struct {
	Kind     Kind
	Template string
	// LeaseNamespace plays medik8s-leases.
	LeaseNamespace string
	// Unhealthy is how long a node must be unready. The default is 300 s.
	Unhealthy time.Duration
}

type healthCheck struct {
	HealthCheck
	operator
}

// StartHealthCheck runs NodeHealthCheck. Its remediations have generated names,
// as with templates that allow several of one kind, so only the node's Lease
// keeps it from fencing beside another tool.
func StartHealthCheck(w *standin.World, check HealthCheck) error {
	as := check.Kind
	as.operator = "node-healthcheck"
	h := &healthCheck{HealthCheck: check, operator: newOperator(w, as)}
	runner := w.NewRunner(as.operator, h.reconcile)
	_, err := w.Watch(standin.Nodes, func(event standin.Event) { runner.Add(event.Object.GetName()) })
	return err
}

func (h *healthCheck) reconcile(ctx context.Context, name string) (time.Duration, error) {
	node, err := h.Kube.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return 0, ignoreNotFound(err)
	}
	all, err := h.remediations.List(ctx, metav1.ListOptions{})
	if err != nil {
		return 0, err
	}
	// Another tool's remediation is recognised only by having the node's name.
	i := slices.IndexFunc(all.Items, func(r unstructured.Unstructured) bool {
		return r.GetName() == name || r.GetLabels()[labelPartOf] == partOf && r.GetAnnotations()[AnnotationNode] == name
	})
	since, unready := unreadySince(node)
	switch {
	case !unready && i >= 0 && all.Items[i].GetLabels()[labelPartOf] == partOf:
		return h.world.Scaled(cleanupPoll), ignoreNotFound(h.remediations.Delete(ctx, all.Items[i].GetName(), metav1.DeleteOptions{}))
	case !unready:
		return 0, h.release(ctx, name)
	case i >= 0:
		return 0, nil
	}
	if left := h.world.Remaining(fmt.Sprint("unhealthy ", node.UID, since.Unix()), cmp.Or(h.Unhealthy, 300*time.Second)); left > 0 {
		return left, nil
	}
	if enough, err := h.enoughHealthy(ctx); err != nil || !enough {
		return h.world.Scaled(leaseRetry), err
	}
	if held, err := h.acquire(ctx, node); err != nil || !held {
		return h.world.Scaled(leaseRetry), err
	}
	return 0, h.remediate(ctx, name)
}

func unreadySince(node *corev1.Node) (time.Time, bool) {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition.LastTransitionTime.Time, condition.Status != corev1.ConditionTrue
		}
	}
	return time.Time{}, false
}

func (h *healthCheck) enoughHealthy(ctx context.Context) (bool, error) {
	nodes, err := h.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: labels.Set{standin.CellLabel: h.world.Name}.String()})
	healthy := 0
	for i := range nodes.Items {
		if _, unready := unreadySince(&nodes.Items[i]); !unready {
			healthy++
		}
	}
	return healthy*100 >= len(nodes.Items)*51, err
}

func (h *healthCheck) remediate(ctx context.Context, node string) error {
	template, err := h.Dynamic.Resource(h.Kind.Templates).Namespace(h.world.Namespace).Get(ctx, h.Template, metav1.GetOptions{})
	if err != nil {
		return err
	}
	spec, _, _ := unstructured.NestedMap(template.Object, "spec", "template", "spec")
	r := &unstructured.Unstructured{Object: map[string]any{"spec": spec}}
	r.SetGroupVersionKind(h.Kind.Resource.GroupVersion().WithKind(h.Kind.Name))
	r.SetGenerateName(node + "-")
	r.SetLabels(map[string]string{labelPartOf: partOf})
	r.SetAnnotations(map[string]string{AnnotationNode: node})
	_, err = h.remediations.Create(ctx, r, metav1.CreateOptions{})
	return err
}

// acquire takes the node's Lease unless another holder's is valid: not expired,
// and not renewed in the future.
func (h *healthCheck) acquire(ctx context.Context, node *corev1.Node) (bool, error) {
	leases := h.Kube.CoordinationV1().Leases(h.LeaseNamespace)
	now := metav1.NowMicro()
	spec := coordinationv1.LeaseSpec{HolderIdentity: new(HealthCheckHolder), LeaseDurationSeconds: new(int32(leaseSeconds)), AcquireTime: &now, RenewTime: &now}
	lease, err := leases.Get(ctx, "node-"+node.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "node-" + node.Name}, Spec: spec}, metav1.CreateOptions{})
		return true, err
	}
	if err != nil {
		return false, err
	}
	if held := lease.Spec; ptr.Deref(held.HolderIdentity, "") != HealthCheckHolder && held.RenewTime != nil && held.LeaseDurationSeconds != nil {
		if age := time.Since(held.RenewTime.Time); age >= 0 && age <= time.Duration(*held.LeaseDurationSeconds)*time.Second {
			h.world.Logf("NodeHealthCheck finds the Lease of %s held by %s", node.Name, ptr.Deref(held.HolderIdentity, ""))
			return false, nil
		}
	}
	lease.Spec = spec
	_, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
	return true, err
}

func (h *healthCheck) release(ctx context.Context, node string) error {
	leases := h.Kube.CoordinationV1().Leases(h.LeaseNamespace)
	lease, err := leases.Get(ctx, "node-"+node, metav1.GetOptions{})
	if err == nil && ptr.Deref(lease.Spec.HolderIdentity, "") == HealthCheckHolder {
		err = leases.Delete(ctx, lease.Name, metav1.DeleteOptions{})
	}
	return ignoreNotFound(err)
}
