package medik8s

import (
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// The phases of a SelfNodeRemediation, which starts with none.
const (
	PhasePreReboot = "Pre-Reboot-Completed"
	PhaseRebooted  = "Reboot-Completed"
	PhaseFenced    = "Fencing-Completed"
)

const (
	// watchdogTime is how long a node takes to learn of its remediation, and
	// its watchdog to fire. safeTime is when the manager assumes that it has.
	watchdogTime = 120 * time.Second
	safeTime     = 180 * time.Second
	cleanupPoll  = 5 * time.Second
)

type selfNode struct {
	operator
	machines func(node string) Machine
	rebooted sync.Map
}

// StartSelfNode runs the SelfNodeRemediation manager and the nodes' agents. A
// node whose machine is nil has a watchdog that never fires, which the manager
// does not notice. It acts only on nodes with AnnotationCapable.
func StartSelfNode(w *standin.World, machines func(node string) Machine) error {
	s := &selfNode{operator: newOperator(w, SelfNode), machines: machines}
	return s.run(s.reconcile)
}

func (s *selfNode) reconcile(ctx context.Context, r *remediation) (time.Duration, error) {
	if r.timedOut() {
		if !r.deleting() {
			r.set(metav1.ConditionFalse, "RemediationTimeoutByNHC", processing, succeeded)
			return 0, nil
		}
		if err := s.setTaint(ctx, r.node(), outOfService, false); err != nil {
			return 0, err
		}
		return 0, s.finalize(ctx, r)
	}
	if r.status.Phase != PhaseFenced {
		r.set(metav1.ConditionTrue, "RemediationStarted", processing)
		r.set(metav1.ConditionUnknown, "RemediationStarted", succeeded)
	}
	switch r.status.Phase {
	case "":
		return s.prepare(ctx, r)
	case PhasePreReboot:
		return s.awaitReboot(r), nil
	case PhaseRebooted:
		return s.removeWorkloads(ctx, r)
	}
	if r.deleting() {
		return 0, s.finalize(ctx, r)
	}
	return 0, nil
}

func (s *selfNode) prepare(ctx context.Context, r *remediation) (time.Duration, error) {
	node, err := s.Kube.CoreV1().Nodes().Get(ctx, r.node(), metav1.GetOptions{})
	switch {
	case err != nil:
		return 0, err
	case node.Annotations[AnnotationCapable] != "true":
		r.status.LastError = "Node is not capable to reboot itself"
		return s.world.Scaled(cleanupPoll), nil
	case !s.holds(r):
		return 0, s.setFinalizer(ctx, r, true)
	}
	r.status.Phase, r.status.LastError = PhasePreReboot, ""
	r.status.TimeAssumedRebooted = new(metav1.NewTime(time.Now().Add(s.world.Scaled(safeTime))))
	return 0, s.setTaint(ctx, r.node(), s.ownTaint(), true)
}

// awaitReboot plays both sides. The agent ignores a remediation that is being
// deleted, while the manager goes on with it.
func (s *selfNode) awaitReboot(r *remediation) time.Duration {
	id := string(r.GetUID())
	if left := s.world.Remaining("watchdog "+id, watchdogTime); left > 0 {
		return left
	}
	_, done := s.rebooted.LoadOrStore(id, true)
	if machine := s.machines(r.node()); !done && !r.deleting() && machine != nil && machine.Powered() {
		machine.PowerOff()
		machine.PowerOn()
	}
	if left := s.world.Remaining("margin "+id, safeTime-watchdogTime); left > 0 {
		return left
	}
	r.status.Phase = PhaseRebooted
	return 0
}

func (s *selfNode) removeWorkloads(ctx context.Context, r *remediation) (time.Duration, error) {
	var err error
	if r.spec("remediationStrategy") == "ResourceDeletion" {
		err = s.deletePods(ctx, r.node())
	} else {
		if err := s.setTaint(ctx, r.node(), outOfService, true); err != nil {
			return 0, err
		}
		if clean, err := s.clean(ctx, r.node()); err != nil || !clean {
			return s.world.Scaled(cleanupPoll), err
		}
		err = s.setTaint(ctx, r.node(), outOfService, false)
	}
	r.status.Phase = PhaseFenced
	r.set(metav1.ConditionFalse, "RemediationFinishedSuccessfully", processing)
	r.set(metav1.ConditionTrue, "RemediationFinishedSuccessfully", succeeded)
	return 0, err
}

// clean reports whether the node has no terminating pod and no attachment.
func (s *selfNode) clean(ctx context.Context, node string) (bool, error) {
	pods, err := s.podsOn(ctx, node)
	if err != nil || slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return pod.DeletionTimestamp != nil }) {
		return false, err
	}
	attachments, err := s.Kube.StorageV1().VolumeAttachments().List(ctx, metav1.ListOptions{})
	return !slices.ContainsFunc(attachments.Items, func(va storagev1.VolumeAttachment) bool { return va.Spec.NodeName == node }), err
}

func (s *selfNode) finalize(ctx context.Context, r *remediation) error {
	if err := s.setTaint(ctx, r.node(), s.ownTaint(), false); err != nil {
		return err
	}
	return s.setFinalizer(ctx, r, false)
}
