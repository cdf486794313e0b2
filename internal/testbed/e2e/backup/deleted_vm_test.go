package backup_test

import (
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestALastBackupOutlivesItsVM(t *testing.T) {
	r := newRig(t, backup.Options{})
	r.create(longhorn.Nodes, r.LonghornNamespace, `{"kind": "Node", "metadata": {"name": "node-1"}}`)
	controller, err := teardown.New(r.Host("teardown"), r.tokens, teardown.Options{})
	r.Must(err)
	o, finish := r.uploading("last")
	o.must(o.step())

	untilDone := func(what string, step func() (belay.Progress, error)) {
		t.Helper()
		r.Eventually(what, func() error {
			if progress := o.must(step()); !progress.Done {
				return fmt.Errorf("%+v", progress)
			}
			return nil
		})
		o.must(o.step())
		if token := o.awaitToken("the token", func(cancellation.Token) bool { return true }); token.State != cancellation.Active {
			t.Fatalf("%s ended the backup: %v", what, token.Cause)
		}
	}
	vm := types.NamespacedName{Namespace: r.Namespace, Name: "vm1"}
	step := func() (belay.Progress, error) { return controller.Step(r.ctx, vm) }
	untilDone("holding the VM", step)
	untilDone("quiescing it", func() (belay.Progress, error) { return controller.Quiesce(r.ctx, vm) })
	r.remove(kubevirt.VMs, vm.Name)
	untilDone("its teardown", step)
	r.AwaitGone(kubevirt.VMs, vm.Namespace, vm.Name)

	finish()
	o.stepUntil(cancellation.Completed, "")
	r.assertNoDeletion()
}

func TestAnAbortedRestoreSparesANamesakesSnapshots(t *testing.T) {
	r := newRig(t, mayDelete)
	r.finished("saved")
	// The name is unique because belay looks in other tests' namespaces too.
	vm, elsewhere := r.Unique("db"), r.TokenNamespace
	for _, kind := range []string{"backup", "snapshot"} {
		r.create(backups.Backups, elsewhere, `{"kind": "VirtualMachineBackup", "metadata": {"name": %[1]q},
			"spec": {"type": %[1]q, "source": {"apiGroup": "kubevirt.io", "kind": "VirtualMachine", "name": %[2]q}}}`, kind, vm)
	}
	r.harvester.Hold(backups.Provision)
	o := r.restore("copy", "saved", vm)
	r.awaitObject(kubevirt.VMs, vm)
	r.quiesce()

	progress := o.must(o.abort())
	r.quiesce()
	_, err := r.Dynamic.Resource(backups.Backups).Namespace(elsewhere).Get(r.ctx, "snapshot", metav1.GetOptions{})
	if err != nil || deletions(progress) > 0 {
		t.Fatalf("the abort did %v; reading the other VM's snapshot: %v", progress.Actions, err)
	}
	if blocker := o.awaitBlocker("SnapshotsAtRisk"); blocker.Object.Namespace != elsewhere || blocker.Object.Name != "snapshot" {
		t.Errorf("the blocker is %s", blocker)
	}

	t.Log("whoever deletes the VM loses the snapshot, and the abort then ends")
	r.remove(kubevirt.VMs, vm)
	r.AwaitGone(backups.Backups, elsewhere, "snapshot")
	o.stepUntil(cancellation.Aborted, cancellation.CauseRequested)
}
