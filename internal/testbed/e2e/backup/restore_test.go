package backup_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// restoreRig has KubeVirt, and a backup "saved" of vm1 as it was with that run
// strategy. vm1 has been halted since.
func restoreRig(t *testing.T, runStrategy string) *rig {
	r := emptyRig(t, 1).withVM(runStrategy, "root")
	r.finished("saved")
	r.patch(kubevirt.VMs, "vm1", `{"spec": {"runStrategy": "Halted"}}`)
	_, err := kubevirt.Start(r.World, kubevirt.Options{Heartbeat: time.Minute})
	r.Must(err)
	return r
}

// restore replaces vm1, or makes any other VM.
func (r *rig) restore(name, saved, vm string) operation {
	return r.operation(backups.Restores, name, func(ctx context.Context, name, source string) (types.UID, error) {
		return r.harvester.Restore(ctx, name, saved, vm, vm != source)
	})
}

func (r *rig) awaitObject(resource schema.GroupVersionResource, name string) {
	r.t.Helper()
	r.Until(resource.Resource+" "+name, func() bool { return r.get(resource, name) != nil })
}

func (o operation) assertCommitted(why string) {
	o.t.Helper()
	var committed *cancellation.CommittedError
	if _, err := o.abort(); !errors.As(err, &committed) || !strings.Contains(err.Error(), why) {
		o.t.Fatalf("the abort gave %v, want a refusal because %s", err, why)
	}
	o.annotate(cancellation.AnnotationAbort, "please")
	if blocker := o.stepUntilBlocked(backup.ReasonCommitted); !strings.Contains(blocker.Message, why) {
		o.t.Errorf("the blocker is %s", blocker)
	}
}

var mayDelete = backup.Options{DeleteRestoredVM: true}

func TestARestoreIsAbortedUntilItsVMBoots(t *testing.T) {
	t.Parallel()
	r := restoreRig(t, kubevirt.Always).withBelay(mayDelete)

	t.Log("while its disks are being restored")
	provision := r.harvester.Hold(backups.Provision)
	o := r.restore("early", "saved", "vm2")
	r.awaitObject(kubevirt.VMIs, "vm2")
	o.must(o.abort())
	o.stepUntil(cancellation.Aborted, cancellation.CauseRequested)

	t.Log("just as Harvester makes its VM")
	resume := r.harvester.Pause()
	o = r.restore("raced", "saved", "vm3")
	r.harvester.Before(backups.CreateVM, func() { o.must(o.abort()) })
	r.Until("the VM", func() bool { r.quiesce(); return r.get(kubevirt.VMs, "vm3") != nil })
	r.AwaitGone(backups.Restores, r.Namespace, "raced")
	resume()
	o.stepUntil(cancellation.Aborted, cancellation.CauseRequested)

	t.Log("while its launcher starts")
	provision()
	start := r.Hold(standin.PodStart, func(*corev1.Pod) bool { return true })
	reclaim := r.harvester.Hold(backups.Reclaim)
	o = r.restore("late", "saved", "vm4")
	r.Await("a scheduled launcher", func(e testbed.Entry) bool {
		pod, ok := e.Object.(*corev1.Pod)
		return ok && strings.Contains(pod.Name, "vm4") && pod.Spec.NodeName != ""
	})
	// A late status would fail the restore's deletion, and Harvester would make the VM again.
	r.awaitBound("restore-saved-" + string(o.uid) + "-root")
	r.quiesce()
	o.must(o.abort())
	r.Until("only its volume to be left", func() bool {
		return o.stepUntilBlocked(backup.ReasonDiskRemains).Object.Kind == "PersistentVolume"
	})
	reclaim()
	o.stepUntil(cancellation.Aborted, cancellation.CauseRequested)

	t.Log("but not once it has booted")
	start()
	finish := r.harvester.Hold(backups.FinishRestore)
	o = r.restore("booted", "saved", "vm5")
	r.awaitObject(kubevirt.VMs, "vm5")
	r.Until("the VM to be ready", func() bool { return statusFlag(r.get(kubevirt.VMs, "vm5"), "ready") })
	o.assertCommitted("has booted")
	finish()
	o.stepUntil(cancellation.Completed, "")
	if !statusFlag(r.get(backups.Backups, "saved"), "readyToUse") {
		t.Error("the backup did not survive its restores")
	}
}

func TestNoVMIsDeletedUnlessThatIsTurnedOn(t *testing.T) {
	t.Parallel()
	r := restoreRig(t, kubevirt.Halted).withBelay(backup.Options{})
	r.run()
	provision := r.harvester.Hold(backups.Provision)
	byHand, goesOn := r.restore("by-hand", "saved", "vm2"), r.restore("goes-on", "saved", "vm3")
	for _, o := range []operation{byHand, goesOn} {
		o.annotate(cancellation.AnnotationAbort, "please")
		o.awaitBlocker(backup.ReasonVMDeletionOff)
	}

	// The blocker's remedy.
	r.quiesce()
	resume := r.harvester.Pause()
	r.remove(kubevirt.VMs, "vm2")
	r.Until("the restore's deletion", func() bool { return byHand.object().GetDeletionTimestamp() != nil })
	resume()
	byHand.awaitOutcome(cancellation.Aborted, cancellation.CauseAnnotation)

	provision()
	if token := goesOn.awaitOutcome(cancellation.Completed, cancellation.CauseAnnotation); !strings.Contains(token.Note, "too late") {
		t.Errorf("the note is %q", token.Note)
	}
	r.assertNoDeletion()
}

func TestARestoreThatReplacesAVMIsRefused(t *testing.T) {
	t.Parallel()
	r := restoreRig(t, kubevirt.Always).withBelay(backup.Options{DeleteRestoredVM: true, Timeout: time.Millisecond})
	provision := r.harvester.Hold(backups.Provision)
	o := r.restore("replace", "saved", "vm1")
	o.assertCommitted("replaces a VM")
	provision()
	o.stepUntil(cancellation.Completed, "")
	if _, err := o.abort(); !errors.Is(err, cancellation.ErrNothingToAbort) {
		t.Errorf("aborting a finished restore: %v", err)
	}
	r.assertNoDeletion()
}
