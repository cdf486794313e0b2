package storage_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/cancellation/storage"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/disks"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

var storageMigration = kind{"storage-migration", kubevirt.VMs, "VirtualMachine", "storage-migration"}

const patchVM = "patch virtualmachines"

// vmRig has a running VM, whose disk is the claim "old", and a claim "new" to move it to. With
// a second disk, a real virt-controller sometimes loses a race and never names the destination.
type vmRig struct {
	*rig
	kv       *kubevirt.KubeVirt
	vm       *kubevirt.VM
	old, new testbed.Claim
}

func newVMRig(t *testing.T, hotplug bool) *vmRig {
	r := &vmRig{rig: newRig(t, storageMigration, "vm1", 2)}
	var err error
	r.kv, err = kubevirt.Start(r.World, kubevirt.Options{VolumeUpdates: true, Heartbeat: time.Minute})
	r.Must(err)
	r.old, r.new = r.CreateClaim(testbed.Claim{Name: "old", Shared: true}), r.CreateClaim(testbed.Claim{Name: "new", Shared: true})
	opts := kubevirt.VMOptions{Claims: []string{"old"}}
	if hotplug {
		opts = kubevirt.VMOptions{Hotplug: []string{"old"}}
	}
	r.vm, err = r.kv.CreateVM(r.ctx, opts)
	r.Must(err)
	r.check = r.checkDisks
	// At no moment may a guest that has moved have a VM that would start from the source.
	r.Truth.OnChange(r.checkNotStale)
	_, err = r.Watch(kubevirt.VMs, func(standin.Event) { r.checkNotStale() })
	r.Must(err)
	return r
}

func (r *vmRig) has(claim testbed.Claim) bool {
	guest, _ := r.vm.Guest()
	return slices.Contains(guest.Volumes, claim.Handle)
}

func (r *vmRig) names(claim string) bool {
	return strings.Contains(field(r.get(kubevirt.VMs, r.Namespace, r.name), "spec", "template", "spec", "volumes"), "claimName:"+claim)
}

func (r *vmRig) checkNotStale() {
	if r.has(r.new) && slices.Contains(r.vm.Claims(), "old") && r.ctx.Err() == nil {
		r.t.Error("the guest has the new disk, and its VM names the old one")
	}
}

func (r *vmRig) checkDisks(outcome cancellation.Outcome) error {
	kept := r.old
	if outcome == cancellation.Completed {
		kept = r.new
	}
	vmi := r.get(kubevirt.VMIs, r.Namespace, r.name)
	switch {
	case !r.has(kept) || !r.names(kept.Name) || !strings.Contains(field(vmi, "spec", "volumes"), "claimName:"+kept.Name):
		return fmt.Errorf("the guest, its VMI and its VM do not all have claim %s: %s", kept.Name, r.vm)
	case field(vmi, "status", "migratedVolumes") != "":
		return errors.New("KubeVirt still migrates the volumes")
	case r.held() || strings.Contains(field(vmi, "metadata", "annotations"), "Abortion"):
		return errors.New("the hold or the pause remains")
	case r.get(standin.Claims, r.Namespace, "old").GetDeletionTimestamp() != nil || r.get(standin.Claims, r.Namespace, "new").GetDeletionTimestamp() != nil:
		return errors.New("a claim is being deleted")
	}
	return nil
}

func (r *vmRig) holdName() string { return "belay-hold-" + string(r.vm.VMI().UID) }

func (r *vmRig) held() bool { return r.get(kubevirt.VMIMs, r.Namespace, r.holdName()) != nil }

// moveTo asks in KubeVirt's form.
func (r *vmRig) moveTo(claim string) {
	r.t.Helper()
	r.patch(kubevirt.VMs, r.Namespace, r.name, `[{"op": "add", "path": "/spec/updateVolumesStrategy", "value": "Migration"},
		{"op": "replace", "path": "/spec/template/spec/volumes/0/persistentVolumeClaim/claimName", "value": %q}]`, claim)
}

func (r *vmRig) moveAsHarvester() {
	r.t.Helper()
	r.patch(kubevirt.VMs, r.Namespace, r.name, `{"metadata": {"annotations": {%q: %q}}}`, disks.AnnotationClaims,
		`[{"metadata":{"name":"old"},"spec":{"volumeMode":"Block"},"targetVolume":"new"}]`)
}

