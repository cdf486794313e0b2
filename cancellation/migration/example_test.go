package migration_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/rest"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testsupport/tokencontract"
)

// One process plays all three roles for every migration in the cluster.
func Example() {
	ctx := context.Background()
	config, err := rest.InClusterConfig()
	if err != nil {
		log.Fatal(err)
	}
	config.QPS, config.Burst = 100, 200

	host := belay.Host{Name: "my-controller", Client: dynamic.NewForConfigOrDie(config)}
	tokens, err := cancellation.NewManager(host, cancellation.Options{})
	if err != nil {
		log.Fatal(err)
	}
	migrations, err := migration.New(host, tokens, migration.Options{})
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = tokens.Run(ctx) }()
	log.Println(migrations.Run(ctx))
}

// A dry run shows what an abort would do.
func ExampleController_Abort() {
	ctx := context.Background()
	var t tokencontract.ExampleT
	defer t.End()
	host, tokens := belay.Host{Client: clusterWithAQueuedMigration()}, cancellationtest.New(&t).Manager
	migrations, err := migration.New(host, tokens, migration.Options{DryRun: true})
	if err != nil {
		log.Panic(err)
	}

	key := types.NamespacedName{Namespace: "default", Name: "move-db"}
	progress, err := migrations.Abort(ctx, key, "wrong target node")
	var tooLate *cancellation.CommittedError
	switch {
	case errors.As(err, &tooLate):
		fmt.Println("refused:", tooLate.Commit.Reason)
	case err != nil:
		fmt.Println(err)
	}
	for _, action := range progress.Actions {
		fmt.Println(action)
	}
	// Output:
	// open a token for VirtualMachineInstanceMigration default/move-db: window 5m0s
	// cancel VirtualMachineInstanceMigration default/move-db: Requested: "wrong target node"
	// delete VirtualMachineInstanceMigration default/move-db: to have KubeVirt abort it
}

func ExampleController_MayMigrate() {
	ctx := context.Background()
	var t tokencontract.ExampleT
	defer t.End()
	migrations, err := migration.New(belay.Host{Client: clusterWithAQueuedMigration()}, cancellationtest.New(&t).Manager, migration.Options{})
	if err != nil {
		log.Panic(err)
	}
	if _, err := migrations.Step(ctx, types.NamespacedName{Namespace: "default", Name: "move-db"}); err != nil {
		log.Panic(err)
	}

	vmKey := types.NamespacedName{Namespace: "default", Name: "db"}
	if err := migrations.MayMigrate(ctx, vmKey); apierrors.IsConflict(err) {
		fmt.Println("not yet:", err) // what is awaited, and the way out
	}
	// Output:
	// not yet: the VM's last migration has not been verified: move-db awaits its end and that of its cleanup. See "kubectl belay explain -n default vm/db". To migrate all the same: "kubectl -n harvester-system annotate lease harvester-cancellation-move-db-uid fact.cancellation.harvesterhci.io/gate=open"
}

func clusterWithAQueuedMigration() dynamic.Interface {
	object := func(kind, name, field string, content map[string]any) runtime.Object {
		return &unstructured.Unstructured{Object: map[string]any{
			"apiVersion": "kubevirt.io/v1", "kind": kind, field: content,
			"metadata": map[string]any{"namespace": "default", "name": name, "uid": name + "-uid"},
		}}
	}
	return fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(),
		map[schema.GroupVersionResource]string{
			{Version: "v1", Resource: "pods"}:                                                     "PodList",
			{Group: "kubevirt.io", Version: "v1", Resource: "kubevirts"}:                          "KubeVirtList",
			{Group: "migrations.kubevirt.io", Version: "v1alpha1", Resource: "migrationpolicies"}: "MigrationPolicyList",
		},
		object("VirtualMachineInstance", "db", "status", map[string]any{"phase": "Running", "nodeName": "node-1"}),
		object("VirtualMachineInstanceMigration", "move-db", "spec", map[string]any{"vmiName": "db"}),
	)
}
