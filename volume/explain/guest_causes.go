package explain

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	locate "github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// handlerSilence is how old a heartbeat is when KubeVirt itself gives a node up.
const handlerSilence = 5 * time.Minute

// ref names the VM, or a VMI that has none.
func (g guest) ref() belay.Ref {
	if g.vm == nil {
		return kubevirt.VMIs.Ref(g.namespace, g.name)
	}
	return kubevirt.VMs.RefTo(g.vm)
}

func (g guest) vmDetail() kubevirt.Detail {
	return detail[kubevirt.Detail](g.s, kubevirt.VMs, g.namespace, g.name)
}

func (g guest) vmiDetail() kubevirt.Detail {
	return detail[kubevirt.Detail](g.s, kubevirt.VMIs, g.namespace, g.name)
}

// lastMove is when the VMI's latest migration began or ended, or zero.
func lastMove(vmi *kubevirt.VMI) (last time.Time) {
	if state := vmi.Status.MigrationState; state != nil && state.End != nil {
		return state.End.Time
	} else if state != nil && state.Start != nil {
		return state.Start.Time
	}
	return last
}

func (s *snapshot) controllerCauses() []cause {
	return s.componentCauses("", kubevirt.LabelComponent, kubevirt.ComponentController, "")
}

// handlerCauses says why nothing acts for KubeVirt on the node.
func (s *snapshot) handlerCauses(name string) []cause {
	if name == "" {
		return nil
	}
	if down := s.nodeCauses(name); len(down) > 0 {
		return down
	}
	causes := s.componentCauses("", kubevirt.LabelComponent, kubevirt.ComponentHandler, name)
	if node := named(s, kube.Nodes, "", name); node != nil && len(causes) == 0 {
		if beat := kube.Stamp(node.Annotations[kubevirt.AnnotationHeartbeat]).Time(); !beat.IsZero() && s.now.Sub(beat) > handlerSilence {
			return dated(beat, because(fault, ReasonComponentDown, kube.Nodes.RefTo(node),
				fmt.Sprintf("Its virt-handler has sent no heartbeat since %s.", beat.UTC().Format(time.RFC3339)),
				"Read that virt-handler's log, and delete its pod to restart it. Wait while a migration to or from the node is in post-copy: its stream passes through that pod, and cutting it kills the guest."))
		}
	}
	return causes
}

// causes returns what is stuck about the VM, apart from its migrations and its disks' own faults.
func (g guest) causes() []cause {
	var pods, disks []cause
	for _, pod := range g.pods {
		// The pods of an unfinished migration's target are that migration's to explain.
		if !g.inFlight(kubevirt.MigrationOf(pod)) {
			pods = append(pods, g.s.podCauses(pod)...)
		}
	}
	if down := deepest(pods); len(down) > 0 && down[0].depth == nodeDown {
		return down
	}
	if g.vmi != nil && len(pods) == 0 {
		disks = g.hotplugCauses()
	}
	return slices.Concat(pods, disks, g.leftoverCauses(), g.pauseCauses(), g.lifeCauses(len(pods) > 0))
}

// leftoverCauses are what a migration that is over has left behind.
func (g guest) leftoverCauses() []cause {
	if g.vmi == nil || g.vmi.Ending() || g.vmi.Status.MigrationState == nil && len(g.pods) < 2 {
		return nil
	}
	blockers, since := g.instanceBlockers(), lastMove(g.vmi)
	for _, pod := range g.pods {
		if left := g.leftoverTarget(pod); len(left) > 0 {
			blockers, since = append(blockers, left...), latest(since, startedAt(pod))
		}
		since = latest(since, lastChange(pod))
	}
	for _, m := range g.migrations {
		since = latest(since, phaseSince(m))
	}
	return dated(since, causesOf(fault, blockers...))
}

