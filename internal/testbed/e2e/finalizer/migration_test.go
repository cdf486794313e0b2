package finalizer_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	belaylonghorn "github.com/belay-k8s/belay/volume/longhorn"
)

// migrating is a VM on Longhorn in the middle of its transfer, with the
// migration roles running.
type migrating struct {
	*vmFixture
	lh        *longhorn.Longhorn
	disks     []longhorn.Disk
	migration *kubevirt.Migration
	roles     *testbed.Client
}

func newMigrating(t *testing.T, claims ...string) *migrating {
	f := &migrating{vmFixture: newVMFixture(t, teardown.Options{})}
	var err error
	f.lh, err = longhorn.Start(f.World, longhorn.Options{})
	f.Must(err)
	for _, claim := range claims {
		disk, err := f.lh.CreateVolume(f.ctx, claim, longhorn.VolumeOptions{ReplicaNodes: f.Nodes[:1], Retain: true})
		f.Must(err)
		f.disks = append(f.disks, disk)
	}
	f.startVM(kubevirt.VMOptions{Claims: claims})

	f.roles = f.Client("tokens", "migration-owner", "migration-compute", "migration-storage")
	tokens, err := cancellation.NewManager(f.roles.Host(), cancellation.Options{Namespace: f.TokenNamespace})
	f.Must(err)
	roles, err := migration.New(f.roles.Host(), tokens, migration.Options{
		Namespace: f.Namespace, LonghornNamespace: f.LonghornNamespace, KubeVirtNamespace: f.TokenNamespace,
	})
	f.Must(err)
	f.run(tokens.Run)
	f.run(roles.Run)

	f.migration, err = f.vm.Migrate(f.ctx, kubevirt.MigrateOptions{HoldAt: kubevirt.Transfer})
	f.Must(err)
	f.Eventually("the token", func() error {
		_, err := tokens.Get(f.ctx, f.migration.UID)
		return err
	})
	return f
}

// settled returns the revision at which the token got its outcome.
func (f *migrating) settled() uint64 {
	return f.Await("the outcome", func(e testbed.Entry) bool {
		return e.Is(standin.Leases, cancellation.DefaultNamePrefix+string(f.migration.UID)) &&
			!slices.Contains(e.Object.GetFinalizers(), cancellation.Finalizer)
	}).Revision
}

func (f *migrating) assertLonghornIsClear() {
	for _, disk := range f.disks {
		state, err := f.lh.Read(f.ctx, disk.Handle)
		f.Must(err)
		if len(state.CSINodes()) > 0 || len(state.Engines) != 1 || len(state.Replicas) != 1 || len(f.Truth.Served(disk.Handle)) > 0 {
			f.t.Errorf("left in Longhorn: %v", state)
		}
	}
}

