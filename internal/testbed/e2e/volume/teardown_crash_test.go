package volume_test

import (
	"context"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// Between them, the two scenarios make every kind of write that teardown has:
// holds, cancels, releases, and an override with its Event.
func TestTeardownCrashPoints(t *testing.T) {
	t.Parallel()
	for name, setup := range map[string]func(*testing.T) crash.Scenario{
		"a VM deleted mid-migration":        deleteMidMigration,
		"a migration that outlived its VMI": clearStuckMigration,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			crash.Test(t, setup)
		})
	}
}

func (f *fixture) scenario(play func()) crash.Scenario {
	return crash.Scenario{
		Cell: f.Cell, Roles: teardownRoles, Play: play,
		Cached: []schema.GroupVersionResource{
			vms, vmis, vmims, standin.Claims, standin.Pods, standin.VolumeAttachments, longhorn.Volumes, longhorn.Attachments,
		},
		Controller: func(ctx context.Context, host belay.Host) error {
			controller, err := f.newTeardown(host, teardown.Options{})
			if err != nil {
				return err
			}
			return controller.Run(ctx)
		},
	}
}

func deleteMidMigration(t *testing.T) crash.Scenario {
	f := vmOnLonghorn(fixtureFor(t, twoNodes, "tokens"), "root", "kept")
	vm, root, kept := f.find(vms, f.Namespace, "vm1"), f.claimNamed("root"), f.claimNamed("kept")
	export := f.open("Export", f.Namespace, "vm1")
	return f.scenario(func() {
		f.Until("the holds", func() bool { return f.has(vm, f.hold) && f.has(root, f.hold) && f.has(kept, f.hold) })
		f.migrate()
		launchers := f.vm.Pods()
		// The disks stay for a while after the VMI, so that an early release shows.
		f.Attacher.SetStopped(true)
		f.remove(vm, root)
		f.gone(vmis, "vm1")
		f.Until("the export to be cancelled", func() bool { return f.token(export).State == cancellation.Cancelled })
		f.Attacher.SetStopped(false)
		f.assertTornDown(launchers)
	})
}

func clearStuckMigration(t *testing.T) crash.Scenario {
	f := fixtureFor(t, noNodes)
	stuck := f.create(vmims, "VirtualMachineInstanceMigration", "mig", map[string]any{"spec": map[string]any{"vmiName": "vm1"}},
		"kubevirt.io/migrationJobFinalize", "synchronization.kubevirt.io/migrationFinalizer")
	f.patch(stuck, `{"metadata":{"labels":{"kubevirt.io/vmi-name":"vm1"}}}`)
	f.remove(stuck)
	return f.scenario(func() {
		f.gone(vmims, "mig")
		if events := f.overrides(stuck); len(events) != 2 {
			t.Errorf("Events: %q", events)
		}
	})
}
