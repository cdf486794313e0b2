package kubelet

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// statusPeriod is how long kubelet takes to notice that someone else has changed
// its node's status.
const statusPeriod = 10 * time.Second

// nodeState belongs to the node's reconciler.
type nodeState struct {
	bootID        string
	renewed       time.Time
	reportedInUse []corev1.UniqueVolumeName
	wrongSince    time.Time
}

func (k *Kubelets) register(ctx context.Context, name string) error {
	machine := k.world.Machine(name)
	capacity := corev1.ResourceList{
		corev1.ResourceCPU:              resource.MustParse("1000"),
		corev1.ResourceMemory:           resource.MustParse("16Ti"),
		corev1.ResourceEphemeralStorage: resource.MustParse("16Ti"),
		corev1.ResourcePods:             resource.MustParse("1000"),
	}
	_, err := k.kube.CoreV1().Nodes().Create(ctx, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name: name,
			Labels: map[string]string{
				standin.CellLabel: k.world.Name, corev1.LabelHostname: name,
				corev1.LabelOSStable: "linux", corev1.LabelArchStable: "amd64",
			},
			Annotations: map[string]string{"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
		},
		Status: corev1.NodeStatus{
			Capacity: capacity, Allocatable: capacity,
			Conditions: []corev1.NodeCondition{readyCondition(metav1.Now())},
			NodeInfo:   corev1.NodeSystemInfo{BootID: machine.BootID(), SystemUUID: machine.SystemUUID(), OperatingSystem: "linux", Architecture: "amd64"},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return fmt.Errorf("register node %s: %w", name, err)
	}
	return k.renewLease(ctx, name)
}

func readyCondition(since metav1.Time) corev1.NodeCondition {
	return corev1.NodeCondition{
		Type: corev1.NodeReady, Status: corev1.ConditionTrue, Reason: "KubeletReady", Message: "kubelet is posting ready status",
		LastHeartbeatTime: metav1.Now(), LastTransitionTime: since,
	}
}

func readiness(node *corev1.Node) corev1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition
		}
	}
	return corev1.NodeCondition{}
}

func (k *Kubelets) syncNode(ctx context.Context, name string) (time.Duration, error) {
	state := k.nodes[name]
	if !k.world.Connected(name) {
		state.renewed = time.Time{}
		return 0, nil
	}
	bootID := k.world.Machine(name).BootID()
	booted := bootID != state.bootID
	if booted || time.Since(state.renewed) >= k.heartbeat {
		if err := k.write(name, func() error { return k.renewLease(ctx, name) }); err != nil {
			return 0, err
		}
		state.renewed = time.Now()
	}
	next := max(time.Millisecond, k.heartbeat-time.Since(state.renewed))

	node := k.node(name)
	if node == nil {
		// Kubelet registers only when it starts.
		if booted {
			if err := k.write(name, func() error { return k.register(ctx, name) }); err != nil && !apierrors.IsAlreadyExists(err) {
				return 0, err
			}
			state.bootID = bootID
		}
		return next, nil
	}
	inUse := k.volumesInUse(name)
	if !booted && slices.Equal(inUse, state.reportedInUse) {
		if readiness(node).Status == corev1.ConditionTrue && slices.Equal(inUse, node.Status.VolumesInUse) && node.Status.NodeInfo.BootID == bootID {
			state.wrongSince = time.Time{}
			return next, nil
		}
		if state.wrongSince.IsZero() {
			state.wrongSince = time.Now()
		}
		if wait := k.world.Scaled(statusPeriod) - time.Since(state.wrongSince); wait > 0 {
			return min(next, wait), nil
		}
	}
	if err := k.write(name, func() error { return k.postStatus(ctx, node, bootID, inUse) }); err != nil {
		return 0, err
	}
	state.bootID, state.reportedInUse, state.wrongSince = bootID, inUse, time.Time{}
	return next, nil
}

func (k *Kubelets) node(name string) *corev1.Node {
	object, _ := k.nodeCache.Get(name)
	node, _ := object.(*corev1.Node)
	return node
}

func (k *Kubelets) postStatus(ctx context.Context, node *corev1.Node, bootID string, inUse []corev1.UniqueVolumeName) error {
	since := metav1.Now()
	if ready := readiness(node); ready.Status == corev1.ConditionTrue {
		since = ready.LastTransitionTime
	}
	patch, err := json.Marshal(map[string]any{"status": map[string]any{
		"conditions":   []corev1.NodeCondition{readyCondition(since)},
		"nodeInfo":     map[string]string{"bootID": bootID},
		"volumesInUse": inUse,
	}})
	if err != nil {
		return err
	}
	_, err = k.kube.CoreV1().Nodes().PatchStatus(ctx, node.Name, patch)
	return err
}

func (k *Kubelets) renewLease(ctx context.Context, node string) error {
	err := k.setRenewTime(ctx, node, time.Now())
	if !apierrors.IsNotFound(err) {
		return err
	}
	// A kubelet renews four times in the Lease's duration.
	duration := int32(math.Ceil(4 * k.heartbeat.Seconds()))
	_, err = k.kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Create(ctx, &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: node},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: &node, LeaseDurationSeconds: &duration, RenewTime: ptr.To(metav1.NowMicro())},
	}, metav1.CreateOptions{})
	return err
}

func (k *Kubelets) setRenewTime(ctx context.Context, node string, at time.Time) error {
	patch := fmt.Appendf(nil, `{"spec":{"renewTime":%q}}`, at.UTC().Format(metav1.RFC3339Micro))
	_, err := k.kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Patch(ctx, node, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