// reach returns the live migration of a storage migration that start begins, held at a point.
func (r *vmRig) reach(point kubevirt.Point, start func()) (_ *kubevirt.Migration, release func()) {
	r.t.Helper()
	release = r.vm.Hold(point)
	start()
	m, err := r.vm.AwaitMigration(r.ctx)
	r.Must(err)
	r.Must(m.Await(r.ctx, point))
	return m, release
}

func (r *vmRig) moving(point kubevirt.Point) (_ *kubevirt.Migration, release func()) {
	r.t.Helper()
	return r.reach(point, func() { r.moveTo("new") })
}

func (r *vmRig) awaitMoved() {
	r.t.Helper()
	r.Until("the guest to have moved", func() bool { return r.has(r.new) && !r.vm.VMI().MovesVolumes() })
}

func TestAStorageMigrationIsAbortedAtEveryPhase(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for _, point := range []kubevirt.Point{
		kubevirt.Queued, kubevirt.TargetUnschedulable, kubevirt.TargetPending, kubevirt.BeforeHandoff, kubevirt.BeforePorts, kubevirt.BeforeTransfer, kubevirt.Transfer,
	} {
		t.Run(string(point), func(t *testing.T) {
			t.Parallel()
			r := newVMRig(t, false)
			m, release := r.moving(point)
			r.rehearse("delete VirtualMachineInstanceMigration")
			r.mustAbort()
			r.Until("KubeVirt to see the deletion", func() bool { object := m.Object(); return object == nil || object.DeletionTimestamp != nil })
			r.vm.Hold(kubevirt.Transfer)
			release()
			r.stepTo(cancellation.Aborted, "hold no usable copy: new")
		})
	}
	t.Run("before KubeVirt has seen it", func(t *testing.T) {
		t.Parallel()
		r := newVMRig(t, false)
		r.vm.Hold(kubevirt.Transfer)
		start := r.kv.StopController()
		r.moveTo("new")
		r.mustAbort()
		r.stepToBlocker(storage.ReasonAwaited, "yet to take the storage migration up")
		r.expectWrites()
		start()
		r.stepTo(cancellation.Aborted, "")
	})
	t.Run("before Harvester has seen it", func(t *testing.T) {
		t.Parallel()
		r := newVMRig(t, false)
		r.moveAsHarvester()
		r.mustAbort()
		r.stepTo(cancellation.Aborted, "")
		r.expectWrites(patchVM)
	})
}

func TestAStorageMigrationIsAbortedOnASlowAPIServer(t *testing.T) {
	testbed.AtEachDelay(t, func(t *testing.T, delay time.Duration) {
		r := newVMRig(t, false)
		r.moving(kubevirt.Transfer)
		r.client.Slow(delay)
		r.run()
		r.annotate()
		r.Within(2*testbed.SlowPatience, "the outcome", func() error {
			tokens, err := r.tokens.Find(r.ctx, belay.Ref{Kind: r.kind.kind, Namespace: r.Namespace, Name: r.name})
			if len(tokens) == 0 || !tokens[0].Settled() {
				return fmt.Errorf("the tokens are %v (%w)", tokens, err)
			}
			return nil
		})
		r.awaitOutcome(cancellation.Aborted, "")
	})
}

