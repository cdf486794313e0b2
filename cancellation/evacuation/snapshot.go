package evacuation

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// snapshot is one node's evacuation, as far as decide needs it.
type snapshot struct {
	opts Options
	now  time.Time

	node    string
	nodeUID types.UID
	// settings is the KubeVirt CR, and drainKey its drain taint's key.
	settings    belay.Ref
	drainKey    string
	tainted     bool
	maintenance []belay.Ref
	// maintenanceMode means that Harvester is draining the node.
	maintenanceMode bool
	// withdrawn means that the abort of such a maintenance is under way.
	withdrawn bool
	// upgrading means that Harvester is emptying the node in order to upgrade it.
	upgrading bool
	// silent means that the node's kubelet has stopped reporting.
	silent bool

	// drain is the unsettled token, and has no state if there is none.
	drain cancellation.Token
	// last is the latest settled one, and nextDrain the UID for a new one.
	last      cancellation.Token
	nextDrain types.UID
	// parent is the token of the maintenance that the drain is for.
	parent types.UID
	// children are the tokens of the drain's migrations.
	children []cancellation.Token

	guests  []*guest
	repeats []repeat
}

// guest is a VMI that runs on the node.
type guest struct {
	key      types.NamespacedName
	uid      types.UID
	strategy string
	marked   bool
	// immovable is why it cannot migrate, or empty.
	immovable string

	// moves are its unfinished migrations, whoever made them.
	moves []move
	// tokens are those of its migrations, past and present.
	tokens []cancellation.Token
	// drains are those that are known to have had one of its migrations.
	drains []types.UID
	// next is the name for a migration of ours, and ended that of the one before
	// it, if that did not move the VM.
	next, ended string
}

// move is an unfinished migration.
type move struct {
	key     types.NamespacedName
	uid     types.UID
	created time.Time
	// from is the node that it evacuates, and empty for an ordinary migration.
	from string
	// by names the host that made it, and is empty unless it is ours.
	by      string
	drain   types.UID
	deleted bool
	// handedOff means that the VMI's state is this migration's.
	handedOff bool
	token     cancellation.Token
}

// repeat is an evacuation from the node, of a VM that has left.
type repeat struct {
	move
	vm types.NamespacedName
	// now is the node where the VM runs.
	now string
	// twin means that a migration of ours did its work.
	twin bool
}

func (g *guest) ref() belay.Ref { return kubevirt.VMIs.Ref(g.key.Namespace, g.key.Name) }
func (m move) ref() belay.Ref   { return kubevirt.Migrations.Ref(m.key.Namespace, m.key.Name) }
func (m move) ours() bool       { return m.by != "" }

// stoppable reports whether an abort would be news.
func (m move) stoppable() bool {
	return !m.deleted && (m.token.State == "" || m.token.State == cancellation.Active)
}

func (s *snapshot) ref() belay.Ref     { return belay.Ref{Kind: drainKind, Name: s.node} }
func (s *snapshot) nodeRef() belay.Ref { return kube.Nodes.Ref("", s.node) }
func (s *snapshot) cancelled() bool    { return s.drain.State == cancellation.Cancelled }

// nodeWide reports whether something keeps asking for all the node's VMs to leave.
func (s *snapshot) nodeWide() bool { return s.tainted || s.maintenanceMode || len(s.maintenance) > 0 }

// stay names a VMI's time on a node. Every process derives the same name for its
// migration from it, so that the API server lets only one be made.
func stay(vmi types.UID, node string) string {
	return fmt.Sprintf("evacuate-%.8x", sha256.Sum256([]byte(string(vmi)+"/"+node)))
}

// migrates reports whether the strategy has KubeVirt migrate the VM, or wait until it can.
func (g *guest) migrates() bool {
	return g.strategy == kubevirt.EvictLiveMigrate || g.strategy == kubevirt.EvictLiveMigrateIfPossible && g.immovable == ""
}

// triggers returns what asks, now, for the VM to leave.
func (s *snapshot) triggers(g *guest) []trigger {
	var triggers []trigger
	if g.marked {
		triggers = append(triggers, trigger{byEviction, g.ref()})
	}
	if s.tainted && g.migrates() {
		triggers = append(triggers, trigger{byDrainTaint, s.nodeRef()})
	}
	if g.migrates() || g.strategy == kubevirt.EvictExternal {
		for _, maintenance := range s.maintenance {
			triggers = append(triggers, trigger{byNodeMaintenance, maintenance})
		}
		if s.maintenanceMode {
			triggers = append(triggers, trigger{byMaintenanceMode, s.nodeRef()})
		}
	}
	if s.drain.Facts[factRequested] != "" && !s.cancelled() {
		triggers = append(triggers, trigger{byRequest, s.ref()})
	}
	return triggers
}

// leftToKubeVirt reports whether KubeVirt makes the VM's migration. Admission's
// check for a second one is not atomic, so then nobody else may.
func (s *snapshot) leftToKubeVirt(g *guest) bool { return (g.marked || s.tainted) && g.migrates() }

// evacuations returns the VM's migrations that are meant to empty this node.
func (s *snapshot) evacuations(g *guest) []move {
	return slices.DeleteFunc(slices.Clone(g.moves), func(m move) bool { return m.from != s.node })
}
