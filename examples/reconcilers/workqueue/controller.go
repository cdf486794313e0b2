// Package workqueue embeds a migration's roles as KubeVirt and Longhorn would: shared
// informers, a workqueue of string keys, and a stop channel. It lends belay the
// informers' caches, so that a step which only waits reads from memory.
package workqueue

import (
	"context"
	"fmt"
	"sync"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
)

// Config is what the host has already. It starts the informers itself.
type Config struct {
	// Name is the host's, such as "virt-controller".
	Name string
	// Roles default to all three. Leave one out only if another process plays it.
	Roles []migration.Role
	// Tokens is run by the host in every replica, before any election.
	Tokens *cancellation.Manager
	Client dynamic.Interface
	Log    logr.Logger
	// The informers may be typed or dynamic, but must hold whole objects.
	Migrations, VMIs, Pods cache.SharedIndexInformer

	LonghornNamespace string
}

// Controller plays its roles in every migration's abort.
type Controller struct {
	role   *migration.Controller
	queue  workqueue.TypedRateLimitingInterface[string]
	synced []cache.InformerSynced
}

// New returns a Controller, which Run starts.
func New(config Config) (*Controller, error) {
	host := belay.Host{Client: config.Client, Name: config.Name, Log: config.Log, LonghornNamespace: config.LonghornNamespace}
	host.Caches = map[schema.GroupResource]belay.Cache{
		{Group: "kubevirt.io", Resource: "virtualmachineinstancemigrations"}: config.Migrations.GetStore(),
		{Group: "kubevirt.io", Resource: "virtualmachineinstances"}:          config.VMIs.GetStore(),
		{Resource: "pods"}: config.Pods.GetStore(),
	}
	role, err := migration.New(host, config.Tokens, migration.Options{Roles: config.Roles})
	if err != nil {
		return nil, err
	}
	c := &Controller{
		role:   role,
		queue:  workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]()),
		synced: []cache.InformerSynced{config.Migrations.HasSynced, config.VMIs.HasSynced, config.Pods.HasSynced},
	}
	if _, err := config.Pods.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: c.enqueueMigrationOf}); err != nil {
		return nil, err
	}
	_, err = config.Migrations.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: c.enqueue, UpdateFunc: func(_, obj any) { c.enqueue(obj) }, DeleteFunc: c.enqueue,
	})
	return c, err
}

func (c *Controller) enqueue(obj any) {
	if key, err := cache.DeletionHandlingMetaNamespaceKeyFunc(obj); err == nil {
		c.queue.Add(key)
	}
}

// enqueueMigrationOf finds a migration that was deleted while no owner ran, by the target pod that it left.
// Whoever made the pod wrote the name, and an impossible one would be retried for ever.
func (c *Controller) enqueueMigrationOf(obj any) {
	if pod, ok := obj.(metav1.Object); ok {
		if name := pod.GetAnnotations()["kubevirt.io/migrationJobName"]; len(validation.IsDNS1123Subdomain(name)) == 0 {
			c.queue.Add(pod.GetNamespace() + "/" + name)
		}
	}
}

// Run works until stopCh closes, and returns when its goroutines have ended.
func (c *Controller) Run(workers int, stopCh <-chan struct{}) {
	var running sync.WaitGroup
	defer running.Wait()
	defer c.queue.ShutDown()

	ctx := wait.ContextForChannel(stopCh)
	defer c.role.Subscribe(func(key types.NamespacedName) { c.queue.Add(key.String()) })()
	// To belay, an unsynced cache would look like a cluster with no pods.
	if !cache.WaitForCacheSync(stopCh, c.synced...) {
		return
	}
	for range workers {
		running.Go(func() {
			for c.processNextItem(ctx) {
			}
		})
	}
	<-stopCh
}

func (c *Controller) processNextItem(ctx context.Context) bool {
	key, quit := c.queue.Get()
	if quit {
		return false
	}
	defer c.queue.Done(key)
	if err := c.sync(ctx, key); err != nil && ctx.Err() == nil {
		utilruntime.HandleError(fmt.Errorf("sync migration %s: %w", key, err))
		c.queue.AddRateLimited(key)
	} else {
		c.queue.Forget(key)
	}
	return true
}

// sync goes on after the migration has left the cache: most of an abort comes then.
func (c *Controller) sync(ctx context.Context, key string) error {
	name, err := cache.ParseObjectName(key)
	if err != nil {
		return err
	}
	progress, err := c.role.Step(ctx, name.AsNamespacedName())
	if progress.RequeueAfter > 0 {
		c.queue.AddAfter(key, progress.RequeueAfter)
	}
	return err
}