func TestHarvestersStorageMigrationIsAbortedAndCanBeRepeated(t *testing.T) {
	t.Parallel()
	r := newVMRig(t, true)
	r.Must(disks.SwapTargets(r.World))
	r.client.Before(func(w testbed.Write) error {
		if strings.Contains(string(w.Body), "updateVolumesStrategy") && r.vm.VMI().MovesVolumes() {
			t.Error("the strategy is removed while the VMI names the copy, which has KubeVirt unplug the disk")
		}
		return nil
	})
	r.run()
	_, release := r.reach(kubevirt.Transfer, r.moveAsHarvester)
	r.annotate()
	r.awaitOutcome(cancellation.Aborted, "The VM keeps old")
	vm := r.get(kubevirt.VMs, r.Namespace, r.name)
	for key, want := range map[string]string{
		disks.AnnotationClaims: `[{"metadata":{"name":"old"},"spec":{"volumeMode":"Block"}}]`, disks.AnnotationWaiting: "", cancellation.AnnotationAbort: "",
	} {
		if got := vm.GetAnnotations()[key]; got != want {
			t.Errorf("annotation %s is %q, want %q", key, got, want)
		}
	}
	if spec := field(vm, "spec"); strings.Contains(spec, "updateVolumesStrategy") || !strings.Contains(spec, "claimName:old hotpluggable:true") {
		t.Errorf("the VM's spec is %s", spec)
	}

	r.moveAsHarvester()
	r.awaitToken(1, false, "a second token", func(token cancellation.Token) bool { return token.State == cancellation.Active })
	release()
	r.awaitMoved()
	r.expect(r.awaitToken(1, false, "the second outcome", cancellation.Token.Settled), cancellation.Completed, "are stale: old")
	if _, err := r.abort(); !errors.Is(err, cancellation.ErrNothingToAbort) {
		t.Errorf("an abort afterwards gave %v", err)
	}
}

func TestAStorageMigrationIsAbortedTooLate(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	t.Run("in post-copy", func(t *testing.T) {
		t.Parallel()
		r := newVMRig(t, false)
		m, release := r.moving(kubevirt.Transfer)
		r.Must(m.PostCopy(r.ctx))
		if _, err := r.abort(); !errors.As(err, new(*cancellation.CommittedError)) {
			t.Errorf("the abort gave %v", err)
		}
		release()
		r.stepTo(cancellation.Completed, "are stale: old")
		r.expectWrites()
	})
	t.Run("after a switch that nothing shows", func(t *testing.T) {
		t.Parallel()
		r := newVMRig(t, false)
		_, release := r.moving(kubevirt.BeforeReport)
		r.mustAbort()
		r.stepToBlocker(storage.ReasonAwaited, "yet to end this migration")
		release()
		r.stepTo(cancellation.Completed, "too late")
	})
	t.Run("when the abort loses its race", func(t *testing.T) {
		t.Parallel()
		r := newVMRig(t, false)
		m, _ := r.moving(kubevirt.Transfer)
		m.LoseAbort()
		r.mustAbort()
		r.stepTo(cancellation.Completed, "too late")
	})
}

// The writes are the cancel, the deletion, the pause, the hold, the revert, and the ends of the pause and the hold.
func TestAStorageMigrationRunsOnBeforeEachWrite(t *testing.T) {
	interleave(t, 7, 5, func(t *testing.T) (*rig, func() cancellation.Outcome) {
		r := newVMRig(t, false)
		m, release := r.moving(kubevirt.Transfer)
		return r.rig, func() cancellation.Outcome {
			if slices.ContainsFunc(r.client.Writes(), func(w testbed.Write) bool { return w.Verb == "delete" && w.OK() }) {
				r.Must(m.AwaitGone(r.ctx))
			}
			release()
			if !r.held() {
				if m.Object() == nil {
					// A person's migration copies the disks too. It is refused if KubeVirt's next was first.
					_, _ = r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{})
				}
				r.awaitMoved()
				return cancellation.Completed
			}
			r.kv.Skip(kubevirt.UpdaterThrottle)
			if _, err := r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{}); err == nil {
				t.Error("the guest can be migrated under the hold")
			}
			return cancellation.Aborted
		}
	})
}

