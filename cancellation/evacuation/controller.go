package evacuation

import (
	"cmp"
	"errors"
	"time"

	"k8s.io/utils/lru"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
)

const (
	// drainKind is the kind of a drain token's subject, whose name is the node's.
	drainKind = "Drain"
	// labelNodeUID is on a drain's token, and holds the Node's UID.
	labelNodeUID = "cancellation.harvesterhci.io/drain"
)

// On the migrations that this package makes.
const (
	annotationFrom  = "cancellation.harvesterhci.io/evacuate-from"
	annotationBy    = "cancellation.harvesterhci.io/evacuated-by"
	annotationDrain = "cancellation.harvesterhci.io/drain"
)

// Options configure a Controller. With the zero value it aborts none of
// KubeVirt's migrations unasked.
type Options struct {
	// AbortRepeats aborts an evacuation from a node that its VM has already left.
	// Otherwise it is only reported.
	AbortRepeats bool
	// MoveExternal migrates evicted VMs whose eviction strategy is External. Set
	// it only if no other controller looks after them.
	MoveExternal bool
	// HeadStart is how long the evictions of a NodeMaintenance get to reach a VM
	// before it is migrated without them. The default is 30 seconds.
	HeadStart time.Duration

	// Namespace limits the controller to one namespace's VMs. All controllers
	// that share tokens must agree on it.
	Namespace string
	// KubeVirtNamespace holds the KubeVirt CR. By default all are searched.
	KubeVirtNamespace string
	// DryRun makes no write, not even to a token, and returns the actions unmade.
	DryRun bool
}

// Controller follows the drains of every node. Its methods may be called from any
// goroutine, and by several processes at once.
type Controller struct {
	client     *kube.Client
	tokens     *cancellation.Manager
	migrations *migration.Controller
	// writer makes the writes, and explainer pretends to.
	writer, explainer *engine.Writer
	opts              Options
	// warned holds the repeats that have had their Event.
	warned *lru.Cache
}

// remembered bounds each memory of objects.
const remembered = 1 << 14

// New returns a Controller, which aborts through migrations. It does no I/O.
func New(host belay.Host, tokens *cancellation.Manager, migrations *migration.Controller, opts Options) (*Controller, error) {
	if tokens == nil || migrations == nil {
		return nil, errors.New("evacuation: a cancellation.Manager and a migration.Controller are required")
	}
	if opts.HeadStart < 0 {
		return nil, errors.New("evacuation: the option HeadStart must not be negative")
	}
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	opts.HeadStart = cmp.Or(opts.HeadStart, 30*time.Second)
	return &Controller{
		client: client, tokens: tokens, migrations: migrations, opts: opts,
		writer: engine.NewWriter(client, opts.DryRun), explainer: engine.NewWriter(client, true), warned: lru.New(remembered),
	}, nil
}
