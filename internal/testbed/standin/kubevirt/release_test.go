package kubevirt_test

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestTheEnvironmentNamesARelease(t *testing.T) {
	t.Setenv("BELAY_VIRT_CONTROLLER", "")
	for name, want := range map[string]kubevirt.Release{"": kubevirt.V1_7, "1.8": kubevirt.V1_8, "v1.9.0": kubevirt.V1_9, "1": "", "1.6": ""} {
		t.Setenv("BELAY_KUBEVIRT", name)
		if got, err := kubevirt.DefaultRelease(); got != want || (err != nil) != (want == "") {
			t.Errorf("%q gave %q, %v; want %q", name, got, err, want)
		}
	}
}

func TestARealControllerNeedsItsRelease(t *testing.T) {
	testbed.Long(t)
	t.Setenv("BELAY_VIRT_CONTROLLER", filepath.Join(t.TempDir(), "missing"))
	world := testbed.NewCell(t, testbed.CellOptions{Nodes: -1}).World
	t.Setenv("BELAY_KUBEVIRT", "")
	if _, err := kubevirt.Start(world, kubevirt.Options{}); err == nil || !strings.Contains(err.Error(), "set BELAY_KUBEVIRT") {
		t.Errorf("with no release: %v", err)
	}
	t.Setenv("BELAY_KUBEVIRT", "1.9")
	if _, err := kubevirt.Start(world, kubevirt.Options{Release: kubevirt.V1_7}); !errors.Is(err, kubevirt.ErrOtherRelease) {
		t.Errorf("with another release: %v", err)
	}
}

func TestWhatTheControllerRecordsAlone(t *testing.T) {
	for release, want := range map[kubevirt.Release]struct {
		failed bool
		reason string
	}{kubevirt.V1_7: {}, kubevirt.V1_8: {failed: true}, kubevirt.V1_9: {true, "Target pod is down"}} {
		t.Run(string(release), func(t *testing.T) {
			f := start(t, kubevirt.Options{Release: release})
			vm := f.create(kubevirt.VMOptions{RunStrategy: kubevirt.Once})
			m := f.migrate(vm, kubevirt.BeforeReport)
			restore := f.kv.SilenceHandler(f.Nodes[0])
			f.Machine(f.Nodes[1]).CutOff()
			f.Must(f.Kube.CoreV1().Pods(f.Namespace).Delete(f.ctx, m.TargetPod().Name, *metav1.NewDeleteOptions(0)))
			f.Until("KubeVirt to let go of the migration", func() bool { return m.Phase() == kubevirt.Failed && len(m.Object().Finalizers) == 0 })
			if state := m.State(); state.Failed != want.failed || state.Completed != want.failed || state.FailureReason != want.reason {
				t.Errorf("state = %+v", state)
			}
			f.kv.Skip(45 * time.Second)
			f.Until("the source's launcher to exit", func() bool { return vm.Launcher().Status.Phase == corev1.PodSucceeded })
			if want.failed {
				restore()
				f.Until("the source's handler to miss its domain", func() bool { return vm.VMI().Final() })
			}
			f.runsOn(vm, f.Nodes[1])
		})
	}
}

func TestAnInterruptedMigrationWaitsForTheRecoveryJob(t *testing.T) {
	f := start(t, kubevirt.Options{})
	claim := func(name string) string { return f.CreateClaim(testbed.Claim{Name: name}).Name }
	own := claim("next")
	vm := f.create(kubevirt.VMOptions{StateClaim: claim("tpm"), NextStateClaim: func(context.Context) (string, error) { return own, nil }})
	m := f.migrate(vm, kubevirt.BeforePorts)
	// Only the source's node can mount the claim.
	for _, node := range f.Nodes[1:] {
		_, err := f.Kube.CoreV1().Nodes().Patch(f.ctx, node, types.MergePatchType, []byte(`{"spec":{"unschedulable":true}}`), metav1.PatchOptions{})
		f.Must(err)
	}
	isRecovery := func(pod *corev1.Pod) bool { return strings.HasPrefix(pod.Name, kubevirt.RecoveryPrefix) }
	release := f.Hold(standin.PodStart, isRecovery)
	f.Truth.Exit(m.TargetPod().UID, 1)
	f.Await("the Job's pod", func(e testbed.Entry) bool { pod, ok := e.Object.(*corev1.Pod); return ok && isRecovery(pod) })
	if m.Phase() != kubevirt.PreparingTarget {
		t.Errorf("the migration is %s before the Job has run", m.Phase())
	}
	release()
	f.Must(m.AwaitPhase(f.ctx, kubevirt.Failed))
	f.Await("the target's claim to be deleted", func(e testbed.Entry) bool { return e.Is(standin.Claims, own) && e.Deleting() })
	f.runsOn(vm, f.Nodes[0])
}
