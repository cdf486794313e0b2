package kubevirt_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt"}}) }

type fixture struct {
	*testbed.Cell
	t   *testing.T
	ctx context.Context
	kv  *kubevirt.KubeVirt
}

func start(t *testing.T, opts kubevirt.Options) *fixture {
	t.Parallel()
	testbed.Long(t)
	cell := testbed.NewCell(t, testbed.CellOptions{})
	kv, err := kubevirt.Start(cell.World, opts)
	cell.Must(err)
	return &fixture{Cell: cell, t: t, ctx: t.Context(), kv: kv}
}

func (f *fixture) claims(name string) []string {
	return []string{f.CreateClaim(testbed.Claim{Name: name, Shared: true}).Name}
}

func (f *fixture) create(opts kubevirt.VMOptions) *kubevirt.VM {
	f.t.Helper()
	vm, err := f.kv.CreateVM(f.ctx, opts)
	f.Must(err)
	return vm
}

func (f *fixture) migrate(vm *kubevirt.VM, holdAt kubevirt.Point) *kubevirt.Migration {
	f.t.Helper()
	m, err := vm.Migrate(f.ctx, kubevirt.MigrateOptions{To: f.Nodes[1], HoldAt: holdAt})
	f.Must(err)
	return m
}

func (f *fixture) runsOn(vm *kubevirt.VM, node string) {
	f.t.Helper()
	if vm.RunsOn() != node {
		f.t.Fatalf("want the guest on %q: %s", node, vm)
	}
}

func (f *fixture) awaitReplacement(vm *kubevirt.VM, old types.UID) {
	f.t.Helper()
	f.Until("a new VMI", func() bool { vmi := vm.VMI(); return vmi != nil && vmi.UID != old })
	f.Must(vm.AwaitRunning(f.ctx, ""))
}

func TestEveryPointHoldsAndReleases(t *testing.T) {
	f := start(t, kubevirt.Options{})
	vm := f.create(kubevirt.VMOptions{
		Claims: f.claims("root"), DataVolumes: f.claims("data"), Hotplug: f.claims("usb"), StateClaim: f.claims("tpm")[0],
	})
	points := []kubevirt.Point{
		kubevirt.Queued, kubevirt.TargetUnschedulable, kubevirt.TargetPending, kubevirt.HotplugPending, kubevirt.BeforeHandoff,
		kubevirt.BeforePorts, kubevirt.BeforeTransfer, kubevirt.Transfer, kubevirt.BeforeReport,
	}
	var releases []func()
	for _, point := range points {
		releases = append(releases, vm.Hold(point))
	}
	m := f.migrate(vm, "")
	for i, point := range points {
		f.Must(m.Await(f.ctx, point))
		if point == kubevirt.BeforeReport {
			f.runsOn(vm, f.Nodes[1])
		} else {
			f.runsOn(vm, f.Nodes[0])
		}
		if node := vm.VMI().Status.NodeName; node != f.Nodes[0] {
			t.Fatalf("at %s the VMI names %s", point, node)
		}
		releases[i]()
	}
	f.Must(m.AwaitPhase(f.ctx, kubevirt.Succeeded))
	if guest, _ := vm.Guest(); len(guest.Volumes) != 4 {
		t.Errorf("the guest has disks %v, want four", guest.Volumes)
	}
	f.Until("the source's hotplug pod to go", func() bool {
		return !slices.ContainsFunc(vm.Pods(), func(pod *corev1.Pod) bool {
			return strings.HasPrefix(pod.Name, "hp-volume-") && pod.Spec.NodeName == f.Nodes[0]
		})
	})
}

func TestTheGuestDiesWithTheSideThatHoldsIt(t *testing.T) {
	target := func(_ *kubevirt.VM, m *kubevirt.Migration) *corev1.Pod { return m.TargetPod() }
	source := func(vm *kubevirt.VM, _ *kubevirt.Migration) *corev1.Pod { return vm.Launcher() }
	for name, c := range map[string]struct {
		point  kubevirt.Point
		victim func(*kubevirt.VM, *kubevirt.Migration) *corev1.Pod
	}{
		"the target after the switch": {kubevirt.BeforeReport, target},
		"the target in post-copy":     {kubevirt.Transfer, target},
		"the source in post-copy":     {kubevirt.Transfer, source},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, kubevirt.Options{})
			vm := f.create(kubevirt.VMOptions{RunStrategy: kubevirt.Manual})
			m := f.migrate(vm, c.point)
			if c.point == kubevirt.Transfer {
				f.Must(m.PostCopy(f.ctx))
			}
			f.runsOn(vm, f.Nodes[1])
			f.Must(f.Kube.CoreV1().Pods(f.Namespace).Delete(f.ctx, c.victim(vm, m).Name, metav1.DeleteOptions{}))
			// The controller fails a VMI whose pod has gone, even before the guest has died.
			f.Until("the VMI and its guest to end", func() bool { return vm.VMI().Final() && vm.RunsOn() == "" })
		})
	}
}

