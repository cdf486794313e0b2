package kubevirt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
)

// startTarget creates the target pod, once the migration may leave the queue.
func (k *KubeVirt) startTarget(ctx context.Context, a attempt, next *soonest) error {
	source := k.currentPod(a.vmi)
	if k.held(a.key, Queued) || !next.over(k.backoff(a)) || source == nil || a.vmi.Status.Phase != Running || k.activeLaunchers(a.vmi) > 1 {
		return nil
	}
	k.starting.Lock()
	defer k.starting.Unlock()
	if k.freeSlots(a.vmi.Status.NodeName, true) <= 0 {
		next.over(k.world.Scaled(slotRetryDelay))
		return nil
	}
	stateClaim, err := k.targetStateClaim(ctx, a, source)
	if err != nil {
		return err
	}
	pod, err := k.renderLauncher(ctx, a.vmi, stateClaim)
	if err != nil {
		return err
	}
	markAsTarget(pod, a.VMIM)
	pod.Spec.NodeSelector = labels.Merge(a.Spec.AddedNodeSelector, pod.Spec.NodeSelector)
	if k.held(a.key, TargetUnschedulable) {
		pod.Spec.NodeSelector[fitLabel(a.UID)] = "true"
	}
	pod.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{
			TopologyKey:   corev1.LabelHostname,
			LabelSelector: &metav1.LabelSelector{MatchLabels: map[string]string{LabelCreatedBy: string(a.vmi.UID)}},
		}},
	}}
	_, err = k.pods.create(ctx, authorController, pod)
	return err
}

// freeSlots returns how many more migrations may leave a node. The evacuation
// controller, unlike the migration controller, overlooks Pending ones with a pod.
func (k *KubeVirt) freeSlots(node string, countPods bool) int {
	config := k.config()
	inCluster, onNode := config.ParallelPerCluster, config.ParallelPerNode
	for _, m := range k.migrations.all() {
		if m.Final() {
			continue
		}
		if vm := k.migrations.keyOf(m); m.started() || countPods && k.targetPod(vm, m.UID) != nil {
			inCluster--
			if vmi := k.vmis.get(vm); vmi != nil && vmi.Status.NodeName == node {
				onNode--
			}
		}
	}
	return min(inCluster, onNode)
}

func failureOf(m *VMIM) string { return "failure/" + string(m.UID) }

// backoff returns how much longer an evacuation waits for earlier ones that
// failed. Deleted ones do not count, so an abort adds nothing.
func (k *KubeVirt) backoff(a attempt) time.Duration {
	if a.Annotations[AnnotationEvacuation] == "" {
		return 0
	}
	var wait time.Duration
	var latest *VMIM
	for _, m := range slices.Backward(k.migrations.list(a.key)) {
		if m.Annotations[AnnotationEvacuation] == "" || m.DeletionTimestamp != nil {
			continue
		}
		if m.Status.Phase == Succeeded {
			break
		}
		if m.Status.Phase == Failed {
			if wait = max(firstBackoff, 2*wait); latest == nil {
				latest = m
			}
		}
	}
	if latest == nil {
		return 0
	}
	return k.clock.remaining(failureOf(latest), wait)
}

// fitLabel is what a target held as unschedulable asks of a node.
func fitLabel(migration types.UID) string { return "testbed.belay.test/fits-" + string(migration) }

// awaitTarget gives up on a target pod that stays Pending for too long.
func (k *KubeVirt) awaitTarget(ctx context.Context, a attempt, next *soonest) error {
	expired := func(annotation string, timeout time.Duration) bool {
		if seconds, err := strconv.Atoi(a.Annotations[annotation]); err == nil {
			timeout = time.Duration(seconds) * time.Second
		}
		return next.over(k.clock.remaining("pending/"+string(a.target.UID), timeout))
	}
	if expired("kubevirt.io/migrationPendingPodTimeoutSeconds", pendingTimeout) ||
		unschedulable(a.target) && expired("kubevirt.io/migrationUnschedulablePodTimeoutSeconds", unschedulableTimeout) {
		return k.pods.delete(ctx, a.target)
	}
	return k.fitTarget(ctx, a.key, a.UID, a.target)
}

// fitTarget labels the nodes for a target that is no longer held as unschedulable.
func (k *KubeVirt) fitTarget(ctx context.Context, vm string, migration types.UID, target *corev1.Pod) error {
	label := fitLabel(migration)
	if target.Spec.NodeName != "" || target.Spec.NodeSelector[label] == "" || k.held(vm, TargetUnschedulable) {
		return nil
	}
	var failures []error
	for _, node := range k.world.Nodes {
		failures = append(failures, k.patchNode(ctx, authorTestbed, node, fmt.Sprintf(`"labels":{%q:"true"}`, label)))
	}
	return errors.Join(failures...)
}

// targetStateClaim returns the source's claim for persistent state, which the
// target shares, unless the VM's options provide another.
func (k *KubeVirt) targetStateClaim(ctx context.Context, a attempt, source *corev1.Pod) (string, error) {
	provide := k.optionsOf(a.key).NextStateClaim
	if stateClaimOf(source) == "" || provide == nil || k.legacy() {
		return stateClaimOf(source), nil
	}
	claim, err := provide(ctx)
	if err != nil {
		return "", err
	}
	return claim, k.labelClaim(ctx, a.Namespace, claim, fmt.Sprintf(`%q:%q`, labelMigrationName, a.Name))
}

func (k *KubeVirt) stateClaims(a attempt) (source, target string) {
	if pod := k.currentPod(a.vmi); pod != nil {
		return stateClaimOf(pod), stateClaimOf(a.target)
	}
	return "", ""
}

// settleStateClaims deletes the loser's claim, where each side had its own.
func (k *KubeVirt) settleStateClaims(ctx context.Context, a attempt, phase string) error {
	state := a.Status.MigrationState
	if !state.separateClaims() {
		return nil
	}
	loser := state.TargetStateClaim
	if phase == Succeeded {
		loser = state.SourceStateClaim
		handOver := fmt.Sprintf(`%q:%q,%q:null`, labelStateFor, a.vmi.Name, labelMigrationName)
		if err := k.labelClaim(ctx, a.Namespace, state.TargetStateClaim, handOver); err != nil {
			return err
		}
	}
	return ignoreGone(k.world.As(authorController).Kube.CoreV1().PersistentVolumeClaims(a.Namespace).Delete(ctx, loser, metav1.DeleteOptions{}))
}

// labelClaim merges JSON members into a claim's labels.
func (k *KubeVirt) labelClaim(ctx context.Context, namespace, name, members string) error {
	patch := []byte(`{"metadata":{"labels":{` + members + `}}}`)
	_, err := k.world.As(authorController).Kube.CoreV1().PersistentVolumeClaims(namespace).Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
