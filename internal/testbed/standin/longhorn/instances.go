package longhorn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
)

// instancePass is one run of the engine and replica controllers over a volume.
type instancePass struct {
	l       *Longhorn
	volume  string
	seen    State
	recheck time.Duration
}

// syncInstances starts and stops a volume's processes, reports their state, and
// lets deleted engines and replicas go.
func (l *Longhorn) syncInstances(ctx context.Context, volume string) (time.Duration, error) {
	if l.kill(volume, l.doomed); l.opts.DataPlane {
		l.writeForGuests(volume)
	}
	p := &instancePass{l: l, volume: volume, seen: l.Cached(volume)}
	var errs []error
	// Engines go before their replicas, and start after them.
	for _, e := range p.seen.Engines {
		if e.Deleting() && p.mayGo(e, e.Spec.InstanceSpec, e.Status.InstanceStatus) {
			errs = append(errs, l.engines.release(ctx, e))
		}
	}
	for _, r := range p.seen.Replicas {
		errs = append(errs, p.syncReplica(ctx, r))
	}
	for _, e := range p.seen.Engines {
		if !e.Deleting() {
			errs = append(errs, p.syncEngine(ctx, e))
		}
	}
	return p.recheck, errors.Join(errs...)
}

// waited reports whether a delay is over, and asks for another pass if not.
func (p *instancePass) waited(key string, delay time.Duration) bool {
	if delay == 0 {
		return true
	}
	left := p.l.w.Remaining("longhorn/"+key, delay)
	if left > 0 {
		p.recheck = min(left, cmp.Or(p.recheck, left))
	}
	return left == 0
}

// stopStrays stops the object's processes, except on the node given. One on a
// node whose manager is not running stays.
func (p *instancePass) stopStrays(obj metav1.Object, except string) {
	p.l.kill(p.volume, func(proc *process) bool {
		return proc.object == obj.GetUID() && proc.node != except && p.l.managing(proc.node)
	})
}

// mayGo stops a deleted instance and reports whether its finalizer can go. On a
// dead node that waits until the death is noticed.
func (p *instancePass) mayGo(obj metav1.Object, spec InstanceSpec, status InstanceStatus) bool {
	if p.l.responsible(spec.NodeID, status.OwnerID) == "" || p.l.held(holdDeletions) || !p.waited("delete/"+string(obj.GetUID()), p.l.opts.InstanceDelete) {
		return false
	}
	p.stopStrays(obj, "")
	return true
}

// advance moves an instance towards its desired state and returns its status.
// launch returns the process to start, or nil if it cannot start yet.
func (p *instancePass) advance(obj metav1.Object, spec InstanceSpec, status InstanceStatus, launch func() *process) (InstanceStatus, bool) {
	l := p.l
	owner := l.responsible(spec.NodeID, status.OwnerID)
	if owner == "" {
		return status, false
	}
	if spec.DesireState != running {
		p.stopStrays(obj, "")
		return InstanceStatus{OwnerID: owner, CurrentState: stopped, SalvageExecuted: status.SalvageExecuted && spec.SalvageRequested}, true
	}
	p.stopStrays(obj, spec.NodeID)
	status.OwnerID, status.UUID, status.SalvageExecuted = owner, "", status.SalvageExecuted && spec.SalvageRequested
	alive := l.findProcess(p.volume, obj.GetUID(), spec.NodeID) != nil
	if !alive && !status.Started && owner == spec.NodeID && l.canLaunchOn(owner) {
		if proc := launch(); proc != nil {
			proc.object, proc.node, proc.name, proc.uuid = obj.GetUID(), owner, obj.GetName(), string(uuid.NewUUID())
			status.SalvageExecuted = spec.SalvageRequested
			l.launch(p.volume, proc)
			alive = true
		}
	}
	switch {
	case !alive && !status.Started:
		status.CurrentState = stopped
	case l.instanceManager(spec.NodeID) == "":
		status.CurrentState = errored
	case l.health(spec.NodeID).down():
		status.CurrentState = unknown
	case alive:
		status.CurrentState, status.Started, status.InstanceManagerName = running, true, InstanceManagerPod(spec.NodeID)
		if proc := l.findProcess(p.volume, obj.GetUID(), spec.NodeID); proc != nil && l.opts.DataPlane {
			status.UUID = proc.uuid
		}
	default:
		status.CurrentState = errored
	}
	return status, true
}

