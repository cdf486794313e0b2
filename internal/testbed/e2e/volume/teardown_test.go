package volume_test

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

func TestAMigrationThatOutlivedItsVMIIsCleared(t *testing.T) {
	f := newVMFixture(t, teardown.Options{})
	vm, err := f.kv.CreateVM(f.ctx, kubevirt.VMOptions{})
	f.Must(err)
	m, err := vm.Migrate(f.ctx, kubevirt.MigrateOptions{HoldAt: kubevirt.Transfer})
	f.Must(err)
	attend := vm.Hold(kubevirt.Unattended)
	f.Must(vm.Delete(f.ctx))
	f.gone(vms, "vm1")
	attend()
	f.Until("KubeVirt to delete the migration", func() bool { return f.get(vmims, f.Namespace, m.Name).GetDeletionTimestamp() != nil })
	stuck := f.find(vmims, f.Namespace, m.Name)

	f.run(f.teardown.Run)
	f.gone(vmims, m.Name)
	if events := f.overrides(stuck); len(events) != 1 || !strings.Contains(events[0], kubevirt.FinalizerMigration+", as its VMI has gone") {
		t.Errorf("Events: %q", events)
	}
	f.assertNothingForced()
}

func TestF18AClaimInUseKeepsItsProtectionAndNamesItsConsumer(t *testing.T) {
	f := newVMFixture(t, teardown.Options{Allow: []string{teardown.FinalizerClaim}})
	const harvesters = "wrangler.cattle.io/persistentvolumeclaim-controller"
	disks := f.disks("root")
	claim := f.claimNamed("root")
	f.patch(claim, `{"metadata":{"finalizers":["`+teardown.FinalizerClaim+`","`+harvesters+`"]}}`)
	f.startVM(kubevirt.VMOptions{Claims: disks})
	f.remove(claim)

	editor, guard := f.editor(f.client.Host(), finalizer.Options{Allow: []string{teardown.FinalizerClaim}, Grace: brief}), f.guard(teardown.FinalizerClaim)
	override := func(name string) step {
		return func() (belay.Progress, error) { return editor.Override(f.ctx, claim, name, guard) }
	}
	for _, step := range []step{f.step, f.step, override(teardown.FinalizerClaim)} {
		if blocker := f.untilBlocked(volume.ReasonClaimInUse, step); !strings.Contains(blocker.Message, "VirtualMachineInstance vm1") {
			t.Errorf("the consumer is not named: %v", blocker)
		}
	}
	if !f.has(claim, teardown.FinalizerClaim) || !f.has(claim, f.hold) || f.events.count(volume.ReasonClaimInUse) != 1 {
		t.Errorf("protection was lost, or the blocker was told %d times", f.events.count(volume.ReasonClaimInUse))
	}

	// Stopping the VM is enough: the hold does not wait for it to be deleted.
	f.Must(f.vm.SetRunStrategy(f.ctx, kubevirt.Halted))
	f.run(f.teardown.Run)
	f.Until("the claim's release", func() bool { return !f.has(claim, f.hold) && !f.has(claim, teardown.FinalizerClaim) })
	f.untilBlocked(finalizer.ReasonFinalizerNotAllowed, override(harvesters))
}

// Each step is taken by a new process, and the state claim is in no spec.
func TestTeardownWaitsForEveryDiskAndCancelsOnlyItsOwnOperations(t *testing.T) {
	f := newVMFixture(t, teardown.Options{})
	disks := f.disks("root", "hot", "state")
	f.startVM(kubevirt.VMOptions{Claims: disks[:1], Hotplug: disks[1:2], StateClaim: "state"})
	export := f.open("Export", f.Namespace, "vm1")
	others := []types.UID{f.open("Export", f.Namespace, "vm2"), f.open("Export", "elsewhere", "vm1"), f.open("VirtualMachineBackup", f.Namespace, "vm1")}
	step := func() (belay.Progress, error) { return f.controller(teardown.Options{}).Step(f.ctx, f.key) }

	stop := f.Hold(standin.PodStop, standin.OnNode(f.Nodes[0]))
	f.Attacher.SetStopped(true)
	f.Must(f.vm.Delete(f.ctx))
	before := len(f.client.Writes())
	if dry, err := f.controller(teardown.Options{DryRun: true}).Step(f.ctx, f.key); err != nil || len(dry.Actions) != 2 || len(f.client.Writes()) != before {
		t.Errorf("a dry run should only show a cancel and a hold: %+v, %v", dry, err)
	}
	f.untilBlocked(belay.ReasonPodRunning, step)
	stop()
	f.gone(vmis, "vm1")
	f.untilBlocked(volume.ReasonDetaching, step)
	for _, name := range disks {
		if !f.has(f.claimNamed(name), f.hold) {
			t.Errorf("claim %s is not held while it is attached", name)
		}
	}

	f.Attacher.SetStopped(false)
	f.untilDone("the teardown", step)
	f.gone(vms, "vm1")
	for _, name := range disks[:2] {
		if claim := f.get(standin.Claims, f.Namespace, name); claim.GetDeletionTimestamp() != nil || strings.Contains(fmt.Sprint(claim.GetFinalizers()), finalizer.Hold("")) {
			t.Errorf("claim %s, which nobody deleted: %v", name, claim.Object["metadata"])
		}
	}
	if cause := f.token(export).Cause; !strings.Contains(cause.Reason, "vm1 is being deleted") {
		t.Errorf("the export's cause: %+v", cause)
	}
	for _, uid := range others {
		if token := f.token(uid); token.State != cancellation.Active {
			t.Errorf("another VM's token, or a backup's: %+v", token)
		}
	}
	f.assertNothingForced()
}