// pauseCauses passes over a pause that a user or a migration asked for.
func (g guest) pauseCauses() []cause {
	paused := g.vmiDetail().Status.Conditions.Get("Paused")
	switch {
	case g.vmi == nil || g.vmi.Ending() || paused.Status != "True":
		return nil
	case paused.Reason == "PausedByMigrationMonitor" && !slices.ContainsFunc(g.migrations, func(m *kubevirt.Migration) bool { return !m.Final() }):
		return dated(lastMove(g.vmi), because(fault, ReasonReportsError, kubevirt.VMIs.RefTo(g.vmi), "KubeVirt paused the guest for a migration that is over.",
			"Check that only one launcher has the guest, and unpause the VM."))
	case paused.Reason != "PausedIOError":
		return nil
	}
	var broken []cause
	for _, r := range g.disks() {
		broken = slices.Concat(broken, faults(g.s.serviceCauses(r)), faults(g.s.toCauses(r.BlockersOn(g.node()))))
	}
	remedy := "If a disk was only full or out of reach, mend that and unpause the VM. If its engine has restarted, unpausing does not help: the guest holds a device that has gone. " +
		"Stop the VM, and start it, which loses what the guest has not saved."
	if len(broken) > 0 {
		remedy = fmt.Sprintf("Clear %s on %s first. Then unpause the VM. If it pauses again, stop the VM, and start it.", broken[0].Reason, broken[0].Object)
	}
	return dated(paused.Since(), append(broken, because(fault, ReasonPausedOnError, kubevirt.VMIs.RefTo(g.vmi), "The guest was paused when a disk returned an I/O error.", remedy)...))
}

// hotplugCauses is for a disk that has no pod to complain for it.
func (g guest) hotplugCauses() (causes []cause) {
	if g.vmi.Ending() || g.vmi.Status.Phase != "Running" {
		return nil
	}
	for _, v := range g.vmiDetail().Status.Volumes {
		if slices.Contains([]string{"Pending", "Bound", "AttachedToNode", "MountedToPod", "Detaching", "UnMountedFromPod"}, v.Phase) {
			// The VMI's last change is no earlier than the disk's.
			causes = append(causes, dated(extraOf(g.s, kubevirt.VMIs, g.namespace, g.name).written, first(g.s.handlerCauses(g.node()), stalled(kubevirt.VMIs.RefTo(g.vmi),
				fmt.Sprintf("Its hotplugged disk %s has not left the phase %s: %q.", v.Name, v.Phase, v.Message),
				fmt.Sprintf("Read the log of virt-handler on node %s. Remove the disk and add it again, or restart the VM.", g.node()))))...)
		}
	}
	return causes
}

// lifeCauses says why the VM does not start, stop or go. If its pods have an
// explanation, they are the cause.
func (g guest) lifeCauses(podsExplain bool) []cause {
	var complaints []cause
	if g.vm != nil {
		complaints = causesOf(fault, locate.ManualRecovery(g.vm)...)
	}
	if podsExplain || len(complaints) > 0 {
		return complaints
	}
	vm := g.vmDetail().Status
	if c := vm.Conditions.Get("Failure"); c.Status == "True" {
		complaints = complaint(g.ref(), c, "Clear what that names; KubeVirt retries.")
	}
	if c := g.vmiDetail().Status.Conditions.Get("Synchronized"); c.Status == "False" && g.vmi != nil && !g.vmi.Final() {
		// The VM repeats its VMI's conditions.
		complaints = complaint(kubevirt.VMIs.RefTo(g.vmi), c, "Clear what that names; KubeVirt retries.")
	}
	if g.vm != nil && g.vm.DeletionTimestamp == nil {
		switch g.vm.Status.PrintableStatus {
		case "CrashLoopBackOff":
			complaints = append(complaints, because(fault, ReasonReportsError, g.ref(), fmt.Sprintf("Its guest has failed to start %d times in a row.", vm.StartFailure.Count),
				"Read "+kubectl(g.namespace, "events --for vm/%s", g.name)+", and the log of its last launcher.")...)
		case "DataVolumeError":
			complaints = append(complaints, because(fault, ReasonReportsError, g.ref(), "One of its DataVolumes has failed.", "Run "+kubectl(g.namespace, "describe datavolumes")+", and clear that error.")...)
		}
	}
	if len(complaints) > 0 {
		return complaints
	}
	return g.absenceCauses()
}