func TestAStorageMigrationThatEndsOtherwise(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	opened := func(t *testing.T) *vmRig {
		t.Parallel()
		r := newVMRig(t, false)
		r.moving(kubevirt.Transfer)
		r.awaitToken(0, true, "a token", func(token cancellation.Token) bool { return token.State == cancellation.Active })
		return r
	}
	t.Run("by a timeout", func(t *testing.T) {
		r := opened(t)
		r.with(storage.Options{Timeout: time.Second}).run()
		if token := r.awaitOutcome(cancellation.Aborted, ""); token.Cause.Kind != cancellation.CauseDeadline {
			t.Errorf("the cause is %v", token.Cause)
		}
	})
	t.Run("by hand", func(t *testing.T) {
		r := opened(t)
		r.moveTo("old")
		r.stepTo(cancellation.Aborted, "The VM keeps old")
	})
	t.Run("with the guest", func(t *testing.T) {
		r := opened(t)
		r.vm.Crash()
		r.stepToBlocker(guest.ReasonManualRecovery, "")
		r.mustAbort()
		r.stepToBlocker(guest.ReasonManualRecovery, "")
		r.expectWrites()
		r.moveTo("old")
		r.Must(r.vm.AwaitRunning(r.ctx, ""))
		r.stepTo(cancellation.Aborted, "")
	})
	t.Run("with a forged token", func(t *testing.T) {
		r := opened(t)
		token := r.awaitToken(0, false, "the token", func(cancellation.Token) bool { return true })
		_, err := r.tokens.Update(r.ctx, token.Subject.UID, cancellation.Change{Facts: map[string]string{"moves": "disk-0/old/new disk-0/theirs/new"}})
		r.Must(err)
		r.mustAbort()
		r.stepTo(cancellation.Aborted, "The VM keeps old.")
	})
	t.Run("on a KubeVirt that knows no hold", func(t *testing.T) {
		if crds.Upstream() == "" || crds.VirtController() != "" {
			t.Skip("it takes a CRD with a schema")
		}
		r := opened(t)
		r.client.Intercept(func(request *http.Request) error {
			if request.Method != http.MethodPost {
				return nil
			}
			body, err := io.ReadAll(request.Body)
			request.Body = io.NopCloser(bytes.NewReader(bytes.Replace(body, []byte("addedNodeSelector"), []byte("notInThisRelease_"), 1)))
			return err
		})
		r.mustAbort()
		r.stepToBlocker(storage.ReasonRefused, "Before KubeVirt 1.6")
		r.expectWrites()
	})
	t.Run("for want of its destination", func(t *testing.T) {
		t.Parallel()
		r := newVMRig(t, false)
		r.moveTo("missing")
		// Before 1.9, KubeVirt begins all the same.
		r.awaitToken(0, true, "KubeVirt's answer", func(token cancellation.Token) bool {
			return blockedBy(storage.ReasonFailing, "has not begun")(token) || r.vm.VMI().MovesVolumes()
		})
		r.mustAbort()
		if r.vm.VMI().MovesVolumes() {
			r.vm.Hold(kubevirt.Transfer)
			r.stepToBlocker(storage.ReasonAwaited, "not in force")
			r.CreateClaim(testbed.Claim{Name: "missing", Shared: true})
		}
		r.stepTo(cancellation.Aborted, "The VM keeps old")
	})
}

// The live migrations' own controller, with its gate, neither holds the abort up nor takes the hold away.
func TestAStorageMigrationIsAbortedBesideTheMigrationController(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := newVMRig(t, false)
	if r.ServesPolicies() {
		r.Enforce(policy.Gate)
	}
	host := r.Host("tokens", "migration-owner", "migration-compute", "migration-storage")
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: r.TokenNamespace})
	r.Must(err)
	live, err := migration.New(host, tokens, migration.Options{Namespace: r.Namespace, KubeVirtNamespace: r.TokenNamespace})
	r.Must(err)
	done := make(chan error, 1)
	go func() { done <- crash.RunAll(r.ctx, tokens.Run, live.Run) }()
	t.Cleanup(func() { r.Must(<-done) })

	r.moving(kubevirt.Transfer)
	r.mustAbort()
	r.awaitToken(0, true, "the hold", func(cancellation.Token) bool { return r.held() })
	progress, err := live.Abort(r.ctx, types.NamespacedName{Namespace: r.Namespace, Name: r.holdName()}, "by mistake")
	if !blockedBy(migration.ReasonStorageMigration, "")(cancellation.Token{Blockers: progress.Blockers}) || r.get(kubevirt.VMIMs, r.Namespace, r.holdName()).GetDeletionTimestamp() != nil {
		t.Errorf("an abort of the hold gave %+v, %v", progress, err)
	}
	r.stepTo(cancellation.Aborted, "")
	r.Eventually("every token to settle", func() error {
		all, err := tokens.List(r.ctx)
		if i := slices.IndexFunc(all, func(token cancellation.Token) bool { return token.Outcome != cancellation.Aborted }); i >= 0 {
			return fmt.Errorf("%s has outcome %q and blockers %v", all[i].Subject.Name, all[i].Outcome, all[i].Blockers)
		}
		return err
	})
}
