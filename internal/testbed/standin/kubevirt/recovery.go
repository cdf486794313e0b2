package kubevirt

import (
	"context"
	"slices"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

const (
	// RecoveryPrefix and a migration's name make that of its recovery Job.
	RecoveryPrefix = "recover-"
	// exitNotMigrated is how the Job says that the guest never left.
	exitNotMigrated = 42
)

// separateClaims reports whether each side has its own claim for persistent state.
func (s *MigrationState) separateClaims() bool {
	return s != nil && s.SourceStateClaim != s.TargetStateClaim
}

// interrupted reports whether a side has vanished, which upstream looks at
// before any report of a handler's.
func (a attempt) interrupted() bool {
	if a.vmi.Final() {
		return true
	}
	cancelledEarly := a.deleted() && a.state() == nil
	return !cancelledEarly && (a.target == nil && a.started() || a.target != nil && podDown(a.target))
}

// recoveredPhase has a Job read from the source's state claim whether the guest
// left, and keeps the phase until it has. Nothing ties the Job to the node that
// has the claim mounted.
func (k *KubeVirt) recoveredPhase(ctx context.Context, a attempt, next *soonest) (string, error) {
	next.over(k.world.Scaled(recoveryRecheck))
	jobs := k.world.As(authorController).Kube.BatchV1().Jobs(a.Namespace)
	job, err := jobs.Get(ctx, RecoveryPrefix+a.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		job, err = jobs.Create(ctx, k.renderRecovery(a.VMIM), metav1.CreateOptions{})
	}
	if err != nil {
		return "", err
	}
	for _, c := range job.Status.Conditions {
		switch {
		case c.Status != corev1.ConditionTrue:
		case c.Type == batchv1.JobComplete:
			return Succeeded, nil
		case c.Type == batchv1.JobFailed && c.Reason == batchv1.JobReasonPodFailurePolicy:
			return Failed, nil
		case c.Type == batchv1.JobFailed:
			return a.Status.Phase, ignoreGone(jobs.Delete(ctx, job.Name, metav1.DeleteOptions{PropagationPolicy: ptr.To(metav1.DeletePropagationBackground)}))
		}
	}
	return a.Status.Phase, nil
}

func (k *KubeVirt) renderRecovery(m *VMIM) *batchv1.Job {
	const volume = "backend-storage"
	return &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{
			Name:            RecoveryPrefix + m.Name,
			OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(m, groupVersion.WithKind(k.migrations.kind))},
		},
		Spec: batchv1.JobSpec{
			ActiveDeadlineSeconds: ptr.To[int64](30), BackoffLimit: ptr.To[int32](0),
			PodFailurePolicy: &batchv1.PodFailurePolicy{Rules: []batchv1.PodFailurePolicyRule{{
				Action:      batchv1.PodFailurePolicyActionFailJob,
				OnExitCodes: &batchv1.PodFailurePolicyOnExitCodesRequirement{Operator: batchv1.PodFailurePolicyOnExitCodesOpIn, Values: []int32{exitNotMigrated}},
			}}},
			Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
				RestartPolicy: corev1.RestartPolicyNever,
				Containers:    []corev1.Container{{Name: "container", Image: k.image(), VolumeMounts: []corev1.VolumeMount{{Name: volume, MountPath: "/meta"}}}},
				Volumes:       []corev1.Volume{claimVolume(volume, m.Status.MigrationState.SourceStateClaim)},
			}},
		},
	}
}

// runRecoveryPod plays the Job's process, which ends as soon as it has started.
func (k *KubeVirt) runRecoveryPod(event standin.Event) {
	pod := event.Object.(*corev1.Pod)
	name, ok := strings.CutPrefix(pod.Labels[batchv1.JobNameLabel], RecoveryPrefix)
	if !ok || pod.Status.Phase != corev1.PodRunning {
		return
	}
	code := int32(exitNotMigrated)
	if slices.ContainsFunc(k.migrations.all(), func(m *VMIM) bool {
		return m.Name == name && k.VM(m.Spec.VMIName).handleOn(m).reallyAt(switched)
	}) {
		code = 0
	}
	k.world.Truth.Exit(pod.UID, code)
}
