package nodedown

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const heartbeatAnnotation = "kubevirt.io/heartbeat"

func (c *controller) deleteLaunchers(ctx context.Context, node *corev1.Node, ready *corev1.NodeCondition) (time.Duration, error) {
	if ready.Status == corev1.ConditionTrue || c.opts.Disabled {
		return 0, nil
	}
	if left := c.left(node, ready, c.opts.Period); left > 0 {
		return left, nil
	}
	launchers, err := c.Kube.CoreV1().Pods("").List(ctx, metav1.ListOptions{
		LabelSelector: "kubevirt.io=virt-launcher", FieldSelector: "spec.nodeName=" + node.Name,
	})
	if err != nil {
		return 0, err
	}
	// A launcher that cannot be deleted keeps its attachments, and holds up no other.
	volumes, refused := map[string]bool{}, error(nil)
	for _, pod := range launchers.Items {
		if err := c.Kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewDeleteOptions(0)); err != nil {
			refused = errors.Join(refused, err)
			continue
		}
		for _, volume := range pod.Spec.Volumes {
			if volume.PersistentVolumeClaim == nil {
				continue
			}
			claim, err := c.Kube.CoreV1().PersistentVolumeClaims(pod.Namespace).Get(ctx, volume.PersistentVolumeClaim.ClaimName, metav1.GetOptions{})
			if err == nil {
				volumes[claim.Spec.VolumeName] = true
			} else if !apierrors.IsNotFound(err) {
				return 0, err
			}
		}
	}
	if err := errors.Join(refused, c.deleteAttachments(ctx, node.Name, volumes)); err != nil {
		return 0, err
	}
	return 0, c.backdateHeartbeat(ctx, node)
}

func (c *controller) deleteAttachments(ctx context.Context, node string, volumes map[string]bool) error {
	attachments := c.Kube.StorageV1().VolumeAttachments()
	list, err := attachments.List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, va := range list.Items {
		pv := va.Spec.Source.PersistentVolumeName
		if va.Spec.NodeName != node || va.Spec.Attacher != "driver.longhorn.io" || pv == nil || !volumes[*pv] {
			continue
		}
		if err := attachments.Delete(ctx, va.Name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return nil
}

func (c *controller) backdateHeartbeat(ctx context.Context, node *corev1.Node) error {
	if text, ok := node.Annotations[heartbeatAnnotation]; ok {
		beat, err := time.Parse(time.RFC3339, text)
		if err != nil || time.Since(beat) > 5*time.Minute {
			return err
		}
	}
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, heartbeatAnnotation, time.Now().Add(-6*time.Minute).Format(time.RFC3339))
	_, err := c.Kube.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{})
	return err
}
