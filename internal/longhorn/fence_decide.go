package longhorn

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/belay-k8s/belay/internal/storagefence"
)

// annotationFence marks what a fence has changed, with the fence's ID.
const annotationFence = "fencing.harvesterhci.io/storage-fence"

// move is the next thing to do for a fence: at most one write, or a wait.
type move struct {
	stage storagefence.Stage
	// salvage is the engine whose next start must keep only its newest replica.
	salvage *process
	// unsalvage is an engine on which that request is taken back.
	unsalvage *process
	// disown is a replica that must never again count as holding the data.
	disown *process
	// holdOn is the node to attach to for maintenance. With cut, the same write removes the
	// fenced node's ticket, so that no other can come between.
	holdOn string
	cut    bool
	// letGo removes the ticket that holdOn made.
	letGo bool
	// waiting completes "The fence waits: ". remedy is empty where Longhorn needs no help.
	waiting, remedy string
}

func (r *process) healthy() bool {
	return r.Spec.Active && r.Spec.HealthyAt != "" && r.Spec.FailedAt == "" && r.DeletionTimestamp == nil
}

// admit returns the replicas that will carry the volume, or why it cannot be fenced.
func (d *dataPlane) admit(node string) (survivors []storagefence.Replica, refusal string) {
	if refusal = d.unfit(node); refusal != "" {
		return nil, refusal
	}
	modes := d.engines[0].Status.Modes
	for _, r := range d.replicas {
		switch mode, known := modes[r.Name]; {
		case mode == "WO" || r.Spec.NodeID != "" && r.Spec.HealthyAt == "" && r.Spec.FailedAt == "":
			return nil, fmt.Sprintf("its replica on node %s is being rebuilt", r.Spec.NodeID)
		case r.Spec.NodeID == node || !d.ready[r.Spec.NodeID] || !r.healthy() || r.Status.State != "running":
		case mode != "RW" && (known || len(modes) > 0):
		case r.Status.UUID == "":
			return nil, "its replicas report no UUID, which takes Longhorn 1.9 or later"
		default:
			survivors = append(survivors, storagefence.Replica{
				Name: r.Name, UUID: r.Status.UUID, InstanceManager: r.Status.InstanceManager, HealthyAt: r.Spec.HealthyAt,
			})
		}
	}
	if len(survivors) == 0 {
		return nil, "it has no healthy replica on a Ready node"
	}
	if d.host(node, nil) == "" {
		return nil, noHost
	}
	return survivors, ""
}

const noHost = "each other node that Longhorn runs on is cordoned or not Ready"

// host returns a node for the maintenance ticket, by preference one with a kept replica, or
// "". Harvester has Longhorn delete such a ticket on a cordoned node.
func (d *dataPlane) host(except string, kept []*process) string {
	var nodes []string
	for _, r := range kept {
		nodes = append(nodes, r.Spec.NodeID)
	}
	for _, name := range sets.List(sets.KeySet(d.managers)) {
		if manager := d.managers[name]; manager.Status.State == "running" && manager.Spec.NodeID != except {
			nodes = append(nodes, manager.Spec.NodeID)
		}
	}
	for _, node := range nodes {
		if d.ready[node] && !d.cordoned[node] {
			return node
		}
	}
	return ""
}

// taken reports whether a workload on another node has been given the volume, as after an attestation.
func (d *dataPlane) taken(node string, v storagefence.Volume) bool {
	return d.volume != nil && d.volume.Spec.NodeID != node && d.has(TicketID(v.Handle, d.volume.Spec.NodeID)) && !d.has(v.ID)
}

// unfit returns why the volume is not plainly the node's alone.
func (d *dataPlane) unfit(node string) string {
	v := d.volume
	switch {
	case v == nil || d.tickets == nil || v.DeletionTimestamp != nil:
		return "Longhorn has no such volume, or is deleting it"
	case isV2(v):
		return "it uses Longhorn's v2 data engine, whose initiators reconnect"
	case v.Spec.AccessMode == "rwx" && !v.Spec.Migratable:
		return "it is shared over NFS"
	case v.Spec.MigrationNodeID != "" || v.Status.CurrentMigrationNodeID != "" || len(d.engines) != 1 || d.twins():
		return "it is being migrated or upgraded"
	}
	own := TicketID(v.Name, node)
	for _, id := range sets.List(sets.KeySet(d.tickets.Spec.Tickets)) {
		if t := d.tickets.Spec.Tickets[id]; id != own {
			return fmt.Sprintf("it also has the %q ticket %q, for node %q", t.Type, id, t.NodeID)
		}
	}
	if !d.has(own) || v.Status.State != "attached" || v.Spec.NodeID != node || v.Status.CurrentNodeID != node {
		return "it is not attached to that node"
	}
	return ""
}