func (g guest) absenceCauses() []cause {
	const readLog = "Read the log of virt-controller."
	switch {
	case g.vmi != nil && g.vmi.DeletionTimestamp != nil:
		// A guest is given its grace period, which shows on the launcher only once that is deleted.
		return dated(deletedAt(g.vmi), first(g.s.handlerCauses(g.node()), g.s.controllerCauses(), held(kubevirt.VMIs.RefTo(g.vmi), g.vmi)))
	case g.vm != nil && g.vm.DeletionTimestamp != nil:
		return dated(deletedAt(g.vm), first(g.s.controllerCauses(), held(g.ref(), g.vm)))
	case g.vmi == nil && g.vm != nil && (g.vm.Spec.RunStrategy == "Always" || g.vm.Spec.Running != nil && *g.vm.Spec.Running):
		since := latest(g.vmDetail().Status.Conditions.Get("Ready").Since(), extraOf(g.s, kubevirt.VMs, g.namespace, g.name).written)
		return dated(since, first(g.claimCauses(), g.s.controllerCauses(), stalled(g.ref(), "It should run, and has no VirtualMachineInstance.", readLog)))
	case g.vmi == nil || g.vmi.Final() || g.vmi.Status.Phase == "WaitingForSync":
		return nil
	}
	ref, since := kubevirt.VMIs.RefTo(g.vmi), time.Time{}
	for _, t := range g.vmiDetail().Status.Transitions {
		since = latest(since, t.Time.Time())
	}
	if since.IsZero() {
		since = g.vmi.CreationTimestamp.Time
	}
	ready := g.vmiDetail().Status.Conditions.Get("Ready")
	switch launched := slices.ContainsFunc(g.pods, func(pod *corev1.Pod) bool { return !kube.PodStopped(pod) }); {
	case g.vmi.Status.Phase == "Running" && !launched && ready.Status == "False":
		return dated(ready.Since(), first(g.s.handlerCauses(g.node()), g.s.controllerCauses(), stalled(ref, "It is Running, and has no launcher pod.", readLog+" Stop the VM, and start it.")))
	case g.vmi.Status.Phase == "Running":
		return g.s.nodeCauses(g.node())
	case !launched:
		return dated(since, first(g.claimCauses(), g.s.controllerCauses(), stalled(ref, fmt.Sprintf("It is %q, and has no launcher pod.", g.vmi.Status.Phase), readLog)))
	case g.node() == "":
		return dated(since, first(g.s.controllerCauses(), stalled(ref, "Its launcher runs, and virt-controller has not handed it to the node.", readLog)))
	}
	return dated(since, first(g.s.handlerCauses(g.node()), g.s.warningOn(ref, g.vmi, since), stalled(ref,
		fmt.Sprintf("Its launcher runs, and virt-handler on node %s has not started the guest.", g.node()), "Read the logs of that virt-handler and of the launcher.")))
}

// claimCauses says which disk a VM waits for before it gets a launcher.
func (g guest) claimCauses() (causes []cause) {
	for _, r := range g.disks() {
		causes = append(causes, g.s.arrivalCauses(r, "")...)
	}
	// CDI makes the claims, and fills them for as long as that takes.
	if g.vm != nil && g.vm.Status.PrintableStatus == "Provisioning" {
		return first(slices.DeleteFunc(causes, func(c cause) bool { return c.depth == waiting || c.Reason == volume.ReasonClaimMissing }), busy)
	}
	return deepest(causes)
}
