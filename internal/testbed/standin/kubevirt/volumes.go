package kubevirt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

const (
	volumesChange            = "VolumesChange"
	manualRecovery           = "ManualRecoveryRequired"
	annotationWorkloadUpdate = "kubevirt.io/workloadUpdateMigration"
	// UpdaterThrottle is how long the workload updater takes to notice a change. But for a
	// VMI's first migration it is a timeout: unscaled, and Skip makes it pass.
	UpdaterThrottle = 5 * time.Second
)

type migratedVolume struct {
	Name        string       `json:"volumeName"`
	Source      volumeSource `json:"sourcePVCInfo"`
	Destination volumeSource `json:"destinationPVCInfo"`
}

type volumeUpdate struct {
	Migration struct {
		Volumes []migratedVolume `json:"migratedVolumes,omitempty"`
	} `json:"volumeMigrationState"`
}

// MovesVolumes reports whether the VMI has the condition of a storage migration.
func (v *VMI) MovesVolumes() bool {
	return conditionStatus(v.Status.Conditions, volumesChange) == corev1.ConditionTrue
}

func withoutCondition(conditions []Condition, kind string) []Condition {
	return slices.DeleteFunc(conditions, func(c Condition) bool { return c.Type == kind })
}

func (vm *vmObject) volumes() map[string]volume {
	var spec instanceSpec
	volumes := map[string]volume{}
	if runtime.DefaultUnstructuredConverter.FromUnstructured(vm.Spec.Template.Spec, &spec) == nil {
		for _, v := range spec.Volumes {
			volumes[v.Name] = v
		}
	}
	return volumes
}

func (v volume) claim() string {
	claim, _ := v.source()
	return claim
}

// updateVolumes starts or cancels a storage migration. As upstream, it never looks at
// how far the live migration has come.
func (k *KubeVirt) updateVolumes(ctx context.Context, vm *vmObject, vmi *VMI) error {
	if !k.opts.VolumeUpdates || vmi == nil || vmi.Final() {
		return nil
	}
	wanted := vm.volumes()
	var changed []migratedVolume
	for _, v := range vmi.Spec.Volumes {
		if was, named := v.claim(), wanted[v.Name].claim(); was != "" && named != "" && was != named {
			changed = append(changed, migratedVolume{v.Name, volumeSource{ClaimName: was}, volumeSource{ClaimName: named}})
		}
	}
	edit := func(change func(*VMI)) error {
		return k.vmis.update(ctx, authorController, vmi, change)
	}
	follow := func(vmi *VMI) {
		for i, v := range vmi.Spec.Volumes {
			if slices.ContainsFunc(vmi.Status.MigratedVolumes, func(m migratedVolume) bool { return m.Name == v.Name }) {
				vmi.Spec.Volumes[i] = wanted[v.Name]
			}
		}
	}
	decline := func(vmi *VMI, reason string) {
		vmi.Status.Conditions = withCondition(vmi.Status.Conditions, Condition{Type: volumesChange, Status: corev1.ConditionFalse, Reason: reason})
	}
	switch {
	case len(changed) == 0:
		return nil
	case vmi.MovesVolumes() && slices.ContainsFunc(vmi.Status.MigratedVolumes, func(m migratedVolume) bool { return wanted[m.Name].claim() != m.Source.ClaimName }):
		return errors.New("the volume can only be reverted to the previous version during the update")
	case vmi.MovesVolumes():
		return edit(func(vmi *VMI) {
			follow(vmi)
			decline(vmi, "VolumesChangeCancellation")
			vmi.Status.MigratedVolumes = nil
		})
	case vm.Spec.UpdateVolumes != "Migration":
		return nil
	}
	for _, m := range changed {
		if _, err := k.claim(ctx, vm.Namespace, m.Destination.ClaimName); err != nil {
			return errors.Join(ignoreGone(err), edit(func(vmi *VMI) { decline(vmi, "") }))
		}
	}
	return edit(func(vmi *VMI) {
		if vmi.Status.Conditions = withoutCondition(vmi.Status.Conditions, volumesChange); len(vmi.Status.MigratedVolumes) == 0 {
			vmi.Status.MigratedVolumes = changed
		}
		follow(vmi)
	})
}

// requireVolumesChange is the VMI controller's part.
func requireVolumesChange(vmi *VMI) {
	isSource := func(v volume) bool {
		return slices.ContainsFunc(vmi.Status.MigratedVolumes, func(m migratedVolume) bool { return m.Source.ClaimName == v.claim() })
	}
	if len(vmi.Status.MigratedVolumes) > 0 && conditionStatus(vmi.Status.Conditions, volumesChange) == "" &&
		slices.ContainsFunc(vmi.Spec.Volumes, func(v volume) bool { return v.claim() != "" && !isSource(v) }) {
		vmi.Status.Conditions = append(vmi.Status.Conditions, Condition{Type: volumesChange, Status: corev1.ConditionTrue})
	}
}