func TestADeadNodeIsNamedAndNothingIsForced(t *testing.T) {
	f := newVMFixture(t, teardown.Options{Allow: []string{"kubevirt.io/foregroundDeleteVirtualMachine", teardown.FinalizerClaim}})
	f.startVM(kubevirt.VMOptions{Claims: f.disks("root")})
	f.Machine(f.Nodes[0]).CutOff()
	f.MarkUnknown(f.Nodes[0])
	f.Must(f.vm.Delete(f.ctx))
	f.remove(f.claimNamed("root"))
	if blocker := f.untilBlocked(belay.ReasonFencingRequired, f.step); blocker.Object.Name != f.Nodes[0] {
		t.Errorf("blocked by %v", blocker)
	}
	f.Machine(f.Nodes[0]).Reconnect()
	f.run(f.teardown.Run)
	if f.gone(vmis, "vm1") > f.gone(standin.Claims, "root") || f.gone(standin.Claims, "root") > f.gone(vms, "vm1") {
		t.Error("the order was not VMI, claim, VM")
	}
}

func TestAllowedFinalizersGoWhileVirtControllerIsDown(t *testing.T) {
	f := newVMFixture(t, teardown.Options{Allow: []string{"kubevirt.io/foregroundDeleteVirtualMachine", "kubevirt.io/virtualMachineControllerFinalize"}})
	f.startVM(kubevirt.VMOptions{})
	vmi := f.find(vmis, f.Namespace, "vm1")
	f.kv.StopController()
	f.Must(f.vm.Delete(f.ctx))
	f.remove(vmi)
	f.untilBlocked(belay.ReasonPodRunning, f.step)
	f.vm.Crash()
	f.run(f.teardown.Run)
	f.gone(vmis, "vm1")
	if events := f.overrides(vmi); len(events) != 2 {
		t.Errorf("Events: %q", events)
	}
}

func TestEveryKindOfDeletionEnds(t *testing.T) {
	t.Parallel()
	for _, policy := range []metav1.DeletionPropagation{metav1.DeletePropagationForeground, metav1.DeletePropagationOrphan} {
		t.Run(string(policy), func(t *testing.T) {
			f := newVMFixture(t, teardown.Options{})
			f.startVM(kubevirt.VMOptions{Claims: f.disks("root")})
			// A DataVolume's claim is owned like this, and foreground deletion waits for it.
			f.patch(f.claimNamed("root"), `{"metadata":{"ownerReferences":[{"apiVersion":"kubevirt.io/v1","kind":"VirtualMachine",
				"name":"vm1","blockOwnerDeletion":true,"uid":"`+string(f.find(vms, f.Namespace, "vm1").UID)+`"},
				{"apiVersion":"v1","kind":"ConfigMap","name":"absent","uid":"`+f.Unique("absent")+`"}]}}`)
			// The garbage collector orphans only the dependents that it has seen.
			f.Until("the garbage collector to drop the absent owner", func() bool {
				return len(f.get(standin.Claims, f.Namespace, "root").GetOwnerReferences()) == 1
			})
			export := f.open("Export", f.Namespace, "vm1")
			f.run(f.teardown.Run)
			f.Must(f.Dynamic.Resource(vms).Namespace(f.Namespace).Delete(f.ctx, "vm1", metav1.DeleteOptions{PropagationPolicy: ptr.To(policy)}))
			f.gone(vms, "vm1")

			if policy == metav1.DeletePropagationForeground {
				f.gone(standin.Claims, "root")
			} else if len(f.Truth.Guests()) != 1 || f.token(export).State != cancellation.Active || f.has(f.claimNamed("root"), f.hold) {
				t.Errorf("an orphaned guest was disturbed, or its claim is still held: %v", f.vm)
			}
		})
	}
}

func TestHoldsDoNotOutliveTheirPurpose(t *testing.T) {
	f := newVMFixture(t, teardown.Options{})
	f.startVM(kubevirt.VMOptions{RunStrategy: kubevirt.Halted, Claims: f.disks("root", "unplugged")})
	vm, root := f.find(vms, f.Namespace, "vm1"), f.claimNamed("root")

	f.patch(vm, `{"spec":{"template":{"spec":{"volumes":[{"name":"root","persistentVolumeClaim":{"claimName":"root"}}]}}}}`)
	f.untilDone("the step", f.step)
	if f.has(f.claimNamed("unplugged"), f.hold) || !f.has(root, f.hold) {
		t.Error("the holds do not follow the VM's spec")
	}

	// The VM's own hold is stripped while no controller runs.
	f.remove(vm, root)
	f.patch(vm, `{"metadata":{"finalizers":null}}`)
	f.gone(vms, "vm1")
	f.run(f.teardown.Run)
	f.gone(standin.Claims, "root")
}

func TestOneCallReleasesEveryHold(t *testing.T) {
	f := newVMFixture(t, teardown.Options{})
	f.startVM(kubevirt.VMOptions{RunStrategy: kubevirt.Halted, Claims: f.disks("root", "kept")})
	f.Must(f.vm.Delete(f.ctx))
	f.remove(f.claimNamed("root"))

	editor := f.editor(f.client.Host(), finalizer.Options{})
	f.untilDone("the release", func() (belay.Progress, error) { return teardown.ReleaseHolds(f.ctx, editor, f.Namespace) })
	f.gone(vms, "vm1")
	f.gone(standin.Claims, "root")
	if kept := f.claimNamed("kept"); f.has(kept, f.hold) || !f.has(kept, teardown.FinalizerClaim) {
		t.Error("the claim that stays should lose its hold, and nothing else")
	}
}
