package longhorn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// RepairOptions configure a [Repairer].
type RepairOptions struct {
	// Evidence says which nodes are fenced. Without it, a repair takes nothing
	// from a node that is not Ready.
	Evidence fencing.Reader
}

// Repairer is described in package volume/longhorn.
type Repairer struct {
	backend   *Backend
	inspector *volume.Inspector
}

// NewRepairer is described in package volume/longhorn.
func NewRepairer(host belay.Host, backend *Backend, opts RepairOptions) (*Repairer, error) {
	if backend == nil {
		return nil, errors.New("longhorn.NewRepairer: the backend is nil")
	}
	inspector, err := volume.NewInspector(host, volume.InspectOptions{Backends: []volume.Backend{backend}, Evidence: opts.Evidence})
	if err != nil {
		return nil, err
	}
	return &Repairer{backend: backend, inspector: inspector}, nil
}

// KeepOnly is described in package volume/longhorn.
func (r *Repairer) KeepOnly(ctx context.Context, claim types.NamespacedName, survivor string) (belay.Progress, error) {
	if survivor == "" {
		return belay.Progress{}, errors.New("keep one side of a volume: the surviving node's name is empty")
	}
	return r.step(ctx, claim, func(report volume.Report, s State) repair { return keepOnly(report, s, survivor) })
}

// ClearMigration is described in package volume/longhorn.
func (r *Repairer) ClearMigration(ctx context.Context, claim types.NamespacedName) (belay.Progress, error) {
	return r.step(ctx, claim, clearMigration)
}

// RemoveExtraEngine is described in package volume/longhorn.
func (r *Repairer) RemoveExtraEngine(ctx context.Context, claim types.NamespacedName) (belay.Progress, error) {
	return r.step(ctx, claim, removeExtraEngine)
}

func (r *Repairer) step(ctx context.Context, claim types.NamespacedName, decide decider) (belay.Progress, error) {
	if claim.Namespace == "" || claim.Name == "" {
		return belay.Progress{}, fmt.Errorf("repair claim %q: it needs a namespace and a name", claim)
	}
	return engine.Step(ctx, r.backend.client, func(ctx context.Context) (belay.Progress, error) { return r.repair(ctx, claim, decide) })
}

func (r *Repairer) repair(ctx context.Context, claim types.NamespacedName, decide decider) (belay.Progress, error) {
	reports, err := r.inspector.Claims(ctx, claim.Namespace, claim.Name)
	if err != nil {
		return belay.Progress{RequeueAfter: pollInterval}, err
	}
	decided := decide.on(reports[0])
	if !decided.writes() {
		return waitFor(decided.blockers), nil
	}

	// The lists above take longer as the cluster grows, so the time limit starts only here.
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	var nodes []string
	for _, a := range reports[0].Attachments {
		nodes = append(nodes, a.Node)
	}
	now, err := r.inspector.Reread(ctx, reports[0].Volume, nodes...)
	if err != nil || !reflect.DeepEqual(decide.on(now), decided) {
		return belay.Progress{RequeueAfter: pollInterval}, cmp.Or(err, kube.ErrChanged)
	}
	state, _ := now.Backend.(State)
	progress, err := r.act(ctx, state, decided)
	if len(progress.Actions) > 0 || decided.unlock != "" && progress.Done {
		progress.Done, progress.RequeueAfter = false, pollInterval
	}
	return progress, err
}

func (r *Repairer) act(ctx context.Context, s State, decided repair) (belay.Progress, error) {
	b := r.backend
	blank := func(part, field string, subresource ...string) (belay.Progress, error) {
		seen := s.volumeRead.object(s.Namespace, s.Name)
		return b.write(ctx, lh.Volumes.Reference(seen), belay.Action{Verb: "clear", Object: s.Ref(), Detail: part + "." + field}, func(ctx context.Context) error {
			_, err := lh.Volumes.Patch(ctx, b.client, seen, kube.Fields{part: kube.Fields{field: ""}}, subresource...)
			return err
		})
	}
	switch {
	case decided.unlock != "":
		return b.Unlock(ctx, s.Name, decided.unlock)
	case decided.removeTicket != "":
		return b.RemoveTicket(ctx, s, decided.removeTicket, Commit)
	case decided.clearSpec:
		return blank("spec", "migrationNodeID")
	case decided.clearStatus:
		return blank("status", "currentMigrationNodeID", "status")
	}
	engine := decided.deleteEngine
	seen := engine.read.object(s.Namespace, engine.Name)
	action := belay.Action{Verb: "delete", Object: lh.Engines.RefTo(seen), Detail: fmt.Sprintf("it is active on node %q, which does not use the volume", engine.Node)}
	return b.write(ctx, lh.Engines.Reference(seen), action, func(ctx context.Context) error { return lh.Engines.Delete(ctx, b.client, seen) })
}