func (d *dataPlane) has(ticket string) bool {
	if d.tickets == nil {
		return false
	}
	_, found := d.tickets.Spec.Tickets[ticket]
	return found
}

// twins reports whether two processes may share one copy of the data.
func (d *dataPlane) twins() bool {
	seen := sets.New[[2]string]()
	for _, r := range d.replicas {
		place := [2]string{r.Spec.NodeID, r.Spec.Directory}
		if !r.Spec.Active || r.Spec.Directory != "" && seen.Has(place) {
			return true
		}
		seen.Insert(place)
	}
	return false
}

// next is the whole sequence. Wherever it is left off, the engine's next start is safe:
//
//  1. Have that start keep only the newest replica, if the survivors may disagree.
//  2. Disown each other replica, first the node's own and later those that lose the choice.
//  3. Swap the node's ticket for a maintenance ticket. Longhorn ends every process, and
//     starts an engine that no workload can use.
//  4. Under that engine, see the processes replaced and one survivor chosen.
//  5. Once that is recorded, remove the maintenance ticket.
func (d *dataPlane) next(node string, v storagefence.Volume, ended bool) move {
	if v.Proven {
		return d.afterProof(node, v, ended)
	}
	m := move{stage: storagefence.Untouched}
	cut := d.tickets != nil && (d.tickets.Annotations[annotationFence] == v.ID || d.has(v.ID))
	if ended && !cut {
		// The ticket may serve a new guest by now.
		return m
	}
	if cut || slices.ContainsFunc(d.replicas, func(r *process) bool { return r.Annotations[annotationFence] == v.ID }) {
		m.stage = storagefence.Begun
	}
	switch {
	case !cut:
		m.waiting = d.unfit(node)
	case d.taken(node, v) && ended:
		return move{stage: storagefence.Lifted}
	case d.taken(node, v):
		m.waiting, m.remedy = "a workload on another node has the volume", "Reboot the fenced node."
		return m
	case d.volume == nil || len(d.engines) != 1 || d.twins():
		m.waiting = "the volume has gone, or has a second engine"
	}
	if m.waiting != "" {
		m.remedy = "Clear that cause. Or power the node off, and attest that."
		return m
	}

	engine, kept := d.engines[0], d.kept(v)
	if m.disown = d.revived(node, v, cut); m.disown != nil {
		return m
	}
	if len(kept) == 0 && ended {
		// The old engine has gone with its boot and no guest has written since, so whatever
		// Longhorn has salvaged or rebuilt meanwhile will do.
		kept = slices.DeleteFunc(slices.Clone(d.replicas), func(r *process) bool { return !r.healthy() || !d.ready[r.Spec.NodeID] })
	}
	if len(kept) == 0 {
		m.waiting, m.remedy = "no surviving replica is healthy on a Ready node", "Bring back a node that has one, or reboot the fenced node. "+
			"If every survivor is lost for good, then on the rebooted node's Replica remove the annotation "+annotationFence+
			" and set spec.healthyAt to its spec.lastHealthyAt, so that Longhorn can salvage it."
		return m
	}
	holder, host := d.tickets.Spec.Tickets[v.ID].NodeID, d.host(node, kept)
	holds := d.ready[holder] && (ended || !d.has(TicketID(v.Handle, node)))
	starts := !cut || slices.Contains([]string{"stopped", "error", "unknown"}, engine.Status.State)
	agreed := len(kept) == 1 || !engine.Spec.NoCounter && !slices.ContainsFunc(kept, func(r *process) bool { return r.Spec.NoCounter })
	// Longhorn neither starts nor salvages a failed replica that has no healthyAt, and
	// rebuilds over it in time. It gives that back to one that a report shows readable.
	stray := slices.IndexFunc(d.replicas, func(r *process) bool { return r.Spec.HealthyAt != "" && !slices.Contains(kept, r) })
	switch {
	case !cut && host == "":
		m.waiting, m.remedy = noHost, "Uncordon one."
	case starts && engine.Status.SalvageExecuted:
		// Longhorn would take a request for the one that it has just served.
		m.waiting = "the engine is starting"
	case starts && !engine.Spec.SalvageRequested && (!agreed || !cut && stray >= 0):
		m.salvage = engine
	case stray >= 0:
		m.disown = d.replicas[stray]
	case !holds && host == "":
		m.waiting, m.remedy = noHost, "Uncordon one."
	case !holds:
		m.holdOn, m.cut = host, !ended
	case engine.Spec.NodeID != holder || engine.Status.State != "running" || !serves(engine, kept):
		m.waiting = fmt.Sprintf("no engine serves the surviving replicas on node %s yet", holder)
	case !agreed:
		m.waiting = fmt.Sprintf("%d surviving replicas may disagree, and Longhorn has not chosen one", len(kept))
		m.remedy = "Wait a moment. If it lasts, delete all but one of the volume's healthy replicas."
	default:
		if m.waiting = d.unproven(v); m.waiting == "" {
			m.stage = storagefence.Proven
		}
	}
	return m
}

