package volume_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/finalizer/teardown"
	belaylonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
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
	f := vmOnLonghorn(newFixture(t, twoNodes), claims...)
	f.untilDone("the holds", f.step)
	f.migrate()
	return f
}

// vmOnLonghorn stops short of holding the VM and of migrating it.
func vmOnLonghorn(base *fixture, claims ...string) *migrating {
	f := &migrating{vmFixture: withKubeVirt(base, teardown.Options{})}
	var err error
	f.lh, err = longhorn.Start(f.World, longhorn.Options{})
	f.Must(err)
	for _, claim := range claims {
		disk, err := f.lh.CreateVolume(f.ctx, claim, longhorn.VolumeOptions{ReplicaNodes: f.Nodes[:1], Retain: true})
		f.Must(err)
		f.disks = append(f.disks, disk)
	}
	f.createVM(kubevirt.VMOptions{Claims: claims})
	return f
}

func (f *migrating) migrate() {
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
}

// settled returns the revision at which the token got its outcome.
func (f *migrating) settled() uint64 {
	return f.Await("the outcome", func(e testbed.Entry) bool {
		return e.Is(standin.Leases, "harvester-cancellation-"+string(f.migration.UID)) &&
			!slices.Contains(e.Object.GetFinalizers(), "cancellation.harvesterhci.io/unsettled")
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

func (f *migrating) detached(disk longhorn.Disk, node string) uint64 {
	return f.gone(standin.VolumeAttachments, longhorn.TicketID(disk.Handle, node))
}

// released returns the revision at which the claim first lost its hold.
func (f *migrating) released(claim string) uint64 {
	return f.Await("the release of "+claim, func(e testbed.Entry) bool {
		return e.Is(standin.Claims, claim) && (e.Gone || e.Old != nil && slices.Contains(e.Old.GetFinalizers(), f.hold) && !slices.Contains(e.Object.GetFinalizers(), f.hold))
	}).Revision
}

// assertTornDown waits for the VM to go, and checks the order and what is left.
// The claim "root" was deleted, and "kept" was not.
func (f *migrating) assertTornDown(launchers []*corev1.Pod) {
	vmGone := f.gone(vms, "vm1")
	f.assertLonghornIsClear()
	ended := f.Await("the migration's end", func(e testbed.Entry) bool {
		return e.Is(vmims, f.migration.Name) && (e.Gone || e.Old != nil && slices.Contains(e.Old.GetFinalizers(), kubevirt.FinalizerMigration) &&
			!slices.Contains(e.Object.GetFinalizers(), kubevirt.FinalizerMigration))
	}).Revision
	vmiGone, released := f.gone(vmis, "vm1"), min(f.released("root"), f.released("kept"))
	f.assertBefore("the migration ended", ended, "a claim was released", released)
	f.assertBefore("the token settled", f.settled(), "a claim was released", released)
	f.assertBefore("the VMI went", vmiGone, "a claim was released", released)
	f.assertBefore("the claim went", f.gone(standin.Claims, "root"), "the VM went", vmGone)
	for _, pod := range launchers {
		f.assertBefore("a launcher went", f.gone(standin.Pods, pod.Name), "the VMI went", vmiGone)
		for _, disk := range f.disks {
			f.assertBefore("an attachment went", f.detached(disk, pod.Spec.NodeName), "a claim was released", released)
		}
	}

	if token := f.token(f.migration.UID); len(launchers) != 2 || token.State != cancellation.Cancelled || token.Outcome != cancellation.Lost {
		f.t.Errorf("%d launchers, and the token: %+v", len(launchers), token)
	}
	kept := f.claimNamed("kept")
	f.Until("the claim that nobody deleted to lose its hold", func() bool { return !f.has(kept, f.hold) })
	if !f.has(kept, teardown.FinalizerClaim) {
		f.t.Error("the claim that nobody deleted lost its protection")
	}
	f.gone(vmims, f.migration.Name)
	f.assertNothingForced()
}

func TestAVMDeletedMidMigrationWhileEveryManagerIsDown(t *testing.T) {
	testbed.Long(t)
	f := newMigrating(t, "root", "kept")
	launchers := f.vm.Pods()
	f.run(f.teardown.Run)
	f.Must(f.lh.StopManagers(f.ctx))
	f.Must(f.vm.Delete(f.ctx))
	f.remove(f.claimNamed("root"))

	// Kubernetes and KubeVirt get as far as they can without Longhorn.
	f.gone(vmis, "vm1")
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
	f.assertTornDown(launchers)
	for _, pod := range launchers {
		for _, disk := range f.disks {
			f.assertBefore("a launcher went", f.gone(standin.Pods, pod.Name), "its attachment went", f.detached(disk, pod.Spec.NodeName))
		}
	}
	for _, w := range f.roles.Writes() {
		if grace := w.Options.GracePeriodSeconds; grace != nil || w.Resource == standin.VolumeAttachments {
			t.Errorf("the migration roles forced: %v", w)
		}
	}
}

// The source's ticket goes first, which can commit the volume to the dead node.
func TestAVMDeletedMidMigrationWhileItsTargetIsDead(t *testing.T) {
	testbed.Long(t)
	f := newMigrating(t, "root")
	target := f.Nodes[1]
	f.Machine(target).PowerOff()
	f.MarkUnknown(target)
	f.Must(f.vm.Delete(f.ctx))
	f.remove(f.claimNamed("root"))
	f.run(f.teardown.Run)
	f.detached(f.disks[0], f.Nodes[0])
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
	testbed.Long(t)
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
