package explain

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

func (d drain) isInstanceManager(pod *corev1.Pod) bool {
	return pod.Namespace == d.s.client.LonghornNamespace && slices.ContainsFunc(d.s.instanceManagersOn(d.node.Name), func(m *lh.InstanceManager) bool { return m.Name == pod.Name })
}

// guards returns the node's instance managers that Longhorn keeps from being evicted.
func (d drain) guards() []*lh.InstanceManager {
	existing, known := list(d.s, budgets, d.s.client.LonghornNamespace, kube.All)
	names := sets.New[string]()
	for _, budget := range existing {
		names.Insert(budget.Name)
	}
	return slices.DeleteFunc(d.s.instanceManagersOn(d.node.Name), func(m *lh.InstanceManager) bool { return known && !names.Has(m.Name) })
}

// storageWaits follows Longhorn, which keeps an instance manager's budget while the node
// has an engine, or a replica that its drain policy protects.
func (d drain) storageWaits(nothingElse bool) (waits []wait) {
	s, name, guards := d.s, d.node.Name, d.guards()
	if len(guards) == 0 && len(all(s, lh.InstanceManagers, s.client.LonghornNamespace, kube.All)) > 0 {
		return nil
	}
	inUse := false
	for _, r := range s.survey() {
		state, _ := r.Backend.(longhorn.State)
		var causes []cause
		for _, t := range state.Tickets {
			if t.Node == name {
				causes = append(causes, dated(d.since, s.ticketCauses(state, t))...)
			}
		}
		if a, found := r.On(name); found && (len(a.Pods) > 0 || !s.seesUsers(r)) {
			inUse = true
		} else if found && len(causes) == 0 {
			causes = dated(latest(d.since, s.unusedSince(r, a), s.lastFlux(r)), s.departureCauses(r, name))
		}
		if causes = append(causes, dated(d.since, d.replicaCauses(r, state))...); len(causes) > 0 {
			waits = append(waits, wait{subjectOf(r), causes})
		}
	}
	needed := inUse || len(waits) > 0
	for _, m := range guards {
		pod := kube.Pods.RefTo(m)
		causes := d.strayCauses(m, needed)
		if len(causes)+len(waits) == 0 && nothingElse && !inUse {
			causes = first(s.componentCauses(m.Namespace, lh.LabelApp, lh.AppManager, name), dated(latest(d.since, extraOf(s, lh.InstanceManagers, m.Namespace, m.Name).written),
				stalled(budgets.RefTo(m), "No engine or replica needs the instance manager, and Longhorn has not lifted its budget.",
					fmt.Sprintf("Search the log of the longhorn-manager on node %s for \"PDB\", and delete that manager's pod to restart it.", name))))
		}
		if len(causes) > 0 {
			waits = append(waits, wait{pod, dated(d.since, causes)})
		}
	}
	return waits
}

// strayCauses finds the engine processes that no Engine accounts for. needed means
// that the budget also protects a volume, so that it must stay.
func (d drain) strayCauses(m *lh.InstanceManager, needed bool) (causes []cause) {
	engines, known := list(d.s, lh.Engines, m.Namespace, kube.All)
	remedy := fmt.Sprintf("End the process: from Longhorn 1.9, delete its entry in %s.", kubectl(m.Namespace, "get orphans.longhorn.io"))
	if !needed {
		remedy += fmt.Sprintf(" Or, once every volume is healthy, has a replica on another node, and is not attached to node %s, run %s.",
			m.Spec.NodeID, kubectl(m.Namespace, "delete pdb %s", m.Name))
	}
	for _, name := range sets.List(sets.KeySet(m.Status.Engines)) {
		why := "no longer exists"
		if i := slices.IndexFunc(engines, func(e *lh.Engine) bool { return e.Name == name }); i >= 0 {
			e := engines[i]
			switch {
			case e.Status.CurrentState == "stopped" && detail[lh.InstanceDetail](d.s, lh.Engines, e.Namespace, name).Spec.DesireState != "running":
				why = "is stopped"
			case e.Spec.NodeID != "" && e.Spec.NodeID != m.Spec.NodeID:
				why = "is on node " + e.Spec.NodeID
			default:
				continue
			}
		} else if !known {
			continue
		}
		causes = append(causes, because(fault, ReasonStrayEngine, lh.Engines.Ref(m.Namespace, name),
			fmt.Sprintf("Pod %s still lists this engine's process, though the Engine %s. Longhorn therefore keeps that pod's disruption budget.", m.Name, why),
			remedy)...)
	}
	return causes
}

