package migration

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/utils/lru"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/deadline"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// labelUID is on a migration's token, and holds the migration's UID.
const labelUID = "harvesterhci.io/migration-uid"

// Role is a part of the work, and the name under which it reports to the token.
type Role string

// The roles.
const (
	Owner   Role = "owner"
	Compute Role = "compute"
	Storage Role = "storage"
)

// The stages of the roles. After a cancel, each waits until any other
// participant of an earlier stage has reported that it has stopped.
const (
	stageCompute = 0
	stageStorage = 10
	stageOwner   = 20
)

var stages = map[Role]int{Compute: stageCompute, Storage: stageStorage, Owner: stageOwner}

// Options configure a Controller. The zero value runs every role, sets no hard
// deadline, and never forces anything.
type Options struct {
	// Roles are those that this process plays. The default is all three.
	Roles []Role

	// MigrationTimeout and NodeDownTimeout, if set, replace the cluster's settings
	// as the operands of the window. See package deadline.
	MigrationTimeout, NodeDownTimeout time.Duration
	// Timeout, if set, is a hard deadline for every migration but those of
	// KubeVirt's workload updater, which would only make another.
	Timeout time.Duration
	// Strict makes the window a hard deadline, so that a healthy migration which
	// outlasts it is aborted. It has the same exception. No deadline applies on a
	// node that Harvester is upgrading.
	Strict bool

	// Evidence lets the losing side be cleared from a node that is fenced.
	Evidence fencing.Reader

	// AnnotateVMs has the owner keep the annotation cancellation.harvesterhci.io/last-migration on each VirtualMachine that
	// migrates. It takes the right to patch those, which no role of belay's gives it.
	AnnotateVMs bool

	// Namespace limits Run and Subscribe to one namespace's migrations.
	Namespace string
	// KubeVirtNamespace holds the KubeVirt CR. By default all are searched.
	KubeVirtNamespace string
	// LonghornNamespace, if set, is used instead of the host's.
	LonghornNamespace string

	// Workers is how many migrations Run steps at once. The default is 8.
	Workers int
	// DryRun makes no write, not even to a token, and returns the actions unmade.
	DryRun bool
}

// Controller plays one or more roles for every migration. Its methods may be
// called from any goroutine, and by several processes at once.
type Controller struct {
	client          *kube.Client
	tokens          *cancellation.Manager
	windows         *deadline.Reader
	volumes         *volume.Reader
	longhorn        *longhorn.Backend
	writer          *engine.Writer
	attachmentIndex *attachmentIndex
	opts            Options
	// finished holds, by UID, the namespace in which a migration was seen to leave
	// nothing behind: a pod in any other can claim that UID. It only spares requests.
	finished *lru.Cache
	// unbarred holds when each abort last found that it could not rely on the bar.
	unbarred *lru.Cache
}

// remembered bounds each memory of migrations.
const remembered = 1 << 14

// New returns a Controller. It does no I/O.
func New(host belay.Host, tokens *cancellation.Manager, opts Options) (*Controller, error) {
	if err := opts.check(); err != nil {
		return nil, fmt.Errorf("migration: %w", err)
	}
	if tokens == nil {
		return nil, errors.New("migration: a cancellation.Manager is required")
	}
	host.LonghornNamespace = cmp.Or(opts.LonghornNamespace, host.LonghornNamespace)
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	opts.Roles, opts.Workers = slices.Clone(opts.Roles), cmp.Or(opts.Workers, 8)
	c := &Controller{
		client: client, tokens: tokens, opts: opts,
		writer: engine.NewWriter(client, opts.DryRun), attachmentIndex: newAttachmentIndex(client.Clock), finished: lru.New(remembered),
		unbarred: lru.New(remembered),
	}
	var errs [3]error
	c.windows, errs[0] = deadline.NewReader(host, deadline.Options{
		MigrationTimeout: opts.MigrationTimeout, NodeDownTimeout: opts.NodeDownTimeout,
		KubeVirtNamespace: opts.KubeVirtNamespace,
	})
	c.volumes, errs[1] = volume.NewReader(host)
	c.longhorn, errs[2] = longhorn.New(host, longhorn.Options{})
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	return c, nil
}

func (o Options) check() error {
	for _, role := range o.Roles {
		if _, ok := stages[role]; !ok {
			return fmt.Errorf("no role is called %q: choose from %s, %s and %s", role, Owner, Compute, Storage)
		}
	}
	if o.Timeout < 0 || o.Workers < 0 {
		return errors.New("the options Timeout and Workers must not be negative")
	}
	return nil
}

func (c *Controller) plays(role Role) bool {
	return len(c.opts.Roles) == 0 || slices.Contains(c.opts.Roles, role)
}
