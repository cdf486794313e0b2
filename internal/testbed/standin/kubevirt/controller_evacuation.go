package kubevirt

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func movesOnEviction(vmi *VMI) bool {
	strategy := vmi.Spec.EvictionStrategy
	return (strategy == "LiveMigrate" || strategy == "LiveMigrateIfPossible") && vmi.migratable()
}

func (k *KubeVirt) drainTainted(node *corev1.Node) bool {
	drain := &corev1.Taint{Key: k.config().NodeDrainTaintKey, Effect: corev1.TaintEffectNoSchedule}
	return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.MatchTaint(drain) })
}

// syncEvacuation migrates the VMIs that are marked for eviction, or all of them
// if the node has the drain taint. It keeps no memory of earlier attempts.
func (k *KubeVirt) syncEvacuation(ctx context.Context, name string) (time.Duration, error) {
	node := k.node(name)
	if node == nil {
		return 0, nil
	}
	tainted := k.drainTainted(node)
	candidates := slices.DeleteFunc(k.vmisOn(name), func(vmi *VMI) bool {
		marked := vmi.Status.EvacuationNodeName == name && !vmi.migrating()
		return !tainted && !marked || vmi.DeletionTimestamp != nil || !movesOnEviction(vmi) || k.activeLaunchers(vmi) > 1 ||
			k.migrations.find(ownKey(vmi), func(m *VMIM) bool { return !m.Final() }) != nil
	})
	if len(candidates) == 0 {
		return 0, nil
	}
	free := k.freeSlots(name, false)
	if free <= 0 {
		return k.world.Scaled(slotRetryDelay), nil
	}
	var failures []error
	for _, vmi := range candidates[:min(free, len(candidates))] {
		_, err := k.createEvacuation(ctx, vmi.Namespace, vmi.Name, name)
		failures = append(failures, err)
	}
	return 0, errors.Join(failures...)
}

func (k *KubeVirt) createEvacuation(ctx context.Context, namespace, vmi, node string) (*VMIM, error) {
	migration := &VMIM{ObjectMeta: metav1.ObjectMeta{
		Namespace: namespace, GenerateName: "kubevirt-evacuation-", Annotations: map[string]string{AnnotationEvacuation: node},
	}}
	migration.Spec.VMIName = vmi
	return k.migrations.create(ctx, authorController, migration)
}
