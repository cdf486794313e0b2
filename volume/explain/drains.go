package explain

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/medik8s"
)

// drain is a node that is being emptied. No object says so, so it is read from the signs.
type drain struct {
	s    *snapshot
	node *corev1.Node
	// since is zero if the node's taints have no time.
	since time.Time
	// tainted means that KubeVirt moves every VM, marked or not.
	tainted bool
	// asked means that something is known to drain it. A cordon alone does not say so.
	asked bool
	// upgrade is Harvester's, if it is at this node.
	upgrade *harvester.Upgrade
}

const kindDrain = "Drain"

func (d drain) ref() belay.Ref { return belay.Ref{Kind: kindDrain, Name: d.node.Name} }

// drainOf returns false for a node that takes new workloads, and is asked for nothing.
func (s *snapshot) drainOf(node *corev1.Node) (d drain, leaving bool) {
	d = drain{s: s, node: node, asked: harvester.EnteringMaintenance(node)}
	for _, taint := range node.Spec.Taints {
		drains := taint.Effect == corev1.TaintEffectNoSchedule && taint.Key == cmp.Or(s.installation().Spec.Configuration.Migrations.NodeDrainTaintKey, kubevirt.DefaultDrainTaintKey)
		if d.tainted = d.tainted || drains; taint.TimeAdded != nil && (drains || taint.Key == corev1.TaintNodeUnschedulable) {
			d.since = earliest(d.since, taint.TimeAdded.Time)
		}
	}
	for _, upgrade := range s.upgrades() {
		if upgrade.Drains(node.Name) {
			d.upgrade = upgrade
		}
	}
	if d.upgrade != nil && d.since.IsZero() {
		d.since = s.lastStep(d.upgrade)
	}
	d.asked = d.asked || d.upgrade != nil || node.Spec.Unschedulable && slices.ContainsFunc(all(s, medik8s.Maintenances, "", kube.All), func(m *medik8s.Maintenance) bool {
		return m.Spec.NodeName == node.Name
	})
	return d, d.asked || d.tainted || node.Spec.Unschedulable
}

// evicting reports whether the node's pods are being evicted. A plain kubectl drain shows
// only in what it leaves: VMs that are marked, or no pod that it could have evicted.
func (d drain) evicting(guests []guest) bool {
	switch {
	case d.upgrade != nil:
		return d.upgrade.Status.Nodes[d.node.Name].State == harvester.NodePreDrained
	case d.asked || slices.ContainsFunc(guests, func(g guest) bool { return g.vmi.Marked() }):
		return true
	}
	return d.node.Spec.Unschedulable && !slices.ContainsFunc(d.pods(), func(pod *corev1.Pod) bool {
		return pod.DeletionTimestamp == nil && !comesBack(pod) && len(d.s.refusing(pod)) == 0 && !kubevirt.IsHotplug(pod) && !kubevirt.IsLauncher(pod) && !d.isInstanceManager(pod)
	}) && !slices.ContainsFunc(guests, func(g guest) bool { return len(d.immovable(g)) == 0 })
}

// comesBack reports whether an evicted pod's replacement may land on the cordoned node.
func comesBack(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool {
		return (t.Key == "" || t.Key == corev1.TaintNodeUnschedulable) && (t.Effect == "" || t.Effect == corev1.TaintEffectNoSchedule)
	})
}

// pods are those that a drain must evict.
func (d drain) pods() []*corev1.Pod {
	return slices.DeleteFunc(all(d.s, kube.Pods, "", kube.OnNode(d.node.Name)), func(pod *corev1.Pod) bool {
		owner := metav1.GetControllerOfNoCopy(pod)
		_, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
		return kube.PodStopped(pod) || mirror || owner != nil && owner.Kind == "DaemonSet"
	})
}

// guestsOn returns the VMs that run on the node.
func (s *snapshot) guestsOn(namespace, node string) (guests []guest) {
	for _, vmi := range all(s, kubevirt.VMIs, namespace, kube.All) {
		if vmi.Host() == node {
			guests = append(guests, s.guest(vmi.Namespace, vmi.Name))
		}
	}
	return guests
}

// immovable is for a VM whose eviction KubeVirt refuses without marking it.
func (d drain) immovable(g guest) []cause {
	strategy := cmp.Or(g.vmi.Spec.EvictionStrategy, d.s.installation().Spec.Configuration.EvictionStrategy)
	c := g.vmiDetail().Status.Conditions.Get("LiveMigratable")
	if strategy != kubevirt.EvictLiveMigrate || c.Status != "False" || g.vmi.Ending() {
		return nil
	}
	return because(fault, reasonNotMigratable, kubevirt.VMIs.RefTo(g.vmi), fmt.Sprintf("It must leave node %s, and cannot migrate: %q.", d.node.Name, c.Text()),
		"Stop the VM, or remove what ties it to its node and restart it.")
}

// guestCauses says why a VM has not left.
func (d drain) guestCauses(g guest, evicting bool) []cause {
	var causes []cause
	for _, m := range g.migrations {
		if !m.Final() {
			causes = append(causes, g.migrationCauses(m)...)
		}
	}
	switch ref := kubevirt.VMIs.RefTo(g.vmi); {
	case g.vmi.Ending():
		return g.causes()
	case len(causes) > 0:
		return first(faults(causes), g.failureCauses(), causes)
	case !evicting && !d.tainted:
		return nil
	case len(d.immovable(g)) > 0:
		return dated(d.since, d.immovable(g))
	case !g.vmi.Marked() && !d.tainted:
		return busy // It has yet to be evicted, or its eviction stops it.
	case g.vmi.Spec.EvictionStrategy == kubevirt.EvictExternal:
		return dated(d.since, because(waiting, reasonExternal, ref, "Its eviction strategy is External, and no controller has moved or stopped it.", "Check that controller, or migrate the VM yourself."))
	default:
		return dated(d.since, first(g.leftoverCauses(), g.failureCauses(), g.s.slotCauses(g), g.s.controllerCauses(),
			stalled(ref, fmt.Sprintf("It must leave node %s, and has no migration.", d.node.Name), "Read the log of virt-controller. Migrate the VM yourself, or stop it.")))
	}
}

