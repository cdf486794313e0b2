package main

import (
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func held(s *rig.Site, resource schema.GroupVersionResource, namespace string) bool {
	list, err := s.Dynamic.Resource(resource).Namespace(namespace).List(s.Context(), metav1.ListOptions{})
	s.Must(err)
	for _, item := range list.Items {
		if slices.ContainsFunc(item.GetFinalizers(), func(name string) bool { return strings.Contains(name, "harvesterhci.io/") }) {
			return true
		}
	}
	return false
}

func TestUninstallTakesEveryFinalizerOff(t *testing.T) {
	s := newSite(t)
	c := controller([]string{"owner", "teardown"}).Start(s.Cell)
	s.Migrate("", s.Nodes[1], kubevirt.Queued)
	holds := func() []bool {
		return []bool{held(s, kubevirt.VMs, s.Namespace), held(s, standin.Claims, s.Namespace), held(s, standin.Leases, s.TokenNamespace)}
	}
	s.Until("the VM, its claim and the token to be held", func() bool { return !slices.Contains(holds(), false) })
	terminate(t, c)

	output, err := execute(t, "uninstall", "--kubeconfig", s.Client("tokens", "teardown").Kubeconfig(), "-n", s.Namespace, "--token-namespace", s.TokenNamespace)
	if err != nil || slices.Contains(holds(), true) {
		t.Errorf("got %v and %q; still held: %v", err, output, holds())
	}
	output, err = execute(t, "uninstall", "--kubeconfig", s.Client(testbed.Admin).Kubeconfig(), "-n", s.Namespace, "--token-namespace", "typo")
	if err == nil || !strings.Contains(output, "no namespace typo") {
		t.Errorf("with a mistyped namespace, got %v and %q", err, output)
	}
}

func TestTeardownRemovesTheFinalizersThatItIsGiven(t *testing.T) {
	testbed.Long(t)
	s := newSite(t)
	controller([]string{"teardown"}, "--finalizer-grace=1s", "--remove-finalizers="+"kubevirt.io/foregroundDeleteVirtualMachine"+","+"kubevirt.io/virtualMachineControllerFinalize").Start(s.Cell)
	s.Until("the VM to be held", func() bool { return held(s, kubevirt.VMs, s.Namespace) })
	launcher := s.VM.Launcher().Name
	s.KubeVirt.StopController()
	s.Must(s.VM.Delete(s.Context()))
	s.Must(s.Dynamic.Resource(kubevirt.VMIs).Namespace(s.Namespace).Delete(s.Context(), s.VM.Name, metav1.DeleteOptions{}))
	s.Must(s.Kube.CoreV1().Pods(s.Namespace).Delete(s.Context(), launcher, metav1.DeleteOptions{}))
	s.AwaitGone(kubevirt.VMIs, s.Namespace, s.VM.Name)
	s.Until("the VM's release", func() bool { return !held(s, kubevirt.VMs, s.Namespace) })
}

func TestEvacuationMovesAnExternalVMAndAbortsARepeat(t *testing.T) {
	s := newSite(t)
	controller(nil).Start(s.Cell)
	controller([]string{"evacuation"}, "--move-external", "--abort-repeats").Start(s.Cell)
	vm, err := s.KubeVirt.CreateVM(s.Context(), kubevirt.VMOptions{Name: "external", EvictionStrategy: "External"})
	s.Must(err)
	s.Must(vm.Evict(s.Context()))
	s.Until("the VM to leave", func() bool {
		moves := vm.Migrations()
		return len(moves) == 1 && moves[0].Phase() == kubevirt.Succeeded && vm.RunsOn() != s.Nodes[0]
	})

	vm.Hold(kubevirt.Transfer)
	repeat, err := vm.EvacuateLate(s.Context(), s.Nodes[0])
	s.Must(err)
	expectAborted(t, s.AwaitOutcome(repeat.UID), cancellation.CauseRequested)
}

func TestBackupsAndRestoresAreAbortedOnTime(t *testing.T) {
	s := newSite(t)
	harvester, err := backups.Start(s.World)
	s.Must(err)
	good, err := harvester.Backup(s.Context(), "good", s.VM.Name)
	s.Must(err)
	s.Await("the backup to finish", func(e testbed.Entry) bool {
		return e.Object.GetUID() == good && slices.Contains(e.Changes(), "status.readyToUse=true")
	})
	harvester.Hold(backups.FinishUpload)
	harvester.Hold(backups.Provision)
	restore, err := harvester.Restore(s.Context(), "slow", "good", "copy", true)
	s.Must(err)
	backup, err := harvester.Backup(s.Context(), "slow", s.VM.Name)
	s.Must(err)
	s.Until("the restored VM", func() bool { return s.KubeVirt.VM("copy").VMI() != nil })

	command := controller([]string{"backup"}, "--backup-timeout=1s", "--delete-restored-vm")
	command.Grants = []string{"backup-delete-vm"}
	command.Start(s.Cell)
	for _, uid := range []types.UID{backup, restore} {
		expectAborted(t, s.AwaitOutcome(uid), cancellation.CauseDeadline)
	}
	s.AwaitGone(kubevirt.VMs, s.Namespace, "copy")
}
