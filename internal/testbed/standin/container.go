package standin

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Exit codes that no process chooses.
const (
	ExitKilled    = 137
	ExitPowerLoss = 255
)

// Container is the processes of one pod, which start and stop together.
type Container struct {
	// Pod is the object as it was at the start. It may be gone from the API.
	Pod      *corev1.Pod
	Running  bool
	ExitCode int32
}

// Container returns a pod's containers, if they ever started.
func (t *Truth) Container(pod types.UID) (Container, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	container, ok := t.containers[pod]
	return container, ok
}

// Running reports whether a pod's containers really run.
func (t *Truth) Running(pod types.UID) bool {
	container, _ := t.Container(pod)
	return container.Running
}

// StartContainer is kubelet's. It returns false if the machine is off.
func (t *Truth) StartContainer(pod *corev1.Pod) (ok bool) {
	t.change(func() {
		if ok = !t.machines[pod.Spec.NodeName].off; ok {
			t.containers[pod.UID] = Container{Pod: pod, Running: true}
		}
	})
	return ok
}

// Exit ends a pod's containers, and any guest in them. Kubelet then reports the
// pod Succeeded if the code is 0 and Failed if not, or restarts it if its policy
// says so. A pod that does not run is left as it is.
func (t *Truth) Exit(pod types.UID, code int32) {
	if t.Running(pod) {
		t.change(func() { t.exit(pod, code) })
	}
}

func (t *Truth) exit(pod types.UID, code int32) {
	if container := t.containers[pod]; container.Running {
		t.containers[pod] = Container{Pod: container.Pod, ExitCode: code}
		maps.DeleteFunc(t.guests, func(_ string, guest Guest) bool { return guest.Pod == pod })
	}
}

// OnTerm registers a handler for the SIGTERM that a deleted pod gets. If it
// returns true, the pod runs on until Exit is called or its scaled grace period
// is over. A pod that no handler claims exits with 0 after a moment.
func (t *Truth) OnTerm(trap func(pod *corev1.Pod) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.trappers = append(t.trappers, trap)
}

// Term is kubelet's. It reports whether a handler claimed the signal.
func (t *Truth) Term(pod *corev1.Pod) bool {
	trappers := read(t, func() []func(*corev1.Pod) bool { return t.trappers })
	return slices.ContainsFunc(trappers, func(trap func(*corev1.Pod) bool) bool { return trap(pod) })
}

// Stage is a point in a pod's life at which kubelet can be held.
type Stage int

const (
	// PodStart keeps a pod Pending, with its volumes attached.
	PodStart Stage = iota
	// PodStop keeps a deleted pod's containers running, past any grace period.
	PodStop
	// Unmount keeps a stopped pod's volumes in the node's volumesInUse, and a
	// deleted pod's object in the API.
	Unmount
	// Readiness fails a running pod's readiness probe.
	Readiness
)

type hold struct {
	stage Stage
	match func(*corev1.Pod) bool
}

// Hold stops kubelet at a stage for the pods that match, until released.
func (w *World) Hold(stage Stage, match func(*corev1.Pod) bool) (release func()) {
	h := &hold{stage, match}
	w.mu.Lock()
	w.holds[h] = struct{}{}
	w.mu.Unlock()
	w.Truth.change(func() {})
	return func() {
		w.mu.Lock()
		delete(w.holds, h)
		w.mu.Unlock()
		w.Truth.change(func() {})
	}
}

// Held reports whether a Hold applies.
func (w *World) Held(stage Stage, pod *corev1.Pod) bool {
	w.mu.Lock()
	holds := slices.Collect(maps.Keys(w.holds))
	w.mu.Unlock()
	return slices.ContainsFunc(holds, func(h *hold) bool { return h.stage == stage && h.match(pod) })
}

// OnNode matches the pods of a node, for Hold.
func OnNode(node string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return pod.Spec.NodeName == node }
}
