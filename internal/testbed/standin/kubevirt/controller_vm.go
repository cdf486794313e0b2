package kubevirt

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Run strategies.
const (
	Always         = "Always"
	RerunOnFailure = "RerunOnFailure"
	Manual         = "Manual"
	Once           = "Once"
	Halted         = "Halted"
)

var startRequest = stateChange{Action: "Start"}

func (vm *vmObject) strategy() string {
	switch {
	case vm.Spec.RunStrategy != "":
		return vm.Spec.RunStrategy
	case vm.Spec.Running != nil && *vm.Spec.Running:
		return Always
	}
	return Halted
}

func (k *KubeVirt) syncVM(ctx context.Context, key string, hadVMI bool) error {
	vm, vmi := k.vms.get(key), k.vmis.get(key)
	if hadVMI && vmi == nil {
		// In every recording the migrations learn of that before there is a new one.
		return nil
	}
	if vm != nil && vm.DeletionTimestamp != nil && vmi != nil && vmi.DeletionTimestamp == nil {
		// Its cache may not show yet that the garbage collector has orphaned it.
		var err error
		if vmi, err = k.vmis.read(ctx, vmi.Namespace, vmi.Name); err != nil {
			return ignoreGone(err)
		}
	}
	if vmi != nil && (vm == nil || !metav1.IsControlledBy(vmi, vm)) {
		return k.syncOrphan(ctx, vm, vmi)
	}
	if vm == nil {
		return nil
	}
	if vm.DeletionTimestamp == nil && !slices.Contains(vm.Finalizers, FinalizerVM) {
		return k.vms.update(ctx, authorController, vm, func(vm *vmObject) { addFinalizer(vm, FinalizerVM) })
	}
	if vm.DeletionTimestamp != nil && (vmi == nil || slices.Contains(vm.Finalizers, metav1.FinalizerOrphanDependents)) {
		return k.vms.release(ctx, vm, FinalizerVM)
	}
	if err := k.startOrStop(ctx, vm, vmi); err != nil {
		return err
	}
	if err := k.updateVolumes(ctx, vm, vmi); err != nil {
		return err
	}
	vmi = k.vmis.get(key)
	if err := k.vms.update(ctx, authorController, vm, func(vm *vmObject) { describe(vm, vmi); k.describeVolumes(vm, vmi) }, "status"); err != nil {
		return err
	}
	if vmi != nil && vmi.Final() {
		return k.vmis.release(ctx, vmi, FinalizerVM)
	}
	return nil
}

// syncOrphan handles a VMI that the VM of its name does not control. To a VM
// that is being deleted, that is the same as having none.
func (k *KubeVirt) syncOrphan(ctx context.Context, vm *vmObject, vmi *VMI) error {
	if vm != nil && vm.DeletionTimestamp != nil {
		if err := k.vms.release(ctx, vm, FinalizerVM); err != nil {
			return err
		}
	}
	if vmi.DeletionTimestamp == nil {
		return nil
	}
	return k.vmis.release(ctx, vmi, FinalizerVM)
}

func (k *KubeVirt) startOrStop(ctx context.Context, vm *vmObject, vmi *VMI) error {
	strategy := vm.strategy()
	if vmi != nil {
		// A failure must be on record before its VMI goes, or no rerun follows.
		rerun := strategy == RerunOnFailure && (vmi.Status.Phase == Succeeded || len(vm.Status.StateChangeRequests) > 0)
		if vm.DeletionTimestamp != nil || strategy == Halted || vmi.Final() && (strategy == Always || rerun) {
			return k.vmis.delete(ctx, vmi)
		}
		return nil
	}
	if conditionStatus(vm.Status.Conditions, manualRecovery) == corev1.ConditionTrue {
		return nil
	}
	requested := slices.Contains(vm.Status.StateChangeRequests, startRequest)
	if strategy == Halted || strategy == Manual && !requested || strategy == RerunOnFailure && !requested && vm.Status.RunStrategy == strategy {
		return nil
	}
	template := vm.Spec.Template
	_, err := k.vmis.create(ctx, authorController, &struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Spec     map[string]any    `json:"spec"`
	}{
		metav1.ObjectMeta{
			Namespace: vm.Namespace, Name: vm.Name, Labels: template.Metadata.Labels, Annotations: template.Metadata.Annotations,
			Finalizers:      []string{FinalizerVM},
			OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(vm, groupVersion.WithKind(k.vms.kind))},
		},
		template.Spec,
	})
	return err
}

func describe(vm *vmObject, vmi *VMI) {
	status := &vm.Status
	status.RunStrategy = vm.strategy()
	status.Created = vmi != nil
	status.Ready = vmi != nil && conditionStatus(vmi.Status.Conditions, "Ready") == corev1.ConditionTrue
	switch {
	case vmi != nil && !vmi.Final():
		status.StateChangeRequests = nil
	case vmi != nil && vmi.Status.Phase == Failed && status.RunStrategy == RerunOnFailure:
		status.StateChangeRequests = []stateChange{startRequest}
	}
	switch {
	case vm.DeletionTimestamp != nil:
		status.PrintableStatus = "Terminating"
	case vmi != nil && !vmi.Final() && vmi.DeletionTimestamp != nil:
		status.PrintableStatus = "Stopping"
	case vmi != nil && vmi.migrating():
		status.PrintableStatus = "Migrating"
	case vmi == nil || vmi.Final():
		status.PrintableStatus = "Stopped"
	case vmi.Status.Phase == Running:
		status.PrintableStatus = Running
	default:
		status.PrintableStatus = "Starting"
	}
}
