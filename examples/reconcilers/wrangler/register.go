// Package wrangler embeds a migration's owner as Harvester would: a Register
// function, handlers without a context, and logrus.
package wrangler

import (
	"context"
	"time"

	"github.com/rancher/wrangler/v3/pkg/kv"
	"github.com/rancher/wrangler/v3/pkg/relatedresource"
	"github.com/sirupsen/logrus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
)

const controllerName = "harvester-migration-abort"

// Register runs after the election is won, and before the caches start.
func Register(ctx context.Context, management *Management, options Options) error {
	client, err := dynamic.NewForConfig(management.RestConfig)
	if err != nil {
		return err
	}
	host := belay.Host{
		Client: client, Name: controllerName, LonghornNamespace: options.LonghornNamespace,
		Log: newLogger(logrus.StandardLogger()), Events: management.Recorder,
	}
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: options.Namespace})
	if err != nil {
		return err
	}
	owner, err := migration.New(host, tokens, migration.Options{Roles: []migration.Role{migration.Owner}})
	if err != nil {
		return err
	}
	migrations, vmis := management.Migrations, management.VMIs
	migrations.OnChange(ctx, controllerName, handler[*Migration](ctx, owner.Step, migrations.EnqueueAfter))
	vmis.OnChange(ctx, controllerName, handler[*VMI](ctx, owner.StepVMI, vmis.EnqueueAfter))
	relatedresource.Watch(ctx, controllerName, migrationOfPod, migrations, management.Pods)
	context.AfterFunc(ctx, owner.Subscribe(func(key types.NamespacedName) { migrations.Enqueue(key.Namespace, key.Name) }))
	go func() {
		if err := tokens.Run(ctx); err != nil {
			logrus.WithError(err).Error("Cannot follow the cancellation tokens")
		}
	}()
	return nil
}

// migrationOfPod finds a migration that was deleted while no owner ran, by the
// target pod that it left behind.
func migrationOfPod(namespace, _ string, obj runtime.Object) ([]relatedresource.Key, error) {
	if pod, ok := obj.(metav1.Object); ok {
		return []relatedresource.Key{{Namespace: namespace, Name: pod.GetAnnotations()["kubevirt.io/migrationJobName"]}}, nil
	}
	return nil, nil
}

type step = func(context.Context, types.NamespacedName) (belay.Progress, error)

// handler takes a step by key, since the object is nil once it has been deleted,
// and most of an abort comes after that.
func handler[T any](ctx context.Context, step step, enqueueAfter func(string, string, time.Duration)) func(string, T) (T, error) {
	return func(key string, obj T) (T, error) {
		namespace, name := kv.RSplit(key, "/")
		progress, err := step(ctx, types.NamespacedName{Namespace: namespace, Name: name})
		if !progress.Done {
			enqueueAfter(namespace, name, progress.RequeueAfter)
		}
		return obj, err
	}
}
