package kubevirt

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// syncHandlers plays the launchers of one VMI, and the handlers of their nodes.
// It makes one write at most: the watch then brings it back.
func (k *KubeVirt) syncHandlers(ctx context.Context, key string) (time.Duration, error) {
	vmi := k.vmis.get(key)
	if vmi == nil {
		return 0, nil
	}
	var next soonest
	k.runLaunchers(vmi, &next)
	for _, step := range []handlerStep{k.tendGuest, k.tendSource, k.tendTarget} {
		edit, err := step(ctx, vmi, &next)
		if err == nil && edit != nil {
			err = k.vmis.updateInPlace(ctx, authorHandler, vmi, edit)
		}
		if err != nil || edit != nil {
			return time.Duration(next), err
		}
	}
	return time.Duration(next), nil
}

// handlerStep returns the change that a handler makes to the VMI, or nil.
type handlerStep func(ctx context.Context, vmi *VMI, next *soonest) (func(*VMI), error)

func editState(edit func(*MigrationState)) func(*VMI) {
	return func(vmi *VMI) { edit(vmi.Status.MigrationState) }
}

func now() *metav1.Time { return ptr.To(metav1.Now()) }

// tendGuest boots the guest, and reports its end.
func (k *KubeVirt) tendGuest(ctx context.Context, vmi *VMI, next *soonest) (func(*VMI), error) {
	if !k.handlerUp(vmi.Status.NodeName) {
		return nil, nil
	}
	truth, pod := k.world.Truth, k.currentPod(vmi)
	_, runs := truth.Guest(string(vmi.UID))
	launcherRuns := pod != nil && truth.Running(pod.UID)
	switch {
	case vmi.Final():
		if launcherRuns {
			truth.Exit(pod.UID, 0)
		}
	case vmi.Status.Phase == Running && k.leftUnreported(vmi):
		return func(vmi *VMI) { vmi.Status.Phase = Failed }, nil
	case vmi.Status.Phase == Running && !runs, vmi.Status.Phase == Scheduled && !launcherRuns:
		phase := Failed
		if vmi.DeletionTimestamp != nil {
			phase = Succeeded
		} else if pod != nil && !launcherRuns {
			if container, _ := truth.Container(pod.UID); container.ExitCode == 0 && !vmi.migrating() {
				phase = Succeeded
			}
		}
		return func(vmi *VMI) { vmi.Status.Phase = phase }, nil
	case vmi.Status.Phase == Scheduled && k.real != nil && vmi.Status.SELinuxContext == "":
		// A real controller makes no hotplug pod and no target without it.
		return func(vmi *VMI) { vmi.Status.SELinuxContext = "none" }, nil
	case vmi.Status.Phase == Scheduled && k.disksUp(vmi, pod) && next.over(k.world.Remaining("boot/"+string(vmi.UID), bootDelay)):
		return k.boot(ctx, vmi, pod)
	}
	return nil, nil
}

// leftUnreported is true once the guest has switched and virt-controller has
// closed the state. To the source's handler the domain has then simply gone.
func (k *KubeVirt) leftUnreported(vmi *VMI) bool {
	t, _ := k.transferOf(vmi.UID)
	state := vmi.stateOf(t.migration)
	return t.stage == switched && state != nil && state.Failed && vmi.Status.NodeName == state.SourceNode
}

func (k *KubeVirt) boot(ctx context.Context, vmi *VMI, pod *corev1.Pod) (func(*VMI), error) {
	migratable := Condition{Type: "LiveMigratable", Status: corev1.ConditionTrue, Probed: now(), Changed: now()}
	for _, v := range append(podVolumes(vmi, false), podVolumes(vmi, true)...) {
		claim, err := k.claim(ctx, vmi.Namespace, v.PersistentVolumeClaim.ClaimName)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteMany) {
			migratable.Status, migratable.Reason = corev1.ConditionFalse, "DisksNotLiveMigratable"
		}
	}
	guest, err := k.guestIn(ctx, vmi, pod)
	if err != nil || !k.world.Truth.RunGuest(guest) {
		return nil, err
	}
	return func(vmi *VMI) {
		vmi.Status.Phase, vmi.Status.MigrationMethod = Running, "LiveMigration"
		vmi.Status.Conditions = withCondition(vmi.Status.Conditions, migratable)
		if k.real == nil {
			vmi.Status.VolumeStatus = k.volumeStatuses(vmi, pod)
		} else {
			nameDevices(vmi)
		}
	}, nil
}

