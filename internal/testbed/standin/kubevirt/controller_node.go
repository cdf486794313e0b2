package kubevirt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// node returns nil for a Node that has been deleted.
func (k *KubeVirt) node(name string) *corev1.Node {
	cached, _ := k.nodes.Get(name)
	node, _ := cached.(*corev1.Node)
	return node
}

// patchNode merges JSON members into a node's metadata.
func (k *KubeVirt) patchNode(ctx context.Context, author, node, members string) error {
	_, err := k.world.As(author).Kube.CoreV1().Nodes().Patch(ctx, node, types.MergePatchType, []byte(`{"metadata":{`+members+`}}`), metav1.PatchOptions{})
	return ignoreGone(err)
}

func (k *KubeVirt) vmisOn(node string) []*VMI {
	return slices.DeleteFunc(k.vmis.all(), func(vmi *VMI) bool { return vmi.Status.NodeName != node || vmi.Final() })
}

// syncNode fails the VMIs of an unresponsive node, but only those whose pods
// do not look alive. A Terminating pod does.
func (k *KubeVirt) syncNode(ctx context.Context, name string) (time.Duration, error) {
	node := k.node(name)
	if node != nil {
		heard, err := time.Parse(time.RFC3339, node.Annotations[AnnotationHeartbeat])
		skipped := ask(&k.script, func(s *script) time.Duration { return s.unheard[name] })
		if err != nil || max(time.Since(heard), 0)+skipped < heartbeatTimeout {
			return nodeRecheck, nil
		}
		if node.Labels[LabelSchedulable] == "true" {
			unschedulable := fmt.Sprintf(`"resourceVersion":%q,"labels":{%q:"false"}`, node.ResourceVersion, LabelSchedulable)
			if err := k.patchNode(ctx, authorController, name, unschedulable); err != nil {
				return 0, err
			}
		}
	}
	var failures []error
	for _, vmi := range k.vmisOn(name) {
		if pod := k.currentPod(vmi); pod == nil || podDown(pod) {
			failures = append(failures, k.vmis.update(ctx, authorController, vmi, func(vmi *VMI) {
				vmi.Status.Phase, vmi.Status.Reason = Failed, "NodeUnresponsive"
			}))
		}
	}
	return nodeRecheck, errors.Join(failures...)
}

func (k *KubeVirt) startHeartbeats(ctx context.Context) error {
	for _, node := range k.world.Nodes {
		if _, err := k.syncHeartbeat(ctx, node); err != nil {
			return err
		}
		k.heartbeats.Add(node)
	}
	return nil
}

func (k *KubeVirt) syncHeartbeat(ctx context.Context, node string) (time.Duration, error) {
	if !k.handlerUp(node) {
		return k.opts.Heartbeat, nil
	}
	k.script.edit(func(s *script) { delete(s.unheard, node) })
	// Fractions of a second make every beat a change, as a minute does upstream.
	k.clock.mu.Lock()
	now := time.Now().Add(k.clock.skipped).UTC().Format(time.RFC3339Nano)
	k.clock.mu.Unlock()
	beat := fmt.Sprintf(`"labels":{%q:"true"},"annotations":{%q:%q}`, LabelSchedulable, AnnotationHeartbeat, now)
	return k.opts.Heartbeat, k.world.Act(node, func() error { return k.patchNode(ctx, authorHandler, node, beat) })
}
