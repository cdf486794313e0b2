package longhorn

import (
	"context"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
)

// syncVolume is the volume controller: it brings engines, replicas and the
// volume's status in line with the volume's spec.
func (l *Longhorn) syncVolume(ctx context.Context, name string) error {
	s := l.Cached(name)
	if s.Volume == nil {
		return nil
	}
	owner := l.responsible(s.Volume.Spec.NodeID, s.Volume.Status.OwnerID)
	if owner == "" {
		return nil
	}
	l.pauseAt(ctx, VolumeController, name)
	status := s.Volume.Status
	switch {
	case status.State == "" && !s.Volume.Deleting():
		return l.provision(ctx, s, owner)
	case status.OwnerID != owner:
		status.OwnerID = owner
		_, err := l.volumes.setStatus(ctx, s.Volume, status)
		return err
	case s.Volume.Deleting():
		return l.tearDown(ctx, s)
	case s.Attachment == nil:
		// It comes back empty, which detaches the volume.
		return l.createAttachment(ctx, s.Volume)
	case l.quirksOf(name).lostEngine && status.CurrentMigrationNodeID != "":
		return l.flap(ctx, s.Volume)
	case l.quirksOf(name).flaps > 0:
		// The field was blanked, which is the cure.
		l.setQuirks(name, func(q *quirks) { q.lostEngine, q.flaps, q.nextFlap = false, 0, time.Time{} })
	}
	p := newPass(l, s)
	if !p.pickEngine(ctx) {
		return p.err
	}
	p.assess()
	p.migrate(ctx)
	p.noticeFaults()
	p.attachOrDetach()
	p.dropLeftovers(ctx)
	return p.flush(ctx)
}

// draft is an object with the spec that a pass wants it to have.
type draft[Spec, Status any] struct {
	*Object[Spec, Status]
	want Spec
}

type (
	engineDraft  = draft[EngineSpec, EngineStatus]
	replicaDraft = draft[ReplicaSpec, InstanceStatus]
)

// pass is one run of the volume controller. As upstream, it creates and deletes
// as it goes, and at the end updates replicas, then engines, then the status.
// After a failed write it makes no other.
type pass struct {
	l      *Longhorn
	seen   State
	spec   VolumeSpec
	status VolumeStatus
	// engines and replicas leave out those being deleted.
	engines  []*engineDraft
	replicas []*replicaDraft
	engine   *engineDraft
	err      error
}

func newPass(l *Longhorn, s State) *pass {
	return &pass{l: l, seen: s, spec: s.Volume.Spec, status: s.Volume.Status, engines: drafts(s.Engines), replicas: drafts(s.Replicas)}
}

func drafts[Spec, Status any](objects []*Object[Spec, Status]) []*draft[Spec, Status] {
	var live []*draft[Spec, Status]
	for _, obj := range objects {
		if !obj.Deleting() {
			live = append(live, &draft[Spec, Status]{Object: obj, want: obj.Spec})
		}
	}
	return live
}

// pickEngine finds the current engine. With two active ones there is none, and
// the controller does nothing at all.
func (p *pass) pickEngine(ctx context.Context) bool {
	for _, e := range p.engines {
		if e.want.Active && p.engine != nil {
			return false
		}
		if e.want.Active {
			p.engine = e
		}
	}
	switch {
	case p.engine != nil:
	case len(p.engines) > 0 && p.spec.MigrationNodeID == "":
		// A switch was cut short; finishMigration completes it.
		p.engine = p.engines[0]
	case len(p.seen.Engines) == len(p.engines) && len(p.engines) < 2 && len(p.replicas) > 0:
		// The engine was deleted from under the volume.
		if i := slices.IndexFunc(p.replicas, func(r *replicaDraft) bool { return r.want.Active }); i >= 0 {
			p.createEngine(ctx, p.replicas[i].want.EngineName, true)
		}
	}
	return p.engine != nil
}