func (p *instancePass) syncReplica(ctx context.Context, r *Replica) error {
	if r.Deleting() {
		if !p.mayGo(r, r.Spec.InstanceSpec, r.Status) {
			return nil
		}
		if r.Spec.Active && p.l.managing(r.Spec.NodeID) {
			// Its directory is erased, from under any twin.
			p.l.kill(p.volume, func(proc *process) bool { return proc.directory == r.Spec.DataDirectoryName })
		}
		return p.l.replicas.release(ctx, r)
	}
	status, ok := p.advance(r, r.Spec.InstanceSpec, r.Status, func() *process { return &process{directory: r.Spec.DataDirectoryName} })
	if !ok {
		return nil
	}
	_, err := p.l.replicas.setStatus(ctx, r, status)
	return err
}

func (p *instancePass) syncEngine(ctx context.Context, e *Engine) error {
	instance, ok := p.advance(e, e.Spec.InstanceSpec, e.Status.InstanceStatus, func() *process { return p.newEngine(e) })
	if !ok {
		return nil
	}
	status := EngineStatus{InstanceStatus: instance}
	// Only the manager that watched an engine clears its report, so a lost node's lingers.
	lingers := p.l.opts.DataPlane && (e.Status.CurrentState == unknown || p.l.quirksOf(p.volume).lingering)
	switch {
	case instance.CurrentState == unknown:
		status = e.Status
		status.InstanceStatus = instance
	case instance.CurrentState == running && (!lingers || p.waited("poll/"+instance.UUID, enginePoll)):
		p.monitor(e, &status)
		lingers = false
	case lingers:
		status.ReplicaModeMap = e.Status.ReplicaModeMap
	}
	if lingers != p.l.quirksOf(p.volume).lingering {
		p.l.setQuirks(p.volume, func(q *quirks) { q.lingering = lingers })
	}
	_, err := p.l.engines.setStatus(ctx, e, status)
	return err
}

func (p *instancePass) newEngine(e *Engine) *process {
	if p.l.held(holdEngineStarts) || !p.waited(fmt.Sprint("start/", e.UID, e.Generation), p.l.opts.EngineStart) {
		return nil
	}
	replicas := map[string]*process{}
	for _, r := range p.seen.Replicas {
		if _, used := e.Spec.ReplicaAddressMap[r.Name]; used {
			replicas[r.Name] = p.l.findProcess(p.volume, r.UID, r.Spec.NodeID)
		}
	}
	engine := &process{replicas: replicas, frontend: !e.Spec.DisableFrontend}
	if p.l.opts.DataPlane {
		usable := p.l.connect(p.volume, engine, e.Spec)
		p.l.setQuirks(p.volume, func(q *quirks) { q.noBackend = !usable })
	}
	return engine
}

// monitor reports how a running engine sees its replicas.
func (p *instancePass) monitor(e *Engine, status *EngineStatus) {
	engine := p.l.findProcess(p.volume, e.UID, e.Spec.NodeID)
	if engine == nil {
		// It started without a live replica; the next pass reports that.
		p.l.wake(p.volume)
		return
	}
	if engine.frontend {
		status.Endpoint = "/dev/longhorn/" + p.volume
	}
	status.ReplicaModeMap = map[string]string{}
	for name := range e.Spec.ReplicaAddressMap {
		var dropped bool
		p.l.editData(func(*dataPlane) { dropped = engine.dropped[name] })
		switch {
		case dropped || !p.l.alive(p.volume, engine.replicas[name]):
			status.ReplicaModeMap[name] = modeERR
		case name == p.l.quirksOf(p.volume).rebuilding:
			status.ReplicaModeMap[name] = modeWO
			status.RebuildStatus = map[string]RebuildStatus{"tcp://" + e.Spec.ReplicaAddressMap[name]: {IsRebuilding: true, State: "in_progress"}}
		default:
			status.ReplicaModeMap[name] = modeRW
		}
	}
}
