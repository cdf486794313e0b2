package longhorn

import (
	"context"
	"errors"
	"fmt"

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

func (r *Repairer) step(ctx context.Context, claim types.NamespacedName, decide func(volume.Report, State) repair) (belay.Progress, error) {
	if claim.Namespace == "" || claim.Name == "" {
		return belay.Progress{}, fmt.Errorf("repair claim %q: it needs a namespace and a name", claim)
	}
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	reports, err := r.inspector.Claims(ctx, claim.Namespace, claim.Name)
	if err != nil {
		return engine.Result(belay.Progress{RequeueAfter: pollInterval}, err)
	}
	state, isLonghorn := reports[0].Backend.(State)
	if !isLonghorn || state.Presence != Present {
		return waitFor(append(reports[0].ClaimBlockers(), belay.Blocker{
			Reason: ReasonRepairRefused, Object: kube.Claims.Ref(claim.Namespace, claim.Name),
			Message: "The claim does not lead to a Longhorn volume.", Remedy: "Check the claim's name and its driver.",
		})), nil
	}
	decided := decide(reports[0], state)
	for _, a := range reports[0].Attachments {
		if a.Locked {
			decided = repair{unlock: a.Node}
		}
	}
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
	case decided.deleteEngine != nil:
		engine := decided.deleteEngine
		seen := engine.read.object(s.Namespace, engine.Name)
		action := belay.Action{Verb: "delete", Object: lh.Engines.RefTo(seen), Detail: fmt.Sprintf("it is active on node %q, which does not use the volume", engine.Node)}
		return b.write(ctx, lh.Engines.Reference(seen), action, func(ctx context.Context) error { return lh.Engines.Delete(ctx, b.client, seen) })
	}
	return waitFor(decided.blockers), nil
}