// replicaCauses applies Longhorn's node-drain-policy to one volume.
func (d drain) replicaCauses(r volume.Report, state longhorn.State) []cause {
	s := d.s
	if !slices.ContainsFunc(state.Replicas, func(replica longhorn.Replica) bool { return replica.Node == d.node.Name }) {
		return nil
	}
	var here, runsHere, elsewhere bool
	for _, replica := range state.Replicas {
		more := detail[lh.InstanceDetail](s, lh.Replicas, state.Namespace, replica.Name)
		if replica.Node == d.node.Name {
			// One that never started has no data.
			used := more.Spec.HealthyAt != "" || more.Spec.FailedAt != ""
			here, runsHere = here || used, runsHere || used && (more.Spec.DesireState != "stopped" || more.Status.State != "stopped")
		} else if node := named(s, kube.Nodes, "", replica.Node); more.Spec.HealthyAt != "" && more.Spec.FailedAt == "" && kube.NodeReady(node) && !node.Spec.Unschedulable {
			elsewhere = true
		}
	}
	setting, known := get(s, lh.Settings, state.Namespace, "node-drain-policy")
	policy := cmp.Or(cmp.Or(setting, &lh.Setting{}).Value, "block-if-contains-last-replica")
	rebuilding := s.rebuildCauses(state)
	switch last := here && !elsewhere; {
	case !known:
	case policy == "block-for-eviction", policy == "block-for-eviction-if-contains-last-replica" && last:
		// Longhorn moves a few replicas at a time.
		return first(rebuilding, s.schedulingCauses(state, true), s.anyRebuild(), stalled(state.Ref(),
			fmt.Sprintf("Its replica must leave node %s, and Longhorn rebuilds none.", d.node.Name), "Read the log of the longhorn-manager that owns the volume."))
	case policy == "block-if-contains-last-replica" && last, policy == "allow-if-replica-is-stopped" && last && runsHere:
		return first(rebuilding, because(fault, ReasonLastReplica, state.Ref(),
			fmt.Sprintf("Node %s has the last healthy replica of %s, and node-drain-policy is %s.", d.node.Name, subjectOf(r), policy),
			"Raise the volume's spec.numberOfReplicas and attach it until the new replica is built, or request the node's eviction in Longhorn's UI. "+
				"If the node will come back with its disks, stop the volume's workload and set node-drain-policy to allow-if-replica-is-stopped."))
	}
	return nil
}

func (s *snapshot) anyRebuild() []cause {
	if slices.ContainsFunc(s.survey(), func(r volume.Report) bool {
		state, _ := r.Backend.(longhorn.State)
		return slices.ContainsFunc(state.Replicas, func(replica longhorn.Replica) bool { return replica.Rebuilding })
	}) {
		return busy
	}
	return nil
}

// degradedWaits follows Harvester's upgrade, which moves no VM until every attached volume
// is healthy. With under three nodes it asks only for two replicas.
func (d drain) degradedWaits() (waits []wait) {
	s := d.s
	small := len(slices.DeleteFunc(all(s, kube.Nodes, "", kube.All), func(n *corev1.Node) bool { return n.Labels["node-role.harvesterhci.io/witness"] == "true" })) < 3
	rebuilds := s.anyRebuild()
	for _, r := range s.survey() {
		state, _ := r.Backend.(longhorn.State)
		healthy := slices.DeleteFunc(slices.Clone(state.Replicas), func(replica longhorn.Replica) bool {
			spec := detail[lh.InstanceDetail](s, lh.Replicas, state.Namespace, replica.Name).Spec
			return spec.HealthyAt == "" || spec.FailedAt != ""
		})
		if state.Phase != "attached" || state.Robustness == "healthy" || small && len(healthy) >= 2 {
			continue
		}
		// Longhorn waits ten minutes for a failed replica before it builds another.
		var idle []cause
		if since := s.volumeDetail(state).Status.LastDegraded.Time(); since.IsZero() || s.lasted(since, 3*waitingFactor) {
			idle = stalled(state.Ref(), fmt.Sprintf("The upgrade waits for it to be healthy. It is %s, and no replica is being rebuilt.", state.Robustness),
				"Read the log of the longhorn-manager that owns the volume, or stop its workload.")
		}
		waits = append(waits, wait{subjectOf(r), dated(d.since, first(s.rebuildCauses(state), s.schedulingCauses(state, true), rebuilds, idle, busy))})
	}
	return waits
}
