package nodedown

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
)

// DrainTaint is the first of the two taints.
const DrainTaint = "kubevirt.io/drain"

const conditionDrained corev1.NodeConditionType = "Drained"

// taint knows both taints by key alone, whoever added them.
func (c *controller) taint(ctx context.Context, node *corev1.Node, ready *corev1.NodeCondition) (time.Duration, error) {
	if ready.Status == corev1.ConditionTrue {
		return 0, c.restore(ctx, node)
	}
	if ready.Status != corev1.ConditionUnknown || c.opts.Disabled {
		return 0, nil
	}
	drained := condition(node, conditionDrained)
	switch {
	case !tainted(node, DrainTaint):
		if left := c.left(node, ready, c.opts.Period); left > 0 {
			return left, nil
		}
		return 0, c.add(ctx, node, corev1.Taint{Key: DrainTaint, Effect: corev1.TaintEffectNoSchedule}, corev1.ConditionFalse)
	case drained == nil:
		return 0, errors.New("a drain taint without the Drained condition: Harvester dereferences nil here")
	case !tainted(node, corev1.TaintNodeOutOfService):
		if left := c.left(node, drained, c.opts.MigrationTimeout); left > 0 {
			return left, nil
		}
		return 0, c.add(ctx, node, corev1.Taint{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}, corev1.ConditionTrue)
	case drained.Status == corev1.ConditionFalse:
		return 0, c.setDrained(ctx, node.Name, corev1.ConditionTrue)
	}
	return 0, nil
}

func (c *controller) add(ctx context.Context, node *corev1.Node, taint corev1.Taint, drained corev1.ConditionStatus) error {
	node.Spec.Taints = append(node.Spec.Taints, taint)
	if _, err := c.Kube.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{}); err != nil {
		return err
	}
	return c.setDrained(ctx, node.Name, drained)
}

// setDrained retries a lost race, which Harvester does not: shortened timers
// crowd a node's writers together.
func (c *controller) setDrained(ctx context.Context, name string, status corev1.ConditionStatus) error {
	reason := "HarvesterNodeIsDraining"
	if status == corev1.ConditionTrue {
		reason = "HarvesterNodeIsDrained"
	}
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := c.Kube.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		node.Status.Conditions = append(slices.DeleteFunc(node.Status.Conditions, isDrained),
			corev1.NodeCondition{Type: conditionDrained, Status: status, Reason: reason, LastTransitionTime: metav1.Now()})
		_, err = c.Kube.CoreV1().Nodes().UpdateStatus(ctx, node, metav1.UpdateOptions{})
		return err
	})
}

// restore runs even when the policy is disabled.
func (c *controller) restore(ctx context.Context, node *corev1.Node) (err error) {
	switch {
	case tainted(node, DrainTaint) || tainted(node, corev1.TaintNodeOutOfService):
		node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(t corev1.Taint) bool {
			return t.Key == DrainTaint || t.Key == corev1.TaintNodeOutOfService
		})
		_, err = c.Kube.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{})
	case condition(node, conditionDrained) != nil:
		node.Status.Conditions = slices.DeleteFunc(node.Status.Conditions, isDrained)
		_, err = c.Kube.CoreV1().Nodes().UpdateStatus(ctx, node, metav1.UpdateOptions{})
	}
	return err
}

func isDrained(c corev1.NodeCondition) bool { return c.Type == conditionDrained }

func tainted(node *corev1.Node, key string) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key })
}