// assess reads the volume's health from its engine.
func (p *pass) assess() {
	e := p.engine
	usable := 0
	for _, r := range p.replicas {
		mode := e.Status.ReplicaModeMap[r.Name]
		if r.want.DesireState == running && (mode == modeERR || r.Status.CurrentState == errored) {
			r.want.fail()
		}
		if mode == modeRW && e.Status.CurrentState == running && r.want.HealthyAt == "" {
			r.want.HealthyAt = now()
		}
		if e.Status.CurrentState == errored && p.l.quirksOf(p.seen.Volume.Name).noBackend {
			r.want.DesireState, r.want.FailedAt = stopped, now()
		}
		if mode == modeRW && r.want.FailedAt == "" {
			usable++
		}
	}
	switch {
	case p.status.Robustness == faulted:
	case e.Status.CurrentState == unknown:
		p.status.Robustness = unknown
	case e.Status.CurrentState != running || e.want.DesireState != running || usable == 0:
	case usable >= p.spec.NumberOfReplicas:
		p.status.Robustness = healthy
	default:
		p.status.Robustness = degraded
	}
}

func (r *ReplicaSpec) fail() {
	r.DesireState = stopped
	if r.FailedAt == "" {
		r.FailedAt = now()
	}
}

// noticeFaults marks a volume faulted when its engine or all its replicas have
// died, and salvages it once it is detached.
func (p *pass) noticeFaults() {
	allFailed := !slices.ContainsFunc(p.replicas, func(r *replicaDraft) bool { return r.want.Active && r.want.FailedAt == "" })
	p.engine.want.SalvageRequested = allFailed && p.l.opts.DataPlane || p.engine.want.SalvageRequested && !p.engine.Status.SalvageExecuted
	switch {
	case p.status.Robustness == faulted && p.status.State == detached:
		if allFailed {
			p.salvage()
		}
		for _, r := range p.replicas {
			if r.want.FailedAt == "" {
				p.status.Robustness = unknown
			}
		}
	case allFailed, p.engine.Status.CurrentState == errored && (p.status.CurrentNodeID != "" || p.spec.NodeID != ""):
		p.status.Robustness = faulted
	}
}

// salvage revives the replicas that failed within a minute of the last candidate to.
func (p *pass) salvage() {
	failed := map[*replicaDraft]time.Time{}
	var last time.Time
	for _, r := range p.replicas {
		if at, err := time.Parse(time.RFC3339, r.want.FailedAt); err == nil && r.want.HealthyAt != "" && p.l.canLaunchOn(r.want.NodeID) {
			if failed[r] = at; at.After(last) {
				last = at
			}
		}
	}
	for r, at := range failed {
		if last.Sub(at) <= time.Minute {
			r.want.FailedAt = ""
		}
	}
}

func (p *pass) attachOrDetach() {
	wanted, state := p.spec.NodeID, p.status.State
	switch {
	case state == detached && wanted == "":
	case state == detached:
		p.open()
		p.status.State = attaching
	case state == attaching && wanted != "" && (p.engine.want.NodeID == "" || p.engine.want.NodeID == wanted):
		if p.open() {
			p.status.CurrentNodeID, p.status.State = wanted, attached
		}
	case state == attached && wanted == p.status.CurrentNodeID:
		p.open()
	default:
		closed := p.close()
		p.status.State = detaching
		if closed && state == detaching {
			p.status.CurrentNodeID, p.status.State = "", detached
		}
	}
}

// open starts the replicas, then the engine, and reports whether it runs.
func (p *pass) open() bool {
	e, addresses, waiting := p.engine, map[string]string{}, false
	for _, r := range p.replicas {
		if r.want.EngineName != e.Name || r.want.FailedAt != "" {
			continue
		}
		if p.status.State != attached && !p.l.canLaunchOn(r.want.NodeID) {
			r.want.fail()
			continue
		}
		r.want.DesireState = running
		waiting = waiting || r.Status.CurrentState != running
		addresses[r.Name] = address(r.Object)
	}
	if waiting || len(addresses) == 0 {
		return false
	}
	e.want.NodeID, e.want.DesireState = p.spec.NodeID, running
	e.want.DisableFrontend, e.want.ReplicaAddressMap = p.spec.DisableFrontend, addresses
	return e.Status.CurrentState == running
}