// revived returns the node's replica if it was disowned and has its healthyAt again, while a
// survivor could be salvaged instead. A returning engine's report does that, and fails the survivors.
// If Longhorn has salvaged it before the cut, a guest may have written to it since, so it stays.
func (d *dataPlane) revived(node string, v storagefence.Volume, cut bool) *process {
	i := slices.IndexFunc(d.replicas, func(r *process) bool {
		return r.Spec.NodeID == node && r.Spec.HealthyAt != "" && r.Annotations[annotationFence] == v.ID && (cut || r.Spec.FailedAt != "")
	})
	if i < 0 || len(d.kept(v)) > 0 || !slices.ContainsFunc(d.replicas, func(r *process) bool { return original(v, r) }) {
		return nil
	}
	return d.replicas[i]
}

// undo takes back a withdrawn fence's request for a salvage, which would drop healthy replicas
// at the engine's next start. On a volume that does not run, Longhorn may want it too.
func (d *dataPlane) undo(node string, v storagefence.Volume, ended bool) (m move) {
	if d.next(node, v, ended).stage != storagefence.Untouched || d.volume == nil || len(d.engines) != 1 {
		return m
	}
	engine, robustness := d.engines[0], d.volume.Status.Robustness
	if engine.Annotations[annotationFence] == v.ID && engine.Spec.SalvageRequested && engine.Status.State == "running" && (robustness == "healthy" || robustness == "degraded") {
		m.unsalvage = engine
	}
	return m
}

func (d *dataPlane) afterProof(node string, v storagefence.Volume, ended bool) move {
	switch {
	case d.has(v.ID):
		return move{stage: storagefence.Begun, letGo: true}
	case !ended && d.has(TicketID(v.Handle, node)):
		return move{stage: storagefence.Begun, waiting: "the node has a ticket again", remedy: "Reboot the node. Or power it off, and attest that."}
	}
	return move{stage: storagefence.Holds}
}

// original reports whether the replica is a survivor that has not been rebuilt since.
func original(v storagefence.Volume, r *process) bool {
	return slices.ContainsFunc(v.Survivors, func(s storagefence.Replica) bool { return s.Name == r.Name && s.HealthyAt == r.Spec.HealthyAt })
}

// kept returns the survivors that an engine would start on.
func (d *dataPlane) kept(v storagefence.Volume) []*process {
	return slices.DeleteFunc(slices.Clone(d.replicas), func(r *process) bool { return !original(v, r) || !r.healthy() || !d.ready[r.Spec.NodeID] })
}

// serves reports whether the engine's own report has the kept replicas as readable, and no
// others. Until its first report, the status is that of the old engine.
func serves(engine *process, kept []*process) bool {
	readable := 0
	for _, mode := range engine.Status.Modes {
		if mode == "RW" {
			readable++
		}
	}
	return readable == len(kept) && !slices.ContainsFunc(kept, func(r *process) bool { return engine.Status.Modes[r.Name] != "RW" })
}

// unproven names a survivor's process that may still be the old engine's. A Replica says
// "stopped" also when its instance manager is lost, so that must agree.
func (d *dataPlane) unproven(v storagefence.Volume) string {
	for _, s := range v.Survivors {
		i := slices.IndexFunc(d.replicas, func(r *process) bool { return r.Name == s.Name })
		if i < 0 || d.replicas[i].Spec.HealthyAt == "" && !d.ready[d.replicas[i].Spec.NodeID] {
			continue // Nothing can be seen of it, and no engine will read it.
		}
		r, manager := d.replicas[i], d.managers[s.InstanceManager]
		if now := d.managers[r.Status.InstanceManager]; now != nil {
			manager = now
		}
		if manager == nil || manager.Status.State != "running" || !d.ready[manager.Spec.NodeID] {
			return fmt.Sprintf("the instance manager of replica %s does not run", s.Name)
		}
		listed, exists := manager.Status.Replicas[s.Name]
		replaced := r.Status.State == "running" && r.Status.UUID != "" && r.Status.UUID != s.UUID && listed.Status.UUID == r.Status.UUID
		if stopped := r.Spec.DesireState == "stopped" && r.Status.State == "stopped" && !exists; !replaced && !stopped {
			return fmt.Sprintf("the process of replica %s is not seen to have ended", s.Name)
		}
	}
	return ""
}