func TestAVMDeletedMidMigrationWhileEveryManagerIsDown(t *testing.T) {
	f := newMigrating(t, "root", "kept")
	launchers := f.vm.Pods()
	f.run(f.teardown.Run)
	f.Must(f.lh.StopManagers(f.ctx))
	f.Must(f.vm.Delete(f.ctx))
	f.remove(f.claimNamed("root"))

	// Kubernetes and KubeVirt get as far as they can without Longhorn.
	vmiGone := f.gone(vmis, "vm1")
	f.Eventually("all four detaches to fail", func() error {
		progress, err := f.step()
		if text := fmt.Sprint(progress.Blockers); err != nil || strings.Count(text, "DetachFailing") != 4 {
			return fmt.Errorf("%s, %w", text, err)
		}
		return nil
	})
	if blocker := f.untilBlocked(belaylonghorn.ReasonManagerDown, f.step); !strings.Contains(blocker.Message, "longhorn-manager on node "+f.Nodes[0]) {
		t.Errorf("the manager is not named: %v", blocker)
	}
	f.untilBlocked(teardown.ReasonTokenUnsettled, f.step)
	for _, disk := range f.disks {
		if state := f.lh.Cached(disk.Handle); len(state.CSINodes()) != 2 || !f.has(f.claimNamed(disk.Claim), f.hold) {
			t.Errorf("a ticket or a hold went while the managers were down: %v", state)
		}
	}

	f.Must(f.lh.StartManagers(f.ctx))
	vmGone := f.gone(vms, "vm1")
	f.assertLonghornIsClear()
	claimGone := f.gone(standin.Claims, "root")
	before := func(what string, earlier uint64, than string, later uint64) {
		if earlier >= later {
			t.Errorf("%s at revision %d, but %s at %d", what, earlier, than, later)
		}
	}
	ended := f.Await("the migration's end", func(e testbed.Entry) bool {
		return e.Is(vmims, f.migration.Name) && (e.Gone || !slices.Contains(e.Object.GetFinalizers(), kubevirt.FinalizerMigration))
	}).Revision
	before("the migration ended", ended, "the claim went", claimGone)
	before("the token settled", f.settled(), "the claim went", claimGone)
	before("the VMI went", vmiGone, "the claim went", claimGone)
	before("the claim went", claimGone, "the VM went", vmGone)
	for _, pod := range launchers {
		podGone := f.gone(standin.Pods, pod.Name)
		before("a launcher went", podGone, "the VMI went", vmiGone)
		for _, disk := range f.disks {
			detached := f.gone(standin.VolumeAttachments, longhorn.TicketID(disk.Handle, pod.Spec.NodeName))
			before("a launcher went", podGone, "its attachment went", detached)
			before("an attachment went", detached, "the claim went", claimGone)
		}
	}

	if token := f.token(f.migration.UID); len(launchers) != 2 || token.State != cancellation.Cancelled || token.Outcome != cancellation.Lost {
		t.Errorf("%d launchers, and the token: %+v", len(launchers), token)
	}
	if kept := f.claimNamed("kept"); f.has(kept, f.hold) || !f.has(kept, teardown.FinalizerClaim) {
		t.Error("the claim that nobody deleted should lose its hold, and nothing else")
	}
	f.gone(vmims, f.migration.Name)
	f.assertNothingForced()
	for _, w := range f.roles.Writes() {
		if grace := w.Options.GracePeriodSeconds; grace != nil || w.Resource == standin.VolumeAttachments {
			t.Errorf("the migration roles forced: %v", w)
		}
	}
}

// The source's ticket goes first, which can commit the volume to the dead node.
func TestAVMDeletedMidMigrationWhileItsTargetIsDead(t *testing.T) {
	f := newMigrating(t, "root")
	target := f.Nodes[1]
	f.Machine(target).PowerOff()
	f.MarkUnknown(target)
	f.Must(f.vm.Delete(f.ctx))
	f.remove(f.claimNamed("root"))
	f.run(f.teardown.Run)
	f.gone(standin.VolumeAttachments, longhorn.TicketID(f.disks[0].Handle, f.Nodes[0]))
	if blocker := f.untilBlocked(belay.ReasonFencingRequired, f.step); blocker.Object.Name != target || !f.has(f.claimNamed("root"), f.hold) {
		t.Errorf("the claim is not held, or the wrong node is named: %v", blocker)
	}

	f.Machine(target).PowerOn()
	f.gone(vms, "vm1")
	f.assertLonghornIsClear()
	if token := f.token(f.migration.UID); token.Outcome != cancellation.Lost {
		t.Errorf("the token: %+v", token)
	}
	f.assertNothingForced()
}

func TestQuiesceRollsAMigrationBackBeforeTheDeletion(t *testing.T) {
	f := newMigrating(t, "root")
	f.untilDone("the VM to be quiet", func() (belay.Progress, error) { return f.teardown.Quiesce(f.ctx, f.key) })
	f.Must(f.lh.RolledBack(f.ctx, f.disks[0].Handle, f.Nodes[0]))
	if token := f.token(f.migration.UID); token.Outcome != cancellation.Aborted || f.vm.RunsOn() != f.Nodes[0] {
		t.Errorf("the guest is on %q, and the token: %+v", f.vm.RunsOn(), token)
	}

	f.Must(f.vm.Delete(f.ctx))
	f.untilDone("the teardown", f.step)
	f.gone(vms, "vm1")
	f.assertLonghornIsClear()
}
