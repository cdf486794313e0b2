package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	locate "github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// phaseSince is when the migration entered its phase.
func phaseSince(m *kubevirt.Migration) (since time.Time) {
	for _, t := range m.Status.Transitions {
		since = latest(since, t.Time.Time)
	}
	if since.IsZero() {
		return m.CreationTimestamp.Time
	}
	return since
}

func queued(m *kubevirt.Migration) bool {
	return m.Status.Phase == "" || m.Status.Phase == kubevirt.PhasePending
}

// migrationCauses says why a migration has not ended, or has not gone.
func (g guest) migrationCauses(m *kubevirt.Migration) []cause {
	ref := kubevirt.Migrations.RefTo(m)
	if m.Final() || g.vmi == nil && m.DeletionTimestamp != nil {
		return held(ref, m)
	}
	if m.IsHold() && m.DeletionTimestamp == nil {
		return dated(m.CreationTimestamp.Time, stalled(ref, "It keeps the guest where it is, for an abort of its storage migration that has not finished.",
			"Do not delete it. Finish that abort with "+plugin("abort", "storage-migration", m.Namespace, m.Spec.VMIName)+"."))
	}
	state := cmp.Or(g.vmi.StateOf(m.UID), &kubevirt.MigrationState{})
	if down := first(g.s.nodeCauses(g.node()), g.s.nodeCauses(state.TargetNode)); len(down) > 0 {
		return down
	}
	if m.DeletionTimestamp != nil && !state.PostCopy() {
		return dated(deletedAt(m), first(g.s.handlerCauses(state.SourceNode), g.s.handlerCauses(state.TargetNode), g.s.controllerCauses(), causesOf(waiting, g.migrationBlockers(m)...)))
	}
	abort := "Abort it with " + plugin("abort", "vmim", m.Namespace, m.Name) + ", and migrate again."
	silent := func(node, absent string) []cause {
		return first(g.s.handlerCauses(node), stalled(ref, fmt.Sprintf("It is %s, and virt-handler on node %s %s.", m.Status.Phase, node, absent), "Read that virt-handler's log. "+abort))
	}
	var causes []cause
	switch {
	case queued(m):
		causes = first(g.queueCauses(m), g.s.controllerCauses(), stalled(ref, "It is Pending, with no target pod, and KubeVirt gives no reason.", "Read the log of virt-controller. "+abort))
	case m.Status.Phase == "WaitingForSync" || m.Status.Phase == "Synchronizing":
		causes = stalled(ref, "Its other half, in another cluster or namespace, has not answered.", "Check that a migration with the same migrationID exists there, and that the two can connect. Or delete both.")
	case m.Status.Phase == kubevirt.PhaseRunning:
		causes = first(faults(g.targetCauses(m, abort)), g.s.handlerCauses(state.SourceNode), g.s.handlerCauses(state.TargetNode), g.transferCauses(m, state, abort))
	case state.TargetNode == "":
		causes = first(g.targetCauses(m, abort), g.s.controllerCauses(),
			stalled(ref, fmt.Sprintf("It is %s, and virt-controller has not handed it to a target.", m.Status.Phase), "Read the log of virt-controller. "+abort))
	case len(state.TargetPorts) == 0:
		causes = first(g.targetCauses(m, abort), silent(state.TargetNode, "has not opened the target's ports"))
	default:
		causes = first(g.targetCauses(m, abort), silent(state.SourceNode, "has not begun the transfer"))
	}
	return dated(phaseSince(m), causes)
}