// nameDevices completes the volumes' statuses that a real controller has begun.
func nameDevices(vmi *VMI) {
	for i := range vmi.Status.VolumeStatus {
		status := &vmi.Status.VolumeStatus[i]
		if disk := slices.IndexFunc(vmi.Spec.Volumes, func(v volume) bool { return v.Name == status.Name }); disk >= 0 {
			status.Target = fmt.Sprintf("sd%c", 'a'+disk)
		}
		if status.Hotplug != nil {
			status.Phase = "Ready"
		}
	}
}

// tendSource starts the transfer, passes an abort on, and reports a failure.
func (k *KubeVirt) tendSource(ctx context.Context, vmi *VMI, next *soonest) (func(*VMI), error) {
	state := vmi.Status.MigrationState
	if state == nil || state.TargetPorts == nil || state.Failed || state.End != nil || vmi.Final() || !k.handlerUp(state.SourceNode) {
		return nil, nil
	}
	t, _ := k.transferOf(vmi.UID)
	if t.migration != state.MigrationUID {
		if k.held(ownKey(vmi), BeforeTransfer) || !next.over(k.world.Remaining("start/"+string(state.MigrationUID), transferStartDelay)) {
			return nil, nil
		}
		if started, err := k.startTransfer(ctx, vmi, next); !started {
			return nil, err
		}
	}
	t, _ = k.transferOf(vmi.UID)
	fate := ask(&k.script, func(s *script) fate { return s.fates[t.migration] })
	switch {
	case state.Start == nil:
		return editState(func(s *MigrationState) { s.Mode, s.Start = "PreCopy", now() }), nil
	case t.stage == postCopy && state.Mode != "PostCopy" && !k.held(ownKey(vmi), BeforeReport):
		return editState(func(s *MigrationState) { s.Mode = "PostCopy" }), nil
	case t.stage == switched && k.legacy() && !k.held(ownKey(vmi), BeforeReport):
		return editState(func(s *MigrationState) { s.End, s.Completed = now(), true }), nil
	case t.stage == copying && state.AbortRequested && !t.aborting && !fate.loseAbort:
		if !next.over(k.world.Remaining(t.timer("relay"), abortRelayDelay)) {
			return nil, nil
		}
		if state.AbortStatus == "" && k.opts.Release != V1_9 {
			return editState(func(s *MigrationState) { s.AbortStatus = "Aborting" }), nil
		}
		t.aborting = true
		k.setTransfer(vmi.UID, t)
		k.handlers.Add(ownKey(vmi))
	case t.stage >= timedOut:
		return editState(func(s *MigrationState) { k.reportFailure(s, t) }), nil
	}
	return nil, nil
}

func (k *KubeVirt) startTransfer(ctx context.Context, vmi *VMI, next *soonest) (bool, error) {
	state := vmi.Status.MigrationState
	source, runs := k.world.Truth.Guest(string(vmi.UID))
	if !runs {
		return false, nil
	}
	t := transfer{migration: state.MigrationUID, source: source, config: *state.Configuration, stage: broken, copiesDisks: len(vmi.Status.MigratedVolumes) > 0}
	if memory := vmi.Spec.Domain.Memory.Guest; memory != nil {
		t.memoryBytes = memory.Value()
	}
	if pod := k.targetPod(ownKey(vmi), state.MigrationUID); pod != nil {
		target, err := k.guestIn(ctx, vmi, pod)
		if err != nil {
			return false, err
		}
		t.target, t.stage = target, copying
		// The launcher's clocks start now, ahead of the report.
		k.overdue(t, next)
	}
	k.setTransfer(vmi.UID, t)
	return true, nil
}

