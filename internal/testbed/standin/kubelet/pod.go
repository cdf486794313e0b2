package kubelet

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

const (
	startDelay = 1100 * time.Millisecond
	stopDelay  = 500 * time.Millisecond
	// minimumGrace is what kubelet grants even to a force-deleted pod.
	minimumGrace = 2 * time.Second
)

type podState struct {
	// Guarded by the kubelets' mutex.
	pod     *corev1.Pod
	gone    bool
	volumes []volume

	// These belong to the pod's reconciler.
	resolved, signalled, trapped bool
	starts                       int32
}

func (k *Kubelets) syncPod(ctx context.Context, uid string) (time.Duration, error) {
	k.mu.Lock()
	state := k.pods[uid]
	if state == nil {
		k.mu.Unlock()
		return 0, nil
	}
	pod, gone := state.pod, state.gone
	k.mu.Unlock()
	if !k.world.Connected(pod.Spec.NodeName) {
		return 0, nil
	}

	container, started := k.world.Truth.Container(pod.UID)
	unwanted := gone || pod.DeletionTimestamp != nil || finished(pod)
	switch {
	case container.Running && unwanted:
		return k.stop(state, pod, gone), nil
	case container.Running:
		return 0, k.report(ctx, pod, k.runningStatus(pod, state.starts-1))
	case !unwanted && (!started || restarts(pod, container.ExitCode)):
		return k.start(ctx, state, pod)
	}
	if !gone {
		if !started {
			container.ExitCode = standin.ExitKilled
		}
		if err := k.report(ctx, pod, exitedStatus(pod, container.ExitCode)); err != nil {
			return 0, err
		}
	}
	return 0, k.cleanUp(ctx, state, pod, gone)
}

func finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func restarts(pod *corev1.Pod, exitCode int32) bool {
	policy := pod.Spec.RestartPolicy
	return policy == corev1.RestartPolicyAlways || policy == corev1.RestartPolicyOnFailure && exitCode != 0
}

func (k *Kubelets) start(ctx context.Context, state *podState, pod *corev1.Pod) (time.Duration, error) {
	if !state.resolved {
		volumes, err := k.resolveVolumes(ctx, pod)
		if err != nil {
			return 0, err
		}
		k.setVolumes(state, volumes)
		state.resolved = true
	}
	if err := k.report(ctx, pod, waitingStatus(pod)); err != nil {
		return 0, err
	}
	if !reportedAttached(k.node(pod.Spec.NodeName), state.volumes) || k.world.Held(standin.PodStart, pod) {
		return 0, nil
	}
	if wait := k.world.Remaining(fmt.Sprint("start ", pod.UID, state.starts), startDelay); wait > 0 {
		return wait, nil
	}
	if ok, err := k.mountable(ctx, pod.Spec.NodeName, state.volumes); !ok || !k.world.Truth.StartContainer(pod) {
		return 0, err
	}
	state.starts++
	if _, ok := pod.Annotations[standin.GuestAnnotation]; ok {
		guest := standin.Guest{ID: string(pod.UID), Name: pod.Name, Node: pod.Spec.NodeName, Pod: pod.UID}
		for _, v := range state.volumes {
			guest.Volumes = append(guest.Volumes, v.handle)
		}
		k.world.Truth.RunGuest(guest)
	}
	return 0, nil
}

// stop signals a pod's containers, and returns how long they may yet run.
func (k *Kubelets) stop(state *podState, pod *corev1.Pod, gone bool) time.Duration {
	if k.world.Held(standin.PodStop, pod) {
		return 0
	}
	if !state.signalled {
		state.signalled, state.trapped = true, k.world.Truth.Term(pod)
	}
	delay, code := stopDelay, int32(0)
	if state.trapped {
		delay, code = minimumGrace, standin.ExitKilled
		if !gone {
			delay = max(delay, time.Duration(ptr.Deref(pod.DeletionGracePeriodSeconds, 0))*time.Second)
		}
	}
	wait := k.world.Remaining("stop "+string(pod.UID), delay)
	if wait == 0 {
		k.world.Truth.Exit(pod.UID, code)
	}
	return wait
}

// cleanUp unmounts a stopped pod's volumes and, if it is being deleted, finishes that.
func (k *Kubelets) cleanUp(ctx context.Context, state *podState, pod *corev1.Pod, gone bool) error {
	if k.world.Held(standin.Unmount, pod) {
		return nil
	}
	k.setVolumes(state, nil)
	if gone {
		k.mu.Lock()
		defer k.mu.Unlock()
		delete(k.pods, string(pod.UID))
		return nil
	}
	if pod.DeletionTimestamp == nil || !finished(pod) || ptr.Deref(pod.DeletionGracePeriodSeconds, 0) == 0 {
		return nil
	}
	err := k.write(pod.Spec.NodeName, func() error {
		return k.kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
			GracePeriodSeconds: ptr.To[int64](0),
			Preconditions:      metav1.NewUIDPreconditions(string(pod.UID)),
		})
	})
	return ignoreStale(err)
}

// ignoreStale drops the errors that the pod's next event makes up for.
func ignoreStale(err error) error {
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return nil
	}
	return err
}

func (k *Kubelets) setVolumes(state *podState, volumes []volume) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !slices.Equal(state.volumes, volumes) {
		state.volumes = volumes
		k.nodeRunner.Add(state.pod.Spec.NodeName)
	}
}
