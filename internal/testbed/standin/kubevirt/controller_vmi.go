package kubevirt

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func (k *KubeVirt) syncVMI(ctx context.Context, key string) error {
	vmi := k.vmis.get(key)
	if vmi == nil {
		return nil
	}
	if err := k.syncPods(ctx, vmi); err != nil {
		return err
	}
	if err := k.vmis.update(ctx, authorController, vmi, k.reflectPods); err != nil {
		return err
	}
	if vmi.Final() && len(k.launchers(vmi)) == 0 {
		return k.vmis.release(ctx, vmi, k.VMIFinalizer())
	}
	return nil
}

func (k *KubeVirt) syncPods(ctx context.Context, vmi *VMI) error {
	var failures []error
	for _, pod := range k.launchers(vmi) {
		if vmi.DeletionTimestamp != nil {
			failures = append(failures, k.pods.delete(ctx, pod))
		}
		if podDown(pod) {
			failures = append(failures, k.pods.delete(ctx, k.hotplugPod(pod)))
		}
	}
	if err := errors.Join(failures...); err != nil || vmi.DeletionTimestamp != nil || vmi.Final() {
		return err
	}
	pod := k.currentPod(vmi)
	switch {
	case pod == nil && vmi.Status.Phase == Pending:
		return k.createLauncher(ctx, vmi)
	case !podUp(pod):
		return nil
	case podCondition(pod, unpausedGate).Status == "":
		patch := fmt.Appendf(nil, `{"status":{"conditions":[{"type":%q,"status":"True","reason":"NotPaused"}]}}`, unpausedGate)
		_, err := k.pods.keep(k.pods.client(authorController, pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status"))
		if err != nil {
			return ignoreGone(err)
		}
	}
	return k.ensureHotplugPod(ctx, vmi, pod, nil)
}

func (k *KubeVirt) createLauncher(ctx context.Context, vmi *VMI) error {
	var stateClaim string
	if tpm := vmi.Spec.Domain.Devices.TPM; tpm != nil && tpm.Persistent {
		claims, err := k.world.As(authorController).Kube.CoreV1().PersistentVolumeClaims(vmi.Namespace).List(ctx, metav1.ListOptions{LabelSelector: labelStateFor + "=" + vmi.Name})
		if err != nil {
			return err
		}
		i := slices.IndexFunc(claims.Items, func(c corev1.PersistentVolumeClaim) bool { return c.DeletionTimestamp == nil })
		if i < 0 {
			return errors.New("no claim holds the VM's persistent state")
		}
		stateClaim = claims.Items[i].Name
	}
	pod, err := k.renderLauncher(ctx, vmi, stateClaim)
	if err != nil {
		return err
	}
	k.placeFirstLauncher(ownKey(vmi), pod)
	if _, err := k.pods.create(ctx, authorController, pod); err != nil {
		return err
	}
	k.forgetFirstNode(ownKey(vmi))
	return nil
}

func (k *KubeVirt) placeFirstLauncher(vm string, pod *corev1.Pod) {
	if node := k.optionsOf(vm).Node; node != "" {
		pod.Spec.NodeSelector[corev1.LabelHostname] = node
	}
}

func (k *KubeVirt) forgetFirstNode(vm string) {
	k.script.edit(func(s *script) {
		opts := s.vms[vm]
		opts.Node = ""
		s.vms[vm] = opts
	})
}

// reflectPods derives a VMI's status from its pods.
func (k *KubeVirt) reflectPods(vmi *VMI) {
	status, pod := &vmi.Status, k.currentPod(vmi)
	status.ActivePods = map[types.UID]string{}
	for _, launcher := range k.launchers(vmi) {
		status.ActivePods[launcher.UID] = launcher.Spec.NodeName
	}
	switch status.Phase {
	case Pending:
		if pod != nil {
			status.Phase = Scheduling
		} else if vmi.DeletionTimestamp != nil {
			status.Phase = Failed
		}
	case Scheduling:
		if pod == nil || podDown(pod) || pod.DeletionTimestamp != nil {
			status.Phase = Failed
		} else if podUp(pod) {
			status.Phase, status.NodeName = Scheduled, pod.Spec.NodeName
			metav1.SetMetaDataLabel(&vmi.ObjectMeta, LabelNodeName, status.NodeName)
		}
	case Scheduled, Running:
		if pod == nil && !k.legacy() {
			status.Phase = Failed
		}
	}
	status.Conditions = withCondition(status.Conditions, readiness(vmi, pod))
	requireVolumesChange(vmi)
	const eviction = "EvictionRequested"
	if status.EvacuationNodeName == "" || k.legacy() {
		status.Conditions = slices.DeleteFunc(status.Conditions, func(c Condition) bool { return c.Type == eviction })
	} else {
		status.Conditions = withCondition(status.Conditions, Condition{Type: eviction, Status: corev1.ConditionTrue, Reason: eviction})
	}
	if status.Phase == Running && k.disksUp(vmi, pod) {
		status.VolumeStatus = k.volumeStatuses(vmi, pod)
	}
}

func readiness(vmi *VMI, pod *corev1.Pod) Condition {
	ready := Condition{Type: "Ready", Status: corev1.ConditionFalse}
	switch {
	case pod == nil:
		ready.Reason = "PodNotExists"
	case pod.DeletionTimestamp != nil || podDown(pod):
		ready.Reason = "PodTerminating"
	case vmi.Status.Phase != Running:
		ready.Reason = "GuestNotRunning"
	case podCondition(pod, corev1.PodReady).Status == corev1.ConditionTrue:
		ready.Status = corev1.ConditionTrue
	}
	return ready
}

func (k *KubeVirt) volumeStatuses(vmi *VMI, launcher *corev1.Pod) []volumeStatus {
	var statuses []volumeStatus
	for i, v := range vmi.Spec.Volumes {
		status := volumeStatus{Name: v.Name, Target: fmt.Sprintf("vd%c", 'a'+i)}
		claim, hotplug := v.source()
		if claim != "" {
			status.Claim = &volumeSource{ClaimName: claim}
		}
		if pod := k.hotplugPod(launcher); hotplug && pod != nil {
			status.Hotplug = &hotplugStatus{PodName: pod.Name, PodUID: pod.UID}
		}
		statuses = append(statuses, status)
	}
	if claim := stateClaimOf(launcher); claim != "" {
		statuses = append(statuses, volumeStatus{Name: claim, Claim: &volumeSource{ClaimName: claim}})
	}
	return statuses
}