// finishVolumes is the target handler's, after any migration.
func (k *KubeVirt) finishVolumes(vmi *VMI) {
	if k.opts.VolumeUpdates {
		vmi.Status.Conditions, vmi.Status.MigratedVolumes = withoutCondition(vmi.Status.Conditions, volumesChange), nil
	}
}

// describeVolumes keeps the VM's record of a storage migration, which outlasts a success.
func (k *KubeVirt) describeVolumes(vm *vmObject, vmi *VMI) {
	if !k.opts.VolumeUpdates {
		return
	}
	status, wanted := &vm.Status, vm.volumes()
	if vmi != nil {
		status.DesiredGeneration = vm.Generation
	}
	if vmi != nil && !vmi.Final() {
		if status.Conditions = withoutCondition(status.Conditions, volumesChange); vmi.MovesVolumes() {
			status.Conditions = append(status.Conditions, Condition{Type: volumesChange, Status: corev1.ConditionTrue})
		}
		if len(vmi.Status.MigratedVolumes) > 0 {
			status.VolumeUpdate = &volumeUpdate{}
			status.VolumeUpdate.Migration.Volumes = vmi.Status.MigratedVolumes
		}
	}
	switch {
	case status.VolumeUpdate == nil:
	case vm.Spec.UpdateVolumes != "Migration" ||
		!slices.ContainsFunc(status.VolumeUpdate.Migration.Volumes, func(m migratedVolume) bool { return wanted[m.Name].claim() != m.Source.ClaimName }):
		status.VolumeUpdate, status.Conditions = nil, nil
	case (vmi == nil || vmi.Final()) && conditionStatus(status.Conditions, volumesChange) == corev1.ConditionTrue:
		status.Conditions = withCondition(status.Conditions, Condition{Type: manualRecovery, Status: corev1.ConditionTrue})
	}
}

// syncWorkloadUpdate migrates a VMI whose volumes change, again and again, and deletes
// that migration once they no longer do.
func (k *KubeVirt) syncWorkloadUpdate(ctx context.Context, key string, next *soonest) error {
	vmi := k.vmis.get(key)
	if !k.opts.VolumeUpdates || vmi == nil || vmi.Status.Phase != Running || vmi.DeletionTimestamp != nil {
		return nil
	}
	running, timer := k.migrations.find(key, func(m *VMIM) bool { return !m.Final() }), "update/"+key
	paused := metav1.HasAnnotation(vmi.ObjectMeta, "kubevirt.io/testWorkloadUpdateMigrationAbortion")
	if running == nil && !paused && vmi.MovesVolumes() && !vmi.migrating() {
		_, again := k.updated.Load(vmi.UID)
		if again && !next.over(k.clock.remaining(timer, UpdaterThrottle)) || !next.over(k.world.Remaining(timer, UpdaterThrottle)) {
			return nil
		}
		k.updated.Store(vmi.UID, nil)
		migration := &VMIM{ObjectMeta: metav1.ObjectMeta{
			Namespace: vmi.Namespace, GenerateName: "kubevirt-workload-update-", Annotations: map[string]string{annotationWorkloadUpdate: ""},
		}}
		migration.Spec.VMIName = vmi.Name
		_, err := k.migrations.create(ctx, authorController, migration)
		return err
	}
	k.clock.reset(timer)
	state := vmi.Status.MigrationState
	needed := vmi.MovesVolumes() || state != nil && state.TargetDomainReady != nil
	if running == nil || !metav1.HasAnnotation(running.ObjectMeta, annotationWorkloadUpdate) || needed && !paused || !next.over(k.world.Remaining("withdraw/"+string(running.UID), UpdaterThrottle)) {
		return nil
	}
	return k.migrations.delete(ctx, running)
}

// checkDisks notices a guest that has come to other disks, which nothing has filled.
func (k *KubeVirt) checkDisks(t transfer) {
	if moved := t.stage == postCopy || t.stage == switched; k.opts.VolumeUpdates && moved && !t.copiesDisks && !slices.Equal(t.source.Volumes, t.target.Volumes) {
		k.world.Truth.Violate("guest %s has switched from disks %v to %v, which were not copied", t.source.Name, t.source.Volumes, t.target.Volumes)
	}
}

// Claims returns the claims that the VM's template names, as last seen, in order.
func (v *VM) Claims() (claims []string) {
	if vm := v.k.vms.get(v.key()); vm != nil {
		volumes := vm.volumes()
		for i := range len(volumes) {
			claims = append(claims, volumes[fmt.Sprint("disk-", i)].claim())
		}
	}
	return claims
}