// wait is one thing that a drain waits for, with the object to show it on.
type wait struct {
	object belay.Ref
	causes []cause
}

// waits returns what holds the drain. With a namespace, it looks only at the VMs there.
func (d drain) waits(namespace string, assumeEvicting bool) (waits []wait) {
	guests := d.s.guestsOn(namespace, d.node.Name)
	if down := d.s.nodeCauses(d.node.Name); len(down) > 0 {
		// A node that is down reports for its own workloads, and Harvester taints it.
		return nil
	}
	evicting := assumeEvicting || d.asked && d.upgrade == nil || namespace == "" && d.evicting(guests)
	for _, g := range guests {
		if causes := d.guestCauses(g, evicting || g.vmi.Marked()); len(causes) > 0 {
			waits = append(waits, wait{g.ref(), causes})
		}
	}
	if namespace != "" {
		return waits
	}
	if d.upgrade != nil && !d.tainted && !evicting {
		return append(waits, d.degradedWaits()...)
	}
	if !evicting {
		return waits
	}
	for _, pod := range d.pods() {
		var causes []cause
		switch {
		case kubevirt.IsLauncher(pod) && slices.ContainsFunc(guests, func(g guest) bool { return g.name == vmiOf(pod) && g.namespace == pod.Namespace }) || kubevirt.IsHotplug(pod):
		case pod.DeletionTimestamp != nil:
			causes = d.s.podCauses(pod)
		default:
			causes = dated(d.since, d.budgetCauses(pod))
		}
		if len(causes) > 0 {
			waits = append(waits, wait{kube.Pods.RefTo(pod), causes})
		}
	}
	return append(waits, d.storageWaits(len(waits) == 0)...)
}

// refusing returns the budgets for which the API server refuses to evict the pod.
func (s *snapshot) refusing(pod *corev1.Pod) []*policyv1.PodDisruptionBudget {
	covering := slices.DeleteFunc(all(s, budgets, pod.Namespace, kube.All), func(b *policyv1.PodDisruptionBudget) bool { return !covers(b, pod) })
	if pod.Status.Phase == corev1.PodPending {
		return nil
	}
	if len(covering) != 1 {
		return covering
	}
	status, policy := covering[0].Status, covering[0].Spec.UnhealthyPodEvictionPolicy
	spared := !podReady(pod) && (policy != nil && *policy == policyv1.AlwaysAllow || status.CurrentHealthy >= status.DesiredHealthy && status.DesiredHealthy > 0)
	if status.DisruptionsAllowed > 0 || spared {
		return nil
	}
	return covering
}

func covers(budget *policyv1.PodDisruptionBudget, pod *corev1.Pod) bool {
	selector, err := metav1.LabelSelectorAsSelector(budget.Spec.Selector)
	return err == nil && selector.Matches(labels.Set(pod.Labels))
}

func (d drain) budgetCauses(pod *corev1.Pod) []cause {
	refusing := d.s.refusing(pod)
	if len(refusing) == 0 {
		return nil
	}
	// An instance manager's own budget is Longhorn's way to hold the drain for other causes.
	stranger := slices.IndexFunc(refusing, func(b *policyv1.PodDisruptionBudget) bool { return b.Name != pod.Name || !d.isInstanceManager(pod) })
	if stranger < 0 {
		return nil
	}
	budget := refusing[stranger]
	ref, status := budgets.RefTo(budget), budget.Status
	remove := kubectl(budget.Namespace, "delete pdb %s", budget.Name)
	switch {
	case d.isInstanceManager(pod):
		return because(fault, ReasonDisruptionBudget, ref, fmt.Sprintf("It covers the instance manager %s, whose own budget has that pod's name, so Longhorn never lifts it.", pod.Name),
			"If no instance manager has this budget's name, run "+remove+".")
	case len(refusing) > 1:
		return because(fault, ReasonDisruptionBudget, ref, fmt.Sprintf("It and %s both cover pod %s, and Kubernetes evicts no pod that has two budgets.", refusing[len(refusing)-1].Name, pod.Name),
			"Delete the one that is left over, or narrow its selector.")
	}
	var others []cause
	for _, other := range all(d.s, kube.Pods, pod.Namespace, kube.All) {
		if covers(budget, other) && !podReady(other) && !kube.PodStopped(other) {
			others = append(others, first(d.s.podCauses(other), dated(podCondition(other, corev1.PodReady).LastTransitionTime.Time,
				stalled(kube.Pods.RefTo(other), "It runs, and is not Ready.", "Run "+kubectl(other.Namespace, "describe pod %s", other.Name)+".")))...)
		}
	}
	refusal := because(fault, ReasonDisruptionBudget, ref,
		fmt.Sprintf("It keeps pod %s on node %s: %d pods are healthy, and it wants %d.", pod.Name, d.node.Name, status.CurrentHealthy, status.DesiredHealthy),
		"Give the workload another healthy replica, on another node. If it can bear an interruption, loosen the budget.")
	if len(others) > 0 && !slices.ContainsFunc(others, d.s.overdue) {
		return others // Its replacement is starting.
	}
	return append(refusal, others...)
}
