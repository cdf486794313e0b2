package backup_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic/fake"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
)

func ExampleController_Abort() {
	ctx, host, tokens, stop := cluster()
	defer stop()

	controller, err := backup.New(host, tokens, backup.Options{Timeout: 6 * time.Hour})
	if err != nil {
		log.Panic(err)
	}
	key := types.NamespacedName{Namespace: "demo", Name: "tuesday"}
	progress, err := controller.Abort(ctx, key, "wrong VM")
	for _, action := range progress.Actions {
		fmt.Println(action)
	}
	fmt.Println(err)

	// A reconciler steps until it is done.
	progress, err = controller.Step(ctx, key)
	token, _ := tokens.Get(ctx, "b2")
	fmt.Println(progress.Done, token.Outcome, err)

	_, err = controller.Abort(ctx, types.NamespacedName{Namespace: "demo", Name: "monday"}, "wrong VM")
	fmt.Println(err)
	// Output:
	// open a token for VirtualMachineBackup demo/tuesday
	// cancel VirtualMachineBackup demo/tuesday: Requested: "wrong VM"
	// delete VirtualMachineBackup demo/tuesday: it was cancelled before it finished
	// <nil>
	// true Aborted <nil>
	// nothing to abort: VirtualMachineBackup demo/monday has finished
}

func ExampleController_AbortRestore() {
	ctx, host, tokens, stop := cluster()
	defer stop()

	controller, err := backup.New(host, tokens, backup.Options{DeleteRestoredVM: true})
	if err != nil {
		log.Panic(err)
	}
	_, err = controller.AbortRestore(ctx, types.NamespacedName{Namespace: "demo", Name: "rollback"}, "wrong backup")
	var committed *cancellation.CommittedError
	if errors.As(err, &committed) {
		fmt.Println("refused:", committed.Commit.Reason)
	}
	// Output:
	// refused: it replaces a VM, whose spec and Secrets Harvester overwrites at once and does not keep
}

// cluster has a finished backup, a running one, and a restore that replaces a VM.
func cluster() (context.Context, belay.Host, *cancellation.Manager, func()) {
	var objects []runtime.Object
	for _, text := range []string{
		`"kind": "VirtualMachineBackup", "metadata": {"name": "monday", "uid": "b1"}, "status": {"readyToUse": true}`,
		`"kind": "VirtualMachineBackup", "metadata": {"name": "tuesday", "uid": "b2", "resourceVersion": "1"}`,
		`"kind": "VirtualMachineRestore", "metadata": {"name": "rollback", "uid": "r1"}, "spec": {"newVM": false}`,
	} {
		obj := &unstructured.Unstructured{}
		if err := obj.UnmarshalJSON([]byte(`{"apiVersion": "harvesterhci.io/v1beta1", ` + text + "}")); err != nil {
			log.Panic(err)
		}
		obj.SetNamespace("demo")
		objects = append(objects, obj)
	}
	client := fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), map[schema.GroupVersionResource]string{
		{Group: "snapshot.storage.k8s.io", Version: "v1", Resource: "volumesnapshots"}:     "VolumeSnapshotList",
		{Group: "harvesterhci.io", Version: "v1beta1", Resource: "virtualmachinerestores"}: "VirtualMachineRestoreList",
	}, objects...)
	t := &exampleT{}
	return context.Background(), belay.Host{Client: client}, cancellationtest.New(t).Manager, t.end
}

// exampleT stands for the testing.T that an example lacks.
type exampleT struct{ cleanups []func() }

func (*exampleT) Helper()                           {}
func (*exampleT) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }
func (t *exampleT) Cleanup(f func())                { t.cleanups = append(t.cleanups, f) }

func (t *exampleT) end() {
	for _, f := range t.cleanups {
		f()
	}
}
