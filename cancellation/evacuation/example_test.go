package evacuation_test

import (
	"context"
	"fmt"
	"log"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic/fake"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/migration"
)

func newDrains(host belay.Host, tokens *cancellation.Manager) (*evacuation.Controller, error) {
	migrations, err := migration.New(host, tokens, migration.Options{})
	if err != nil {
		return nil, err
	}
	return evacuation.New(host, tokens, migrations, evacuation.Options{})
}

// Asking twice makes one migration.
func ExampleController_Move() {
	ctx := context.Background()
	drains, stop := onFakeCluster(`"nodeName": "node-1"`)
	defer stop()

	for range 2 {
		vm := types.NamespacedName{Namespace: "demo", Name: "db"}
		progress, err := drains.Move(ctx, vm, "node-1", evacuation.MoveOptions{})
		if err != nil {
			log.Panic(err)
		}
		fmt.Println(len(progress.Actions), progress.Blockers[0].Message)
	}
	// Output:
	// 1 Its migration is being made.
	// 0 The migration of VirtualMachineInstance demo/db has not finished.
}

// An eviction's mark outlasts an abort without Hold, and the report says so.
func ExampleController_Abort() {
	ctx := context.Background()
	drains, stop := onFakeCluster(`"nodeName": "node-1", "evacuationNodeName": "node-1"`)
	defer stop()

	report, err := drains.Abort(ctx, "node-1", evacuation.AbortOptions{Reason: "wrong node"})
	if err != nil {
		log.Panic(err)
	}
	for _, vm := range report.Evacuations {
		fmt.Println(vm)
	}
	for _, blocker := range report.Blockers {
		fmt.Println(blocker.Reason, blocker.Object)
	}
	// Output:
	// VirtualMachineInstance demo/db: no migration for Eviction; it comes back after an abort
	// EvacuationWillReturn VirtualMachineInstance demo/db
}

// onFakeCluster has one node and one VM, whose status has these members.
func onFakeCluster(status string) (drains *evacuation.Controller, stop func()) {
	var objects []runtime.Object
	for _, text := range []string{
		`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-1", "uid": "4c1d"}}`,
		`{"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance",
		  "metadata": {"namespace": "demo", "name": "db", "uid": "0a0f", "labels": {"kubevirt.io/nodeName": "node-1"}},
		  "spec": {"evictionStrategy": "LiveMigrate"},
		  "status": {"conditions": [{"type": "LiveMigratable", "status": "True"}], ` + status + `}}`,
		`{"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "demo", "name": "virt-launcher-db",
		  "labels": {"kubevirt.io/created-by": "0a0f"}, "ownerReferences": [{"uid": "0a0f", "controller": true}]},
		  "spec": {"nodeName": "node-1"}}`,
	} {
		obj := &unstructured.Unstructured{}
		if err := obj.UnmarshalJSON([]byte(text)); err != nil {
			log.Panic(err)
		}
		objects = append(objects, obj)
	}
	client := fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), map[schema.GroupVersionResource]string{
		{Version: "v1", Resource: "pods"}:                                                       "PodList",
		{Group: "kubevirt.io", Version: "v1", Resource: "virtualmachineinstances"}:              "VirtualMachineInstanceList",
		{Group: "kubevirt.io", Version: "v1", Resource: "kubevirts"}:                            "KubeVirtList",
		{Group: "kubevirt.io", Version: "v1", Resource: "virtualmachineinstancemigrations"}:     "VirtualMachineInstanceMigrationList",
		{Group: "nodemaintenance.medik8s.io", Version: "v1beta1", Resource: "nodemaintenances"}: "NodeMaintenanceList",
	}, objects...)

	t := &exampleT{}
	drains, err := newDrains(belay.Host{Client: client}, cancellationtest.New(t).Manager)
	if err != nil {
		log.Panic(err)
	}
	return drains, t.cleanup
}

// exampleT stands for a test's *testing.T.
type exampleT struct{ cleanup func() }

func (*exampleT) Helper()                           {}
func (*exampleT) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }
func (t *exampleT) Cleanup(f func())                { t.cleanup = f }
