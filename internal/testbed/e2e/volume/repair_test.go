package volume_test

import (
	"context"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	belaylonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func (f *storage) repairer() *belaylonghorn.Repairer {
	repairer, err := belaylonghorn.NewRepairer(f.host, f.backend(), belaylonghorn.RepairOptions{Evidence: f.evidence(f.host)})
	f.Must(err)
	return repairer
}

func (f *storage) repair(run func(context.Context, types.NamespacedName) (belay.Progress, error)) step {
	return func() (belay.Progress, error) { return run(f.ctx, f.key) }
}

func (f *storage) keepOnly(node string) step {
	repairer := f.repairer()
	return func() (belay.Progress, error) { return repairer.KeepOnly(f.ctx, f.key, node) }
}

func TestF6OneSideOfAStalledMigrationIsKept(t *testing.T) {
	t.Parallel()
	stalled := func(t *testing.T) *storage {
		f := onLonghorn(t)
		f.RunPod(f.pod(f.source))
		f.RunPod(f.pod(f.target))
		f.Must(f.lh.CrashSourceMidMigration(f.ctx, f.handle))
		f.untilSeen(belaylonghorn.ReasonMigrationStalled)
		f.untilBlocked(belaylonghorn.ReasonRepairRefused, f.keepOnly("elsewhere"))
		for _, node := range f.Nodes {
			f.untilBlocked(belay.ReasonPodRunning, f.keepOnly(node))
		}
		f.assertWrites()
		return f
	}
	t.Run("the source, with the target's ticket orphaned", func(t *testing.T) {
		f := stalled(t)
		f.orphan(f.target)
		f.untilBlocked(belaylonghorn.ReasonRepairRefused, f.keepOnly(f.target))
		f.untilDone("the repair", f.keepOnly(f.source))
		f.Must(f.lh.RolledBack(f.ctx, f.handle, f.source))
		if f.ticketPatches() == 0 {
			t.Errorf("writes: %v", f.client.Writes())
		}
	})
	t.Run("the target, which takes clearing the field", func(t *testing.T) {
		f := stalled(t)
		f.deletePod(f.source)
		f.untilDone("the repair", f.keepOnly(f.target))
		f.Must(f.lh.RolledBack(f.ctx, f.handle, f.target))
		f.assertWrites("patch volumes.longhorn.io")
	})
}

func TestF7ALeftoverFieldIsBlankedOnlyOnAnUnusedVolume(t *testing.T) {
	f := onLonghorn(t)
	f.Must(f.lh.InterruptEngineSwitch(f.ctx, f.handle, f.target))
	f.untilSeen(belaylonghorn.ReasonMigrationLeftover)
	f.untilBlocked(belaylonghorn.ReasonMigrationLeftover, f.sweep(f.eager()))
	repair := f.repair(f.repairer().ClearMigration)

	f.Must(f.lh.AddTicket(f.ctx, f.handle, longhorn.NewTicket("backup", longhorn.TicketBackup, f.source, false)))
	f.untilBlocked(belaylonghorn.ReasonRepairRefused, repair)
	waiting := f.NewPod("waiting", "", f.key.Name)
	waiting.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.com/later"}}
	f.createPod(waiting)
	f.Must(f.lh.RemoveTicket(f.ctx, f.handle, "backup"))
	if blocker := f.untilBlocked(belaylonghorn.ReasonRepairRefused, repair); !strings.Contains(blocker.Message, "waiting uses the volume") {
		t.Errorf("the pod is not named: %v", blocker)
	}
	f.assertWrites()

	f.forcePod(waiting.Name)
	f.untilDone("the repair", repair)
	f.assertWrites("patch volumes.longhorn.io/status")
	f.runGuest(f.source)
	f.untilDone("a clean inspection", f.inspect)
}

func TestF8TheExtraEngineGoesUnlessItsNodeMayUseIt(t *testing.T) {
	f := onLonghorn(t)
	f.runGuest(f.source)
	extra, err := f.lh.AddSecondActiveEngine(f.ctx, f.handle, f.target)
	f.Must(err)
	if blocker := f.untilSeen(belaylonghorn.ReasonTwoActiveEngines); blocker.Object.Name != extra {
		t.Errorf("the wrong engine is named: %v", blocker)
	}
	repair := f.repair(f.repairer().RemoveExtraEngine)

	// A pod alone is reason enough: Longhorn's own objects may be wrong about it.
	f.Attacher.SetStopped(true)
	f.createPod(f.pod(f.target))
	f.untilBlocked(belaylonghorn.ReasonRepairRefused, repair)
	f.assertWrites()

	// Kubernetes would wait two minutes for that attach before it detached.
	f.Await("the attach to start", func(e testbed.Entry) bool { return e.Is(standin.VolumeAttachments, f.attachmentName(f.target)) })
	f.deletePod(f.target)
	f.untilDone("the repair", func() (belay.Progress, error) {
		_ = f.Kube.StorageV1().VolumeAttachments().Delete(f.ctx, f.attachmentName(f.target), metav1.DeleteOptions{})
		return repair()
	})
	f.assertWrites("delete engines.longhorn.io")
	f.Must(f.lh.AwaitRolledBack(f.ctx, f.handle, f.source))
}
