package kubevirt

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	conditionAbortRequested = "migrationAbortRequested"
	keptFinalMigrations     = 5
)

// attempt is one migration as a reconcile finds it.
type attempt struct {
	*VMIM
	key string
	vmi *VMI
	// target and hotplug are nil until they exist.
	target, hotplug *corev1.Pod
}

func (a attempt) deleted() bool { return a.DeletionTimestamp != nil }

// state is nil before the handoff, and once a successor has overwritten it.
func (a attempt) state() *MigrationState { return a.vmi.stateOf(a.UID) }

func (k *KubeVirt) syncMigration(ctx context.Context, key string, migration *VMIM, next *soonest) error {
	if k.held(key, Unattended) {
		return nil
	}
	a := attempt{VMIM: migration, key: key, vmi: k.vmis.get(key), target: k.targetPod(key, migration.UID)}
	if a.vmi == nil {
		// Upstream leaves the finalizer here, for good.
		return k.migrations.delete(ctx, migration)
	}
	a.hotplug = k.hotplugPod(a.target)
	if a.vmi.DeletionTimestamp == nil && k.mayMigrate(a) && (a.state() == nil || !a.state().Completed) {
		if err := k.drive(ctx, a, next); err != nil {
			return err
		}
	}
	if a.Final() {
		return k.finalize(ctx, a)
	}
	phase := k.nextPhase(a)
	if a.interrupted() && a.Status.MigrationState.separateClaims() {
		var err error
		if phase, err = k.recoveredPhase(ctx, a, next); err != nil {
			return err
		}
	}
	if phase == Failed || phase == Succeeded {
		if err := k.settleStateClaims(ctx, a, phase); err != nil {
			return err
		}
	}
	return k.migrations.update(ctx, authorController, migration, func(m *VMIM) {
		if a.deleted() && phase == m.Status.Phase || a.deleted() && phase == Failed && a.state() == nil {
			m.Status.Conditions = withCondition(m.Status.Conditions, Condition{Type: conditionAbortRequested, Status: corev1.ConditionTrue})
		}
		if phase != m.Status.Phase {
			m.Status.Phase = phase
			m.Status.Transitions = append(m.Status.Transitions, phaseTransition{phase, metav1.Now()})
		}
		if source := k.currentPod(a.vmi); source != nil && m.Status.MigrationState == nil && !k.legacy() {
			m.Status.MigrationState = &MigrationState{SourcePod: source.Name}
		}
		if state := m.Status.MigrationState; state != nil && a.target != nil && state.TargetStateClaim == "" {
			state.SourceStateClaim, state.TargetStateClaim = k.stateClaims(a)
		}
	}, "status")
}

// mayMigrate is false while the VMI's state belongs to another unfinished migration.
func (k *KubeVirt) mayMigrate(a attempt) bool {
	return k.migrations.find(a.key, func(m *VMIM) bool { return m.UID != a.UID && !m.Final() && a.vmi.stateOf(m.UID) != nil }) == nil
}

// drive makes the writes that the phase calls for.
func (k *KubeVirt) drive(ctx context.Context, a attempt, next *soonest) error {
	switch phase, state := a.Status.Phase, a.state(); {
	case phase == "" || phase == Succeeded:
	case phase == Running:
		if a.deleted() && state != nil {
			return k.vmis.update(ctx, authorController, a.vmi, func(vmi *VMI) { vmi.Status.MigrationState.AbortRequested = true })
		}
	case phase == PreparingTarget || phase == TargetReady || phase == Failed:
		if k.failsAlone(a) {
			return k.vmis.update(ctx, authorController, a.vmi, editState(func(s *MigrationState) {
				s.Start, s.End, s.Failed, s.Completed = cmp.Or(s.Start, now()), cmp.Or(s.End, now()), true, true
				if k.opts.Release == V1_9 {
					s.FailureReason = cmp.Or(s.FailureReason, "Target pod is down")
				}
			}))
		}
	case state != nil:
	case a.deleted():
		return k.pods.delete(ctx, a.target)
	case a.target == nil:
		if phase == Pending {
			return k.startTarget(ctx, a, next)
		}
	case a.target.Status.Phase == corev1.PodPending:
		return k.awaitTarget(ctx, a, next)
	case phase == Pending:
		return k.ensureHotplugPod(ctx, a.vmi, a.target, a.VMIM)
	case phase == Scheduled && podUp(a.target) && !k.held(a.key, BeforeHandoff):
		return k.handOff(ctx, a)
	}
	return nil
}

