// Package wrangler embeds belay in Harvester. Copy it as it is: see docs/harvester.md.
package wrangler

import (
	"cmp"
	"context"
	"fmt"

	"github.com/rancher/wrangler/v3/pkg/generic"
	"github.com/sirupsen/logrus"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/maintenance"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/cancellation/storage"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/finalizer/teardown"
)

const name = "belay-harvester"

// Config needs only RestConfig.
type Config struct {
	RestConfig *rest.Config
	Recorder   record.EventRecorder
	// Lend are controllers whose caches belay reads instead of filling its own. Those of
	// nodes, claims and volumes serve best. Their factories start after Register.
	Lend []generic.ControllerMeta

	// Tokens and LonghornNamespace default to Harvester's namespaces.
	Tokens            cancellation.Options
	LonghornNamespace string

	// Migrations plays all three roles by default.
	Migrations migration.Options
	// Each of these runs only if it is set.
	Backups                                        *backup.Options
	Drains                                         *evacuation.Options
	Teardown                                       *teardown.Options
	Failover                                       *failover.Options
	Maintenance                                    *maintenance.Options
	StorageMigrations, Expansions, Clones, Imports *storage.Options
	// Evidence is where Failover keeps its proof that a node is off.
	Evidence fencing.StoreOptions
}

// Belay is for the API's actions and the webhook. It works in any replica.
type Belay struct {
	host       belay.Host
	tokens     *cancellation.Manager
	migrations *migration.Controller
}

// Register runs belay until ctx ends. Call it in every replica, before the caches start.
// It elects a leader of its own for the workflows.
func Register(ctx context.Context, config Config) (*Belay, error) {
	b, err := newBelay(config)
	if err != nil {
		return nil, err
	}
	var synced []cache.InformerSynced
	for _, lender := range config.Lend {
		resource, _ := meta.UnsafeGuessKindToResource(lender.GroupVersionKind())
		b.host.Caches[resource.GroupResource()] = lender.Informer().GetStore()
		synced = append(synced, lender.Informer().HasSynced)
	}
	elected, everywhere, err := b.workflows(config)
	if err != nil {
		return nil, err
	}
	election, err := newElection(config, elected)
	if err != nil {
		return nil, err
	}
	go runAll(ctx, b.tokens)
	go func() {
		// To belay, a cache that has not synced would look like an empty cluster.
		if cache.WaitForCacheSync(ctx.Done(), synced...) {
			runAll(ctx, append(everywhere, election)...)
		}
	}()
	return b, nil
}

// Connect is Register for a process that only asks, such as the webhook.
func Connect(ctx context.Context, config Config) (*Belay, error) {
	b, err := newBelay(config)
	if err == nil {
		go runAll(ctx, b.tokens)
	}
	return b, err
}

// Abort calls a migration off. It returns once that is recorded, and fails if it is too late.
func (b *Belay) Abort(ctx context.Context, namespace, migration, reason string) error {
	_, err := b.migrations.Abort(ctx, types.NamespacedName{Namespace: namespace, Name: migration}, reason)
	return err
}

// MayMigrate returns an error, for the user, while the VM's last migration is not verified.
func (b *Belay) MayMigrate(ctx context.Context, namespace, vm string) error {
	return b.migrations.MayMigrate(ctx, types.NamespacedName{Namespace: namespace, Name: vm})
}

func newBelay(config Config) (*Belay, error) {
	client, err := dynamic.NewForConfig(config.RestConfig)
	if err != nil {
		return nil, err
	}
	b := &Belay{host: belay.Host{
		Client: client, Name: name, LonghornNamespace: config.LonghornNamespace,
		Log: newLogger(logrus.StandardLogger()), Events: config.Recorder,
	}}
	if b.tokens, err = cancellation.NewManager(b.host, config.Tokens); err != nil {
		return nil, err
	}
	// As the owner it records a cancel, and leaves the rest to the leader.
	owner := config.Migrations
	owner.Roles, owner.AnnotateVMs = []migration.Role{migration.Owner}, true
	b.migrations, err = migration.New(b.host, b.tokens, owner)
	b.host.Caches = map[schema.GroupResource]belay.Cache{}
	return b, err
}

func (b *Belay) workflows(config Config) (elected, everywhere []runner, err error) {
	add := func(to *[]runner) func(runner, error) {
		return func(workflow runner, failure error) {
			if *to = append(*to, workflow); failure != nil {
				err = fmt.Errorf("set belay up: %w", failure)
			}
		}
	}
	var evidence fencing.Reader
	if config.Failover != nil {
		store, err := fencing.NewStore(b.host, config.Evidence)
		if err != nil {
			return nil, nil, err
		}
		// The leader may be on the node that died, so every replica fails nodes over.
		add(&everywhere)(failover.New(b.host, b.tokens, store, *config.Failover))
		evidence, config.Migrations.Evidence = store, store
	}
	config.Migrations.AnnotateVMs = true
	add(&elected)(migration.New(b.host, b.tokens, config.Migrations))
	if config.Backups != nil {
		add(&elected)(backup.New(b.host, b.tokens, *config.Backups))
	}
	if config.Drains != nil {
		add(&elected)(evacuation.New(b.host, b.tokens, b.migrations, *config.Drains))
	}
	if config.Maintenance != nil {
		add(&elected)(maintenance.New(b.host, b.tokens, *config.Maintenance))
	}
	for name, opts := range map[string]*storage.Options{
		"storage-migration": config.StorageMigrations, "expansion": config.Expansions, "clone": config.Clones, "import": config.Imports,
	} {
		if opts != nil {
			add(&elected)(storage.New(b.host, b.tokens, name, *opts))
		}
	}
	if config.Teardown != nil {
		opts := *config.Teardown
		opts.Evidence = cmp.Or(opts.Evidence, evidence)
		add(&elected)(teardown.New(b.host, b.tokens, opts))
	}
	return elected, everywhere, err
}