// targetCauses says what the target's pods lack.
func (g guest) targetCauses(m *kubevirt.Migration, abort string) (causes []cause) {
	launcher := locate.Migration{UID: m.UID, Pods: g.pods}.TargetLauncher()
	if launcher == nil || g.vmi == nil {
		return nil
	}
	var has []string
	for _, pod := range g.pods {
		if pod == launcher || kubevirt.ControllerUID(pod) == launcher.UID {
			causes, has = append(causes, g.s.podCauses(pod)...), append(has, kube.PodClaims(pod)...)
		}
	}
	if len(causes) > 0 || launcher.Status.Phase != corev1.PodRunning || m.Status.Phase == kubevirt.PhaseRunning {
		return deepest(causes)
	}
	// KubeVirt gives the target a hotplug pod once, for the disks that it knew of then.
	var wanted []string
	for _, v := range g.vmi.Spec.Volumes {
		if v.PersistentVolumeClaim.Hotpluggable || v.DataVolume.Hotpluggable {
			wanted = append(wanted, v.PersistentVolumeClaim.ClaimName, v.DataVolume.Name)
		}
	}
	lacking := slices.DeleteFunc(kubevirt.SortedNames(wanted), func(claim string) bool { return slices.Contains(has, claim) })
	if len(lacking) == 0 || g.vmi.MovesStorage() {
		return nil
	}
	since := latest(phaseSince(m), podCondition(launcher, corev1.PodReady).LastTransitionTime.Time)
	return dated(since, because(fault, ReasonTargetLacksDisk, kubevirt.Migrations.RefTo(m),
		fmt.Sprintf("No hotplug pod gives its target, on node %s, the disk of claim %s.", launcher.Spec.NodeName, strings.Join(lacking, ", ")), abort))
}

// queueCauses says why KubeVirt makes no target.
func (g guest) queueCauses(m *kubevirt.Migration) []cause {
	ref := kubevirt.Migrations.RefTo(m)
	if kubevirt.Has(m.Status.Conditions, "migrationRejectedByResourceQuota", "True") {
		return g.quotaCauses(m)
	}
	if waits := m.Waits(); len(waits) > 0 {
		return because(waiting, reasonMigrationQueued, ref, fmt.Sprintf("KubeVirt makes no target, because %s.", strings.Join(waits, ", and ")),
			"End that, or run "+plugin("abort", "vmim", m.Namespace, m.Name)+".")
	}
	return first(g.leftoverCauses(), g.s.slotCauses(g))
}

// quotaCauses names the fullest quota, since KubeVirt does not say which one refused.
func (g guest) quotaCauses(m *kubevirt.Migration) []cause {
	object, fullest, most := kubevirt.Migrations.RefTo(m), "", -1.0
	for _, quota := range all(g.s, quotas, g.namespace, kube.All) {
		limits := quota.Status.Hard
		if len(limits) == 0 {
			limits = quota.Spec.Hard
		}
		for _, name := range sets.List(sets.KeySet(limits)) {
			hard, used := limits[name], quota.Status.Used[name]
			ofPods := strings.HasSuffix(string(name), "cpu") || strings.HasSuffix(string(name), "memory") || strings.HasSuffix(string(name), "pods")
			if share := used.AsApproximateFloat64() / max(hard.AsApproximateFloat64(), 1e-9); ofPods && share > most {
				object, most, fullest = quotas.RefTo(quota), share, fmt.Sprintf(" In quota %s, %s of %s %s is used.", quota.Name, &used, &hard, name)
			}
		}
	}
	return because(fault, ReasonOverQuota, object, "The namespace's ResourceQuota has no room for a migration's target pod, which is as large as its VM."+fullest,
		"Raise the quota by the size of the VM, or stop another VM of the namespace. The migration then goes on.")
}

// slotCauses is for a VM that waits its turn under KubeVirt's limits on parallel
// migrations. That is no fault, unless all those ahead of it are stuck.
func (s *snapshot) slotCauses(g guest) []cause {
	if s.activeMigrations == nil {
		migrations, known := list(s, kubevirt.Migrations, "", kube.All)
		s.activeMigrations, s.seesFlying = []activeMigration{}, known && len(s.opts.Omitted) == 0
		for _, m := range migrations {
			if !m.Final() && !queued(m) {
				other := s.guest(m.Namespace, m.Spec.VMIName)
				s.activeMigrations = append(s.activeMigrations, activeMigration{other.ref().String(), other.node(), other.migrationCauses(m)})
			}
		}
	}
	limits := s.installationDetail().Spec.Configuration.Migrations
	onNode := slices.DeleteFunc(slices.Clone(s.activeMigrations), func(f activeMigration) bool { return f.source != g.node() })
	ahead := slices.DeleteFunc(slices.Clone(s.activeMigrations), func(f activeMigration) bool { return f.vm != g.ref().String() })
	switch {
	case len(ahead) > 0:
	case len(onNode) >= cmp.Or(limits.PerNode, kubevirt.DefaultMigrationsPerNode):
		ahead = onNode
	case len(s.activeMigrations) >= cmp.Or(limits.PerCluster, kubevirt.DefaultMigrationsPerCluster):
		ahead = s.activeMigrations
	case !s.seesFlying:
		return first(s.controllerCauses(), busy)
	default:
		// A slot that has just been freed is taken within moments.
		return s.justFreed()
	}
	var causes []cause
	for _, f := range ahead {
		if !slices.ContainsFunc(f.causes, s.overdue) {
			return busy
		}
		causes = append(causes, f.causes...)
	}
	return causes
}

