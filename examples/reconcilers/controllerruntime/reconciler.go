// Package controllerruntime embeds any of a migration's roles in a
// controller-runtime manager.
package controllerruntime

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
)

// Reconciler steps VirtualMachineInstanceMigrations. Its zero value plays all
// three roles. With no reconciler of your own to add to, hand the manager
// migration.Controller.Run instead, whose waiting costs no request.
type Reconciler struct {
	Tokens     cancellation.Options
	Migrations migration.Options

	roles *migration.Controller
}

// SetupWithManager adds the reconciler, and the token manager that it needs.
func (r *Reconciler) SetupWithManager(mgr manager.Manager) error {
	dynamicClient, err := dynamic.NewForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	host := belay.Host{Client: dynamicClient, Name: "migration-abort", Log: mgr.GetLogger()}
	tokens, err := cancellation.NewManager(host, r.Tokens)
	if err != nil {
		return err
	}
	if r.roles, err = migration.New(host, tokens, r.Migrations); err != nil {
		return err
	}
	if err := mgr.Add(everyReplica{tokens}); err != nil {
		return err
	}
	vmim := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "kubevirt.io/v1", Kind: "VirtualMachineInstanceMigration"}}
	return builder.ControllerManagedBy(mgr).Named(host.Name).For(vmim).
		WatchesMetadata(&corev1.Pod{}, handler.EnqueueRequestsFromMapFunc(migrationOfPod)).
		WatchesRawSource(source.Func(r.watchTokens)).Complete(r)
}

// everyReplica runs the token manager whether or not this process leads. A plain
// Runnable would wait for the election.
type everyReplica struct{ *cancellation.Manager }

func (m everyReplica) Start(ctx context.Context) error { return m.Run(ctx) }
func (everyReplica) NeedLeaderElection() bool          { return false }

// migrationOfPod finds a migration that was deleted while no owner ran, by the target pod that it left.
// Whoever made the pod wrote the name, and an impossible one would be retried for ever.
func migrationOfPod(_ context.Context, pod client.Object) []reconcile.Request {
	if name := pod.GetAnnotations()["kubevirt.io/migrationJobName"]; len(validation.IsDNS1123Subdomain(name)) == 0 {
		return []reconcile.Request{{NamespacedName: types.NamespacedName{Namespace: pod.GetNamespace(), Name: name}}}
	}
	return nil
}

func (r *Reconciler) watchTokens(ctx context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	context.AfterFunc(ctx, r.roles.Subscribe(func(key types.NamespacedName) { queue.Add(reconcile.Request{NamespacedName: key}) }))
	return nil
}

// Reconcile does not start by getting the migration: most of an abort comes after
// that has gone.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	progress, err := r.roles.Step(ctx, request.NamespacedName)
	if err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{RequeueAfter: progress.RequeueAfter}, nil
}
