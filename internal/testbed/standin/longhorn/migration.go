package longhorn

import (
	"context"
	"slices"
	"strconv"
	"strings"
)

// migrate is the volume controller's half of a live migration.
func (p *pass) migrate(ctx context.Context) {
	switch {
	case !migratable(p.spec):
	case p.spec.MigrationNodeID != "":
		p.prepareTarget(ctx)
	case len(p.engines) > 1 || p.status.CurrentMigrationNodeID != "" || !p.engine.want.Active:
		p.finishMigration(ctx)
	}
}

// finishMigration keeps the engine on spec.nodeID and discards the other. A
// confirmation and a rollback differ only in which node that is.
func (p *pass) finishMigration(ctx context.Context) {
	for _, node := range []string{p.status.CurrentNodeID, p.spec.NodeID} {
		for _, e := range p.engines {
			if node != "" && e.want.NodeID == node {
				p.engine, p.status.CurrentNodeID = e, node
			}
		}
	}
	p.deleteEnginesExcept(ctx, p.engine)
	p.engine.want.Active = true
	for _, r := range p.replicas {
		r.want.Active = r.want.EngineName == p.engine.Name
	}
	p.status.CurrentMigrationNodeID = ""
}

// prepareTarget brings up a second engine, on clones of the usable replicas.
func (p *pass) prepareTarget(ctx context.Context) {
	if p.spec.NodeID == "" || p.status.CurrentNodeID == "" {
		return
	}
	var target *engineDraft
	if i := slices.IndexFunc(p.engines, func(e *engineDraft) bool { return e != p.engine }); i >= 0 {
		target = p.engines[i]
	}
	if target != nil && target.want.DesireState == running && p.lostReplica(target) {
		target.want.NodeID, target.want.DesireState, target.want.ReplicaAddressMap = "", stopped, nil
		return
	}
	if p.status.Robustness != healthy && p.status.Robustness != degraded || p.l.health(p.status.CurrentNodeID).down() {
		return
	}
	if p.status.CurrentMigrationNodeID == "" {
		p.status.CurrentMigrationNodeID = p.spec.MigrationNodeID
	}
	if p.mustRevert(target) {
		p.deleteEnginesExcept(ctx, p.engine)
		p.deleteReplicas(ctx, func(r *replicaDraft) bool { return r.want.EngineName != p.engine.Name })
		return
	}
	if target == nil {
		// The webhook would refuse a third engine, counting one being deleted.
		if len(p.seen.Engines) > 1 {
			return
		}
		if target = p.createEngine(ctx, nextEngineName(p.engine.Name), false); target == nil {
			return
		}
	}
	addresses := p.cloneReplicas(ctx, target)
	if len(addresses) > 0 && target.want.DesireState == stopped && target.Status.CurrentState == stopped {
		target.want.NodeID, target.want.DesireState, target.want.ReplicaAddressMap = p.spec.MigrationNodeID, running, addresses
	}
}

// lostReplica reports whether Longhorn knows that one of the engine's replicas
// has gone. The death of a node that it has not noticed does not count.
func (p *pass) lostReplica(e *engineDraft) bool {
	for name := range e.want.ReplicaAddressMap {
		i := slices.IndexFunc(p.seen.Replicas, func(r *Replica) bool { return r.Name == name })
		if i < 0 || p.l.health(p.seen.Replicas[i].Spec.NodeID).down() {
			return true
		}
	}
	return false
}

// mustRevert reports whether the second engine has to be discarded. Both
// migration fields stay set, and the migration starts again when it can.
func (p *pass) mustRevert(target *engineDraft) bool {
	for _, mode := range p.engine.Status.ReplicaModeMap {
		if mode == modeWO {
			return true
		}
	}
	if p.engine.Status.CurrentState != running {
		return true
	}
	return target != nil && (target.Status.CurrentState == errored || target.want.NodeID != "" && target.want.NodeID != p.spec.MigrationNodeID)
}

// cloneReplicas gives the target engine one clone of each usable replica, and
// returns their addresses once all run.
func (p *pass) cloneReplicas(ctx context.Context, target *engineDraft) map[string]string {
	reachable := func(r *replicaDraft) bool { return !p.l.health(r.want.NodeID).down() }
	var originals []*replicaDraft
	for _, r := range p.replicas {
		if r.want.EngineName == p.engine.Name && r.want.FailedAt == "" && p.engine.Status.ReplicaModeMap[r.Name] == modeRW && reachable(r) {
			originals = append(originals, r)
		}
	}
	twinIn := func(others []*replicaDraft, r *replicaDraft) int {
		return slices.IndexFunc(others, func(o *replicaDraft) bool { return o != r && o.want.DataDirectoryName == r.want.DataDirectoryName })
	}
	p.deleteReplicas(ctx, func(r *replicaDraft) bool {
		useless := r.want.EngineName != target.Name || r.want.FailedAt != "" || twinIn(originals, r) < 0
		return r.want.EngineName != p.engine.Name && reachable(r) && useless
	})
	addresses := map[string]string{}
	for _, original := range originals {
		i := twinIn(p.replicas, original)
		switch {
		case i >= 0 && p.replicas[i].Status.CurrentState == running:
			addresses[p.replicas[i].Name] = address(p.replicas[i].Object)
		case i < 0 && p.err == nil:
			clone := original.want
			clone.Active, clone.EngineName = false, target.Name
			p.err = p.l.createReplica(ctx, p.seen.Volume, clone)
		}
	}
	if len(addresses) < len(originals) {
		return nil
	}
	return addresses
}

// nextEngineName counts up from the current engine, so an aborted migration's
// name is used again.
func nextEngineName(current string) string {
	cut := strings.LastIndex(current, "-") + 1
	n, _ := strconv.Atoi(current[cut:])
	return current[:cut] + strconv.Itoa(n+1)
}