// activeMigration is a migration that has one of KubeVirt's slots.
type activeMigration struct {
	vm, source string
	causes     []cause
}

func (s *snapshot) justFreed() []cause {
	for _, m := range all(s, kubevirt.Migrations, "", kube.All) {
		if m.Final() && s.now.Sub(phaseSince(m)) < s.opts.After {
			return busy
		}
	}
	return nil
}

func (s *snapshot) installation() *kubevirt.Installation {
	if found := all(s, kubevirt.Installations, "", kube.All); len(found) > 0 {
		return found[0]
	}
	return &kubevirt.Installation{}
}

func (s *snapshot) installationDetail() kubevirt.Detail {
	installation := s.installation()
	return detail[kubevirt.Detail](s, kubevirt.Installations, installation.Namespace, installation.Name)
}

// transferCauses lets a transfer run for as long as KubeVirt does: its timeout, and as
// long again where it may then pause the guest or switch to post-copy.
func (g guest) transferCauses(m *kubevirt.Migration, state *kubevirt.MigrationState, abort string) []cause {
	ref := kubevirt.Migrations.RefTo(m)
	switch {
	case state.MigrationUID == "":
		return first(g.s.controllerCauses(), stalled(ref, "It is Running, and its VMI shows no such migration.", "Read the log of virt-controller. "+abort))
	case state.End != nil:
		return dated(state.End.Time, first(g.s.controllerCauses(), stalled(ref, "Its transfer has ended, and KubeVirt has not finished with it.",
			fmt.Sprintf("Read the logs of virt-controller, and of virt-handler on node %s. Stop no launcher.", state.TargetNode))))
	case state.Configuration == nil || state.Configuration.CompletionTimeoutPerGiB == nil || *state.Configuration.CompletionTimeoutPerGiB <= 0 || state.PostCopy():
		return busy
	}
	const longest = 1 << 32 // seconds, which cannot overflow a Duration
	gigabytes := max(1, float64(g.vmi.MigrationBytes()+1e9-1)/1e9)
	limit := time.Duration(min(2*gigabytes*float64(*state.Configuration.CompletionTimeoutPerGiB), longest)) * time.Second
	since := phaseSince(m)
	if state.Start != nil {
		since = state.Start.Time
	}
	if g.s.now.Sub(since) < limit {
		return busy
	}
	return dated(since, stalled(ref, fmt.Sprintf("Its transfer has outlasted KubeVirt's own timeout, and virt-handler on node %s has reported no end.", state.SourceNode), abort))
}

// failureCauses is for a VM that must leave its node, and whose migrations keep failing.
// Each one is young, so none is ever overdue itself.
func (g guest) failureCauses() []cause {
	ended := slices.DeleteFunc(slices.Clone(g.migrations), func(m *kubevirt.Migration) bool { return !m.Final() })
	slices.SortStableFunc(ended, func(a, b *kubevirt.Migration) int { return phaseSince(b).Compare(phaseSince(a)) })
	failed := 0
	for failed < len(ended) && ended[failed].Status.Phase == kubevirt.PhaseFailed && ended[failed].Annotations[kubevirt.AnnotationEvacuation] == g.node() {
		failed++
	}
	if failed < 2 {
		return nil
	}
	message := fmt.Sprintf("Its last %d evacuations have failed.", failed)
	if state := cmp.Or(ended[0].State(), g.vmi.StateOf(ended[0].UID)); state != nil && state.FailureReason != "" {
		message += fmt.Sprintf(" KubeVirt says %q.", state.FailureReason)
	}
	return dated(phaseSince(ended[failed-1]), because(symptom, ReasonMigrationsFailing, kubevirt.VMIs.RefTo(g.vmi), message,
		"Read "+kubectl(g.namespace, "events --for vmim/%s", ended[0].Name)+". Clear that cause, or stop the VM."))
}
