// Package longhorn is Longhorn's side of an attachment: its tickets, engines and replicas.
//
// Longhorn does not know where a guest runs, and neither does this package. A rebuild is
// reported, and never stopped.
package longhorn

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/volume"
)

// Options configure the backend.
type Options struct {
	// DryRun makes every write return its action unmade.
	DryRun bool
}

// New returns the backend for Longhorn's volumes. It does no I/O, works without Longhorn's
// CRDs, and is safe for concurrent use. Keep it between steps: it remembers a refused
// write, and waits before trying it again.
func New(host belay.Host, opts Options) (volume.Backend, error) {
	backend, err := longhorn.New(host, longhorn.Options(opts))
	if err != nil {
		return nil, err
	}
	return backend, nil
}

// RepairOptions configure a [Repairer].
type RepairOptions struct {
	// Evidence says which nodes are fenced. Without it, a repair takes nothing
	// from a node that is not Ready.
	Evidence fencing.Reader
}

// Repairer ends three states that Longhorn cannot leave by itself. Nothing runs
// them unasked. Each is a step on a claim's volume: it makes at most one write,
// refuses with blockers unless its preconditions hold, and is done once the
// result is verified.
//
// It needs what a [volume.Inspector] needs, patch on volumes and volumes/status,
// delete on engines of longhorn.io, and what removing a ticket needs.
type Repairer struct{ inner *longhorn.Repairer }

// NewRepairer returns a Repairer that writes through the backend, and so makes a
// dry run if that does. It does no I/O.
func NewRepairer(host belay.Host, backend volume.Backend, opts RepairOptions) (*Repairer, error) {
	own, ok := backend.(*longhorn.Backend)
	if !ok {
		return nil, errors.New("longhorn.NewRepairer: the backend is none that longhorn.New returned")
	}
	inner, err := longhorn.NewRepairer(host, own, longhorn.RepairOptions(opts))
	if err != nil {
		return nil, err
	}
	return &Repairer{inner}, nil
}

// KeepOnly ends a migration that stalled ([ReasonMigrationStalled]), leaving the
// volume on the survivor, which must be Ready and have a pod that uses it.
//
// It stops no pod: it waits until the other side's has been stopped and detached,
// and removes that side's ticket if it was orphaned. If the volume then stays
// detached, it clears spec.migrationNodeID.
func (r *Repairer) KeepOnly(ctx context.Context, claim types.NamespacedName, survivor string) (belay.Progress, error) {
	return r.inner.KeepOnly(ctx, claim, survivor)
}

// ClearMigration blanks the status.currentMigrationNodeID that keeps an unused
// volume attaching and detaching ([ReasonMigrationLeftover]). The volume must have
// no pod, no VolumeAttachment and no ticket of any kind.
func (r *Repairer) ClearMigration(ctx context.Context, claim types.NamespacedName) (belay.Progress, error) {
	return r.inner.ClearMigration(ctx, claim)
}

// RemoveExtraEngine deletes, of two active engines ([ReasonTwoActiveEngines]), the
// one that is not on the volume's current node. It refuses if anything may use the
// volume on that engine's node.
func (r *Repairer) RemoveExtraEngine(ctx context.Context, claim types.NamespacedName) (belay.Progress, error) {
	return r.inner.RemoveExtraEngine(ctx, claim)
}
