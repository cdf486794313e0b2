package longhorn

import (
	"context"
	"maps"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// enginePoll is how long a new engine's status goes on showing what the last one reported.
const enginePoll = 5 * time.Second

// content is what one data directory holds: an unbroken run of writes, known by the last.
type content struct {
	node string
	// last numbers the writes of the whole installation. count is the revision counter.
	last, count int
	writer      *process
}

// dataPlane is the ground truth of Options.DataPlane. The processes' mutex guards it.
type dataPlane struct {
	// contents are by volume and directory.
	contents map[string]map[string]*content
	// serial numbers both writes and engines.
	serial int
	// severed are the pairs of nodes that exchange no storage traffic.
	severed map[[2]string]bool
	frozen  map[string]bool
	// samePorts means that a new replica process gets its predecessor's port.
	samePorts bool
}

func (d *dataPlane) of(volume string, replica *process) *content {
	if d.contents[volume] == nil {
		d.contents[volume] = map[string]*content{}
	}
	if d.contents[volume][replica.directory] == nil {
		d.contents[volume][replica.directory] = &content{node: replica.node}
	}
	return d.contents[volume][replica.directory]
}

func (l *Longhorn) editData(edit func(*dataPlane)) {
	l.processes.mu.Lock()
	defer l.processes.mu.Unlock()
	edit(&l.processes.data)
}

// Sever stops the storage traffic between a node and the others named, or restores it. A
// machine that is merely cut off from the API server keeps it.
func (l *Longhorn) Sever(severed bool, node string, others ...string) {
	l.editData(func(d *dataPlane) {
		for _, other := range others {
			d.severed[[2]string{node, other}], d.severed[[2]string{other, node}] = severed, severed
		}
	})
}

// Freeze hangs the node's engines, or thaws them. They neither write nor drop a replica.
func (l *Longhorn) Freeze(frozen bool, node string) {
	l.editData(func(d *dataPlane) { d.frozen[node] = frozen })
}

// ReusePorts lets an old engine that is stopped close the successors of the replicas that
// it has not dropped. Ports are handed out in rotation, so that is rare.
func (l *Longhorn) ReusePorts() { l.editData(func(d *dataPlane) { d.samePorts = true }) }

// Reopen closes the volume's replicas by RPC, so that a second engine accepts them. Their
// processes go on taking the first one's writes.
func (l *Longhorn) Reopen(volume string) {
	l.editData(func(*dataPlane) {
		for _, p := range l.processes.byVolume[volume] {
			p.opened = false
		}
	})
}

// Write has the volume's engines on the nodes write once, and returns the nodes whose
// replicas took it. An engine drops for good each replica that it cannot reach.
func (l *Longhorn) Write(volume string, nodes ...string) (arrived []string) {
	l.editData(func(d *dataPlane) {
		all := l.processes.byVolume[volume]
		for _, e := range all {
			if !e.frontend || d.frozen[e.node] || !slices.Contains(nodes, e.node) || l.doomed(e) {
				continue
			}
			d.serial++
			for name, r := range e.replicas {
				if !slices.Contains(all, r) || d.severed[[2]string{e.node, r.node}] || l.doomed(r) {
					e.dropped[name] = true
				}
				if e.dropped[name] {
					continue
				}
				c := d.of(volume, r)
				if c.writer != nil && c.writer.serial > e.serial {
					l.w.Truth.Violate("two writers on the replica of %s on %s: the engines on %s and %s", volume, r.node, e.node, c.writer.node)
				}
				c.last, c.count, c.writer, arrived = d.serial, c.count+1, e, append(arrived, r.node)
			}
		}
	})
	slices.Sort(arrived)
	return arrived
}

// writeForGuests keeps each guest writing, whenever Longhorn does anything with its disk.
func (l *Longhorn) writeForGuests(volume string) {
	for _, guest := range l.w.Truth.Guests() {
		if slices.Contains(guest.Volumes, volume) {
			l.Write(volume, guest.Node)
		}
	}
}

// connect is the start of an engine: it takes the replicas that no engine has opened, and
// keeps those that its revision counter or a salvage picks. It reports whether any is left.
func (l *Longhorn) connect(volume string, e *process, spec EngineSpec) (usable bool) {
	l.editData(func(d *dataPlane) {
		d.serial++
		e.serial, e.dropped = d.serial, map[string]bool{}
		var best *content
		for _, name := range slices.Sorted(maps.Keys(e.replicas)) {
			r := e.replicas[name]
			if r == nil || r.opened || d.severed[[2]string{spec.NodeID, r.node}] {
				e.replicas[name] = nil
				continue
			}
			r.opened = true
			if c := d.of(volume, r); best == nil || spec.RevisionCounterDisabled && c.last > best.last || !spec.RevisionCounterDisabled && c.count > best.count {
				best = c
			}
		}
		for name, r := range e.replicas {
			if r == nil {
				e.dropped[name] = true
				continue
			}
			c := d.of(volume, r)
			e.dropped[name] = spec.RevisionCounterDisabled && spec.SalvageRequested && c != best || !spec.RevisionCounterDisabled && c.count != best.count
			if !e.dropped[name] && e.frontend && c.last != best.last {
				l.w.Truth.Violate("the engine of %s on %s mixes replicas that disagree", volume, spec.NodeID)
			}
		}
		e.refused = maps.Clone(e.dropped)
		if usable = best != nil; usable && e.frontend {
			l.checkFresh(volume, best)
		}
	})
	return usable
}

// checkFresh excuses only the loss of what an engine wrote to its own node alone, or to
// nodes that are down.
func (l *Longhorn) checkFresh(volume string, chosen *content) {
	for _, c := range l.processes.data.contents[volume] {
		later := c.writer != nil && (chosen.writer == nil || c.writer.serial > chosen.writer.serial)
		lags := c.writer != nil && c.writer == chosen.writer && c.last > chosen.last
		if later && chosen.writer != nil || (later || lags) && c.node != c.writer.node && l.w.Connected(c.node) {
			l.w.Truth.Violate("the engine of %s starts on the stale replica on %s, which lacks writes that %s has", volume, chosen.node, c.node)
		}
	}
}

// reaches reports whether the engine's writes can still get to the volume's data: it has a
// live replica elsewhere, or never had one. The caller holds the processes' mutex.
func (e *process) reaches(all []*process) bool {
	remote := false
	for name, r := range e.replicas {
		if r != nil && r.node != e.node && !e.refused[name] {
			if remote = true; slices.Contains(all, r) {
				return true
			}
		}
	}
	return !remote
}

// closeSuccessors is what an engine that is stopped does with samePorts. The caller holds
// the processes' mutex.
func (l *Longhorn) closeSuccessors(before, after []*process) []*process {
	for _, e := range before {
		if !l.processes.data.samePorts || slices.Contains(after, e) || !l.w.Connected(e.node) {
			continue
		}
		for name, r := range e.replicas {
			if r != nil && !e.dropped[name] && !slices.Contains(before, r) {
				after = slices.DeleteFunc(after, func(p *process) bool { return p.directory == r.directory })
			}
		}
	}
	return after
}

// InstanceManagers is served only with the "instancemanagers" CRD.
var InstanceManagers = groupVersion.WithResource("instancemanagers")

type managerSpec struct {
	NodeID string `json:"nodeID"`
}

type managerStatus struct {
	CurrentState string                     `json:"currentState"`
	Replicas     map[string]managedInstance `json:"instanceReplicas,omitempty"`
}

type managedInstance struct {
	Status struct {
		UUID string `json:"uuid"`
	} `json:"status"`
}

func (l *Longhorn) startInstanceManagers() error {
	l.perManager = l.w.NewRunner("longhorn instance manager", l.syncInstanceManager)
	return l.managers.follow(l.w, InstanceManagers, "InstanceManager", func(string) {})
}

// syncInstanceManager lists the node's replicas, while its own manager can ask.
func (l *Longhorn) syncInstanceManager(ctx context.Context, node string) (_ time.Duration, err error) {
	seen := l.managers.get(InstanceManagerPod(node))
	if seen == nil {
		if seen, err = l.managers.create(ctx, metav1.ObjectMeta{Name: InstanceManagerPod(node)}, managerSpec{NodeID: node}); err != nil {
			return 0, err
		}
	}
	status := seen.Status
	switch {
	case l.instanceManager(node) == "":
		status = managerStatus{CurrentState: errored}
	case l.health(node).down():
		status.CurrentState = unknown
	case l.managing(node):
		status = managerStatus{CurrentState: running}
		l.editData(func(*dataPlane) {
			for _, all := range l.processes.byVolume {
				for _, p := range all {
					if p.node == node && p.replicas == nil {
						var listed managedInstance
						if listed.Status.UUID = p.uuid; status.Replicas == nil {
							status.Replicas = map[string]managedInstance{}
						}
						status.Replicas[p.name] = listed
					}
				}
			}
		})
	}
	_, err = l.managers.setStatus(ctx, seen, status)
	return 0, err
}

func (l *Longhorn) wakeInstanceManagers() {
	if l.opts.DataPlane {
		for _, node := range l.w.Nodes {
			l.perManager.Add(node)
		}
	}
}