func (k *KubeVirt) reportFailure(state *MigrationState, t transfer) {
	state.End, state.Failed, state.Completed = now(), true, k.legacy() || k.opts.Release == V1_9
	var reason string
	switch t.stage {
	case broken:
		reason = "Live migration failed: the connection to the target was lost"
	case timedOut:
		// KubeVirt's own timeouts read as an abort that nobody requested. Skipped
		// time cannot be added to the end, so it is taken off the start.
		reason, state.AbortStatus = t.expiry.reason, Succeeded
		state.Start = &metav1.Time{Time: state.End.Add(-t.expiry.took)}
	default:
		reason, state.AbortStatus = "Live migration aborted ", Succeeded
	}
	if !k.legacy() {
		state.FailureReason = reason
	}
}

// tendTarget publishes the ports, reports the guest's arrival, and cleans up.
func (k *KubeVirt) tendTarget(_ context.Context, vmi *VMI, next *soonest) (func(*VMI), error) {
	state := vmi.Status.MigrationState
	if state == nil || !k.handlerUp(state.TargetNode) {
		return nil, nil
	}
	vm, truth := ownKey(vmi), k.world.Truth
	after := func(name string, delay time.Duration) bool {
		return next.over(k.world.Remaining(name+"/"+string(state.MigrationUID), delay))
	}
	pod := k.targetPod(vm, state.MigrationUID)
	runs := pod != nil && truth.Running(pod.UID)
	t, _ := k.transferOf(vmi.UID)
	current, arrived := t.migration == state.MigrationUID, vmi.Status.NodeName == state.TargetNode
	if state.Failed && runs && k.stopsTarget(vmi) && after("target exit", targetExitDelay) {
		truth.Exit(pod.UID, 0)
	}
	switch {
	case state.Failed || state.Completed && arrived:
		if vmi.Labels[LabelTargetNode] != "" && after("label", targetLabelDelay) {
			return func(vmi *VMI) { delete(vmi.Labels, LabelTargetNode) }, nil
		}
	case vmi.Final() || !runs:
	case state.TargetPorts == nil:
		if !k.held(vm, BeforePorts) && after("ports", portsDelay) {
			address := fmt.Sprintf("192.0.2.%d", 11+slices.Index(k.world.Nodes, state.TargetNode))
			return editState(func(s *MigrationState) {
				s.TargetAddress, s.TargetPorts = address, map[string]int{"40001": 0, "40002": 49152}
			}), nil
		}
	case !current || state.Start == nil:
	case !state.TargetDomainDetected:
		if after("detect", domainDetectDelay) {
			return editState(func(s *MigrationState) { s.TargetDomainDetected = true }), nil
		}
	case t.stage != switched || k.held(vm, BeforeReport):
	case !arrived && (!k.legacy() || state.Completed && after("complete", completionDelay)):
		return reportArrival, nil
	case arrived && after("complete", completionDelay):
		return func(vmi *VMI) { vmi.Status.MigrationState.Completed = true; k.finishVolumes(vmi) }, nil
	}
	return nil, nil
}

// stopsTarget reports whether a failed migration's target is told to exit, which
// it does even if it has the guest. Upstream that takes over a second, in which
// virt-controller sees the failure and so needs no recovery Job.
func (k *KubeVirt) stopsTarget(vmi *VMI) bool {
	state := vmi.Status.MigrationState
	unseen := state.separateClaims() && k.attended(vmi) &&
		k.migrations.find(ownKey(vmi), func(m *VMIM) bool { return m.UID == state.MigrationUID && !m.Final() }) != nil
	return k.legacy() || !vmi.Final() && !unseen
}

func reportArrival(vmi *VMI) {
	state := vmi.Status.MigrationState
	state.End, state.TargetDomainReady = now(), now()
	vmi.Status.NodeName, vmi.Status.EvacuationNodeName = state.TargetNode, ""
	vmi.Labels[LabelNodeName] = state.TargetNode
}