func TestFailuresOfItsOwn(t *testing.T) {
	t.Run("a broken transfer, with a state claim for each side", func(t *testing.T) {
		f := start(t, kubevirt.Options{})
		own := f.claims("next")[0]
		vm := f.create(kubevirt.VMOptions{StateClaim: f.claims("tpm")[0], NextStateClaim: func(context.Context) (string, error) { return own, nil }})
		m := f.migrate(vm, kubevirt.Transfer)
		m.Fail()
		f.Must(m.AwaitPhase(f.ctx, kubevirt.Failed))
		if state := m.State(); !state.Failed || state.AbortStatus != "" || state.TargetStateClaim != own {
			t.Errorf("state = %+v", state)
		}
		f.Await("the target's claim to be deleted", func(e testbed.Entry) bool { return e.Is(standin.Claims, own) && e.Deleting() })
		f.runsOn(vm, f.Nodes[0])
	})
	timesOut := func(f *fixture, m *kubevirt.Migration, reason string, least, most time.Duration) {
		f.Until("the migration to fail", func() bool { f.kv.Skip(100 * time.Second); return m.Phase() == kubevirt.Failed })
		state := m.State()
		if took := state.End.Sub(state.Start.Time); state.AbortRequested || state.AbortStatus != kubevirt.Succeeded ||
			state.FailureReason != reason || took < least || took > most {
			f.t.Errorf("it took %s; state = %+v", took, state)
		}
	}
	t.Run("the completion timeout", func(t *testing.T) {
		f := start(t, kubevirt.Options{})
		m := f.migrate(f.create(kubevirt.VMOptions{Memory: "8Gi"}), kubevirt.Transfer)
		timesOut(f, m, "Live migration is not completed after 1350 seconds and has been aborted", 1351*time.Second, 1351*time.Second)
	})
	t.Run("the progress timeout", func(t *testing.T) {
		f := start(t, kubevirt.Options{})
		m := f.migrate(f.create(kubevirt.VMOptions{Memory: "1Ti"}), kubevirt.Transfer)
		f.kv.SilenceHandler(f.Nodes[1])
		timesOut(f, m, "Live migration stuck for 151 seconds and has been aborted", 151*time.Second, 24*time.Hour)
	})
	t.Run("the completion timeout with post-copy allowed", func(t *testing.T) {
		f := start(t, kubevirt.Options{Migrations: kubevirt.Configuration{AllowPostCopy: ptr.To(true)}})
		m := f.migrate(f.create(kubevirt.VMOptions{}), kubevirt.Transfer)
		f.kv.Skip(300 * time.Second)
		f.Until("post-copy", func() bool { return m.State().Mode == "PostCopy" })
		m.Release()
		f.Must(m.AwaitPhase(f.ctx, kubevirt.Succeeded))
	})
	t.Run("a crash", func(t *testing.T) {
		f := start(t, kubevirt.Options{})
		vm := f.create(kubevirt.VMOptions{RunStrategy: kubevirt.RerunOnFailure})
		old := vm.VMI().UID
		vm.Crash()
		f.awaitReplacement(vm, old)
	})
}

func TestFailedEvacuationsBackOff(t *testing.T) {
	f := start(t, kubevirt.Options{})
	vm := f.create(kubevirt.VMOptions{})
	release := vm.Hold(kubevirt.Transfer)
	f.Must(vm.Evict(f.ctx))
	first, err := vm.AwaitMigration(f.ctx)
	f.Must(err)
	first.Fail()
	second, err := vm.AwaitMigration(f.ctx, first)
	f.Must(err)
	f.Must(second.Await(f.ctx, kubevirt.Queued))
	failed := first.Object().Status.Transitions
	if second.TargetPod() != nil && time.Since(failed[len(failed)-1].Time.Time) < 20*time.Second {
		t.Fatalf("no back-off: %s", vm)
	}
	release()
	f.kv.Skip(20 * time.Second)
	f.Must(second.AwaitPhase(f.ctx, kubevirt.Succeeded))
}