// failsAlone reports whether virt-controller marks the VMI's state as failed
// without asking a handler.
func (k *KubeVirt) failsAlone(a attempt) bool {
	state, release := a.state(), k.opts.Release
	switch {
	case state == nil || state.Failed:
		return false
	case a.Status.Phase == Failed && release == V1_9:
		return true
	case a.Status.Phase == Failed && release == V1_8:
		return state.End == nil
	}
	return (a.target == nil || podDown(a.target)) && state.Start == nil && (state.TargetPorts == nil || release == V1_9)
}

func (k *KubeVirt) handOff(ctx context.Context, a attempt) error {
	config, policy, err := k.configFor(ctx, a.vmi)
	if err != nil {
		return err
	}
	state := &MigrationState{
		MigrationUID: a.UID, SourceNode: a.vmi.Status.NodeName, TargetNode: a.target.Spec.NodeName, TargetPod: a.target.Name,
		Configuration: &config, PolicyName: policy,
	}
	if own := a.Status.MigrationState; own != nil {
		state.SourcePod, state.SourceStateClaim, state.TargetStateClaim = own.SourcePod, own.SourceStateClaim, own.TargetStateClaim
	}
	if a.hotplug != nil {
		state.TargetAttachmentPod = a.hotplug.UID
	}
	return k.vmis.update(ctx, authorController, a.vmi, func(vmi *VMI) {
		vmi.Status.MigrationState = state
		metav1.SetMetaDataLabel(&vmi.ObjectMeta, LabelTargetNode, state.TargetNode)
	})
}

// nextPhase judges an unfinished migration. No case looks at a node's health.
func (k *KubeVirt) nextPhase(a attempt) string {
	phase, state := a.Status.Phase, a.state()
	handedOff := slices.Contains([]string{PreparingTarget, TargetReady, Running}, phase)
	switch {
	case a.interrupted(), state == nil && (a.deleted() || handedOff), state != nil && state.Failed:
		return Failed
	case a.deleted() && conditionStatus(a.Status.Conditions, conditionAbortRequested) == "":
		return phase
	case a.hotplug != nil && podDown(a.hotplug), phase == "" && !k.mayMigrate(a):
		return Failed
	case phase == "":
		return Pending
	case phase == Pending && a.target != nil && (len(podVolumes(a.vmi, true)) == 0 || podUp(a.hotplug)):
		return Scheduling
	case phase == Scheduling && k.disksUp(a.vmi, a.target):
		return Scheduled
	case phase == Scheduled && state != nil:
		return PreparingTarget
	case phase == PreparingTarget && state.TargetAddress != "":
		return TargetReady
	case phase == TargetReady && state.Start != nil:
		return Running
	case phase == Running && state.Completed:
		return Succeeded
	}
	return phase
}

// finalize copies the state and lets the object go, whatever its pods are doing.
func (k *KubeVirt) finalize(ctx context.Context, a attempt) error {
	if a.Status.Phase == Failed {
		k.clock.remaining(failureOf(a.VMIM), 0)
	}
	state := a.state()
	if k.legacy() {
		state = a.vmi.Status.MigrationState
	}
	if state != nil {
		if err := k.migrations.update(ctx, authorController, a.VMIM, func(m *VMIM) { m.Status.MigrationState = state }, "status"); err != nil {
			return err
		}
	}
	if latest := k.migrations.find(a.key, func(m *VMIM) bool { return m.UID == a.UID }); latest != nil {
		if err := k.migrations.release(ctx, latest, FinalizerMigration); err != nil {
			return err
		}
	}
	final := slices.DeleteFunc(slices.Clone(k.migrations.list(a.key)), func(m *VMIM) bool { return !m.Final() || m.DeletionTimestamp != nil })
	if len(final) > keptFinalMigrations && final[0].UID == a.UID {
		return k.migrations.delete(ctx, a.VMIM)
	}
	return nil
}