// address stands for the replica's IP address and port.
func address(r *Replica) string { return r.Name + "." + r.Spec.NodeID + ":10000" }

// close stops the engine, then the replicas, and reports whether all have stopped.
func (p *pass) close() bool {
	if p.status.Robustness != faulted {
		p.status.Robustness = unknown
	}
	p.engine.want.NodeID, p.engine.want.DesireState = "", stopped
	if p.engine.Spec.DesireState != stopped || p.engine.Status.CurrentState != stopped {
		return false
	}
	closed := true
	for _, r := range p.replicas {
		r.want.DesireState = stopped
		closed = closed && r.Spec.DesireState == stopped && r.Status.CurrentState == stopped
	}
	return closed
}

func (p *pass) dropLeftovers(ctx context.Context) {
	if !migrating(p.spec, p.status) {
		p.deleteReplicas(ctx, func(r *replicaDraft) bool { return !r.want.Active })
	}
}

func (p *pass) createEngine(ctx context.Context, name string, active bool) *engineDraft {
	if p.err != nil {
		return nil
	}
	var e *Engine
	if e, p.err = p.l.createEngine(ctx, p.seen.Volume, name, active); p.err != nil {
		return nil
	}
	created := &engineDraft{Object: e, want: e.Spec}
	p.engines = append(p.engines, created)
	return created
}

func (p *pass) deleteEnginesExcept(ctx context.Context, keep *engineDraft) {
	for _, e := range p.engines {
		if e != keep && p.err == nil {
			p.err = p.l.engines.remove(ctx, e.Object)
		}
	}
	p.engines = []*engineDraft{keep}
}

func (p *pass) deleteReplicas(ctx context.Context, match func(*replicaDraft) bool) {
	p.replicas = slices.DeleteFunc(p.replicas, func(r *replicaDraft) bool {
		if !match(r) {
			return false
		}
		// Deleting one that is still marked active would erase its twin's data.
		if p.err == nil && r.Spec.Active != r.want.Active {
			_, p.err = p.l.replicas.setSpec(ctx, r.Object, r.want)
		}
		if p.err == nil {
			p.err = p.l.replicas.remove(ctx, r.Object)
		}
		return true
	})
}

func (p *pass) flush(ctx context.Context) error {
	for _, r := range p.replicas {
		if p.err == nil {
			_, p.err = p.l.replicas.setSpec(ctx, r.Object, r.want)
		}
	}
	for _, e := range p.engines {
		if p.err == nil {
			_, p.err = p.l.engines.setSpec(ctx, e.Object, e.want)
		}
	}
	if p.err == nil {
		_, p.err = p.l.volumes.setStatus(ctx, p.seen.Volume, p.status)
	}
	return p.err
}

func childOf(v *Volume, name, node string) metav1.ObjectMeta {
	labels := map[string]string{VolumeLabel: v.Name}
	if node != "" {
		labels[nodeLabel] = node
	}
	return metav1.ObjectMeta{
		Name: name, Labels: labels, Finalizers: []string{Finalizer},
		OwnerReferences: []metav1.OwnerReference{{APIVersion: groupVersion.String(), Kind: "Volume", Name: v.Name, UID: v.UID}},
	}
}

func (l *Longhorn) createEngine(ctx context.Context, v *Volume, name string, active bool) (*Engine, error) {
	return l.engines.create(ctx, childOf(v, name, ""), EngineSpec{InstanceSpec: InstanceSpec{
		VolumeName: v.Name, DesireState: stopped, Active: active, RevisionCounterDisabled: v.Spec.RevisionCounterDisabled,
	}})
}

func (l *Longhorn) createReplica(ctx context.Context, v *Volume, spec ReplicaSpec) error {
	spec.RevisionCounterDisabled = v.Spec.RevisionCounterDisabled
	_, err := l.replicas.create(ctx, childOf(v, v.Name+"-r-"+rand.String(8), spec.NodeID), spec)
	return err
}