func TestReleaseOnePointOne(t *testing.T) {
	f := start(t, kubevirt.Options{Release: kubevirt.V1_1})
	vm := f.create(kubevirt.VMOptions{})
	old := vm.VMI().UID
	m := f.migrate(vm, "")
	f.Must(vm.AwaitRunning(f.ctx, f.Nodes[1]))
	f.Must(m.AwaitPhase(f.ctx, kubevirt.Succeeded))
	completed := f.Await("completed", func(e testbed.Entry) bool {
		return slices.Contains(e.Changes(), "status.migrationState.completed=true")
	})
	moved := f.Await("the move", func(e testbed.Entry) bool { return slices.Contains(e.Changes(), "status.nodeName="+f.Nodes[1]) })
	if completed.Revision >= moved.Revision {
		t.Error("completed did not precede the change of node")
	}

	f.Machine(f.Nodes[1]).PowerOff()
	f.Must(f.Kube.CoreV1().Pods(f.Namespace).Delete(f.ctx, vm.Launcher().Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64)}))
	f.Until("the VMI to miss its pod", func() bool { return vm.VMI().Status.Conditions[0].Reason == "PodNotExists" })
	if phase := vm.VMI().Status.Phase; phase != kubevirt.Running {
		t.Fatalf("the VMI is %s before the heartbeat is stale", phase)
	}
	backdate := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, kubevirt.AnnotationHeartbeat, time.Now().Add(-time.Hour).Format(time.RFC3339))
	_, err := f.Kube.CoreV1().Nodes().Patch(f.ctx, f.Nodes[1], types.MergePatchType, backdate, metav1.PatchOptions{})
	f.Must(err)
	f.awaitReplacement(vm, old)
}

func TestAMigrationOutlivesItsVMI(t *testing.T) {
	f := start(t, kubevirt.Options{})
	vm := f.create(kubevirt.VMOptions{Claims: f.claims("root")})
	m := f.migrate(vm, kubevirt.Transfer)
	release := vm.Hold(kubevirt.Unattended)
	f.Must(vm.Delete(f.ctx))
	f.AwaitGone(kubevirt.VMs, f.Namespace, vm.Name)
	release()
	f.Until("the migration's deletion", func() bool { return m.Object().DeletionTimestamp != nil })
	if object := m.Object(); object.Final() || !slices.Contains(object.Finalizers, kubevirt.FinalizerMigration) {
		t.Errorf("the migration is not stuck: %+v", object)
	}

	f.kv.SetWebhooksDown(true)
	strip := func() error {
		_, err := f.Dynamic.Resource(kubevirt.VMIMs).Namespace(f.Namespace).Patch(f.ctx, m.Name, types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
		return err
	}
	if err := strip(); err == nil || !strings.Contains(err.Error(), "failed calling webhook") {
		t.Errorf("with virt-api down: %v", err)
	}
	f.kv.SetWebhooksDown(false)
	f.Must(strip())
	f.Must(m.AwaitGone(f.ctx))
}

func TestAStoppedControllerResumes(t *testing.T) {
	f := start(t, kubevirt.Options{})
	vm := f.create(kubevirt.VMOptions{})
	m := f.migrate(vm, kubevirt.Transfer)
	resume := f.kv.StopController()
	m.Release()
	f.Until("the handlers to finish", func() bool { return m.State().Completed })
	if phase := m.Phase(); phase != kubevirt.Running {
		t.Errorf("a stopped controller moved the migration to %s", phase)
	}
	resume()
	f.Must(m.AwaitPhase(f.ctx, kubevirt.Succeeded))
}

func TestAVMGoesThoughItsVMIWasOrphanedFirst(t *testing.T) {
	f := start(t, kubevirt.Options{})
	vm := f.create(kubevirt.VMOptions{})
	resume := f.kv.StopController()
	orphan := metav1.DeleteOptions{PropagationPolicy: ptr.To(metav1.DeletePropagationOrphan)}
	f.Must(f.Dynamic.Resource(kubevirt.VMs).Namespace(vm.Namespace).Delete(f.ctx, vm.Name, orphan))
	f.Until("the VMI to lose its owner", func() bool { return len(vm.VMI().OwnerReferences) == 0 })
	resume()
	f.AwaitGone(kubevirt.VMs, vm.Namespace, vm.Name)
	f.runsOn(vm, f.Nodes[0])
}

func TestManyVMs(t *testing.T) {
	f := start(t, kubevirt.Options{Migrations: kubevirt.Configuration{ParallelPerCluster: 20, ParallelPerNode: 20}})
	var group errgroup.Group
	group.SetLimit(20)
	for i := range 100 {
		group.Go(func() error {
			vm, err := f.kv.CreateVM(f.ctx, kubevirt.VMOptions{Name: fmt.Sprint("vm", i)})
			if err == nil {
				_, err = vm.Migrate(f.ctx, kubevirt.MigrateOptions{To: f.Nodes[1]})
			}
			if err != nil {
				return err
			}
			return vm.AwaitRunning(f.ctx, f.Nodes[1])
		})
	}
	f.Must(group.Wait())
}
