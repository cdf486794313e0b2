package migration_test

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// The migration is held where it is, so only belay can end it.
func TestAbortBeforeTheHandoffIsAtOnce(t *testing.T) {
	t.Parallel()
	for _, point := range []kubevirt.Point{kubevirt.Queued, kubevirt.TargetPending, kubevirt.BeforeHandoff} {
		t.Run(string(point), func(t *testing.T) {
			longUnless(t, point != kubevirt.BeforeHandoff)
			r := newRig(t)
			r.run(migration.Options{})
			m := r.migrate(point)
			r.kv.SilenceHandler(r.target)
			r.cancel(m)
			r.awaitAborted(m, cancellation.CauseRequested)
		})
	}
}

// No precondition could keep its ports, and then the guest, from overtaking a deletion.
func TestAHandedOffTargetIsLeftToKubeVirt(t *testing.T) {
	t.Parallel()
	for name, portsCome := range map[string]bool{"the ports come": true, "the launcher gives up": false} {
		t.Run(name, func(t *testing.T) {
			longUnless(t, !portsCome)
			r := newRig(t)
			r.run(migration.Options{})
			m := r.migrate(kubevirt.BeforePorts)
			r.cancel(m)
			r.awaitBlocker(m, migration.ReasonMigrationFinalizer)
			if blocker := r.awaitBlocker(m, migration.ReasonAwaitingTarget); blocker.Object.Name != r.target {
				t.Errorf("the blocker is %v", blocker)
			}
			r.expectTouched(kubevirt.VMIMs)
			if portsCome {
				r.vm.Hold(kubevirt.Transfer)
				m.Release()
			} else {
				r.kv.Skip(281 * time.Second)
			}
			r.awaitAborted(m, cancellation.CauseRequested)
		})
	}
}

func TestASilentSourceBlocks(t *testing.T) {
	t.Parallel()
	for _, point := range []kubevirt.Point{kubevirt.BeforeTransfer, kubevirt.Transfer} {
		t.Run(string(point), func(t *testing.T) {
			longUnless(t, point == kubevirt.BeforeTransfer)
			r := newRig(t)
			r.run(migration.Options{})
			m := r.migrate(point)
			restore := r.kv.SilenceHandler(r.source)
			r.cancel(m)
			if blocker := r.awaitBlocker(m, migration.ReasonAwaitingSource); blocker.Object.Name != r.source {
				t.Errorf("the blocker is %v", blocker)
			}
			r.expectTouched(kubevirt.VMIMs)
			if point == kubevirt.BeforeTransfer {
				r.vm.Hold(kubevirt.Transfer)
				m.Release()
			}
			restore()
			r.awaitAborted(m, cancellation.CauseRequested)
		})
	}
}

func TestF1TheHoldingFinalizerIsNamed(t *testing.T) {
	r := newRig(t)
	r.run(migration.Options{})
	m := r.migrate(kubevirt.TargetUnschedulable)
	start := r.kv.StopController()
	r.cancel(m)
	if blocker := r.awaitBlocker(m, migration.ReasonMigrationFinalizer); !strings.Contains(blocker.Message, kubevirt.FinalizerMigration) {
		t.Errorf("the blocker is %v", blocker)
	}
	start()
	r.awaitAborted(m, cancellation.CauseRequested)
}

func TestF2AnAbortThatLosesTheRace(t *testing.T) {
	t.Parallel()
	for _, release := range []kubevirt.Release{kubevirt.V1_1, ""} {
		t.Run(cmp.Or(string(release), "the default release"), func(t *testing.T) {
			longUnless(t, release == kubevirt.V1_1)
			t.Parallel()
			r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{Release: release}).withLonghorn()
			r.withVM(kubevirt.VMOptions{Claims: r.claims("root")}).run(migration.Options{})
			m := r.migrate(kubevirt.Transfer)
			m.LoseAbort()
			r.cancel(m)
			if token := r.awaitOutcome(m, cancellation.Migrated); token.State != cancellation.Cancelled {
				t.Errorf("the token is %s", token.State)
			}
			r.expectTouched(kubevirt.VMIMs)
		})
	}
}

// The guest has switched and nothing says so yet: the hardest moment for a cancel.
func TestACancelBeforeTheSwitchIsReported(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	r.run(migration.Options{})
	m := r.migrate(kubevirt.BeforeReport)
	r.cancel(m)
	r.awaitBlocker(m, migration.ReasonMigrationFinalizer)
	m.Release()
	r.awaitOutcome(m, cancellation.Migrated)
	r.expectTouched(kubevirt.VMIMs)
}

func TestF3ALingeringTargetHoldsUpTheOutcome(t *testing.T) {
	t.Parallel()
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
	r.withVM(kubevirt.VMOptions{Claims: r.claims("root"), Hotplug: r.claims("hot")}).run(migration.Options{})
	m := r.migrate(kubevirt.Transfer)
	release := r.Hold(standin.PodStop, isTarget(m))
	r.cancel(m)
	// A real virt-controller can force-delete the hotplug pod, which leaves only its mount.
	r.awaitToken(m, "waits for the target", func(token cancellation.Token) bool {
		return slices.ContainsFunc(token.Blockers, func(b belay.Blocker) bool {
			return b.Reason == belay.ReasonPodRunning || b.Reason == volume.ReasonStillMounted
		})
	})
	release()
	r.awaitAborted(m, cancellation.CauseRequested)
}

func TestF5KubeVirtsOwnLimitIsNamed(t *testing.T) {
	r := newRig(t)
	r.run(migration.Options{})
	m := r.migrate(kubevirt.Transfer)
	r.token(m)
	r.kv.Skip(301 * time.Second)
	token := r.awaitAborted(m, cancellation.CauseFailed)
	if !strings.Contains(token.Cause.Reason, "its completion timeout of 300 s") {
		t.Errorf("the reason names no limit: %q", token.Cause.Reason)
	}
	if m.Phase() != kubevirt.Failed {
		t.Error("the failed migration has gone, and KubeVirt's back-off with it")
	}
	r.expectTouched(standin.Pods)
}

func TestPostCopyRefusesAnAbort(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	r.Must(m.PostCopy(r.ctx))
	p := r.process(migration.Options{}, allRoles...)

	var refusal *cancellation.CommittedError
	if _, err := p.Abort(r.ctx, keyOf(m), "too slow"); !errors.As(err, &refusal) || !strings.Contains(err.Error(), "post-copy") {
		t.Fatalf("got %v, want a refusal that says why", err)
	}
	r.start(p)
	r.annotate(kubevirt.VMIMs, m.Namespace, m.Name, cancellation.AnnotationAbort, "really")
	r.awaitBlocker(m, migration.ReasonTooLate)
	m.Release()
	if token := r.awaitOutcome(m, cancellation.Migrated); token.State != cancellation.Committed {
		t.Errorf("the token is %s", token.State)
	}
	r.expectTouched()
}

func TestACancelThatBeatsTheCommitSparesPostCopy(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	must(r.process(migration.Options{}, migration.Owner).Step(r.ctx, keyOf(m)))(r)
	r.Must(m.PostCopy(r.ctx))
	r.cancel(m)
	r.run(migration.Options{})
	r.awaitBlocker(m, migration.ReasonTooLate)
	m.Release()
	r.awaitOutcome(m, cancellation.Migrated)
	r.expectTouched()
}

func TestEveryKindOfVolume(t *testing.T) {
	t.Parallel()
	for _, point := range []kubevirt.Point{kubevirt.HotplugPending, kubevirt.Transfer} {
		t.Run(string(point), func(t *testing.T) {
			longUnless(t, point == kubevirt.Transfer)
			t.Parallel()
			r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
			r.withVM(kubevirt.VMOptions{
				Claims: r.claims("root"), DataVolumes: r.claims("image"), Hotplug: r.claims("hot"), StateClaim: r.claims("persistent-state-for-vm1")[0],
			}).run(migration.Options{})
			m := r.migrate(point)
			if point == kubevirt.Transfer {
				r.orphanTickets(r.target)
			}
			r.cancel(m)
			if token := r.awaitAborted(m, cancellation.CauseRequested); token.Facts["claims"] != "hot,image,persistent-state-for-vm1,root" {
				t.Errorf("the claims are %q", token.Facts["claims"])
			}
		})
	}
}

// Since KubeVirt 1.4 each side has a state claim of its own, which the other never attaches.
func TestSeparateStateClaims(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
	state := func(ctx context.Context, name string) (string, error) {
		_, err := r.lh.CreateVolume(ctx, name, longhorn.VolumeOptions{ReadWriteOnce: true, ReplicaNodes: []string{r.third}})
		return name, err
	}
	r.withVM(kubevirt.VMOptions{
		StateClaim:     must(state(r.ctx, "persistent-state-for-vm1-a"))(r),
		NextStateClaim: func(ctx context.Context) (string, error) { return state(ctx, "persistent-state-for-vm1-b") },
	}).run(migration.Options{})
	m := r.migrate(kubevirt.Transfer)
	r.cancel(m)
	r.awaitAborted(m, cancellation.CauseRequested)
}

func TestWithoutLonghornVolumes(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for name, claims := range map[string][]string{"no volume": nil, "another driver": {"plain"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{})
			for _, claim := range claims {
				r.CreateClaim(testbed.Claim{Name: claim, Shared: true})
			}
			r.withVM(kubevirt.VMOptions{Claims: claims}).run(migration.Options{})
			m := r.migrate(kubevirt.Transfer)
			r.cancel(m)
			r.awaitAborted(m, cancellation.CauseRequested)
		})
	}
}

func TestMigrationsThatDeletingDoesNotUndo(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	t.Run("storage", func(t *testing.T) {
		r := newRig(t)
		m := r.migrate(kubevirt.Transfer)
		r.setVolumesChange(corev1.ConditionTrue)
		r.run(migration.Options{})
		r.cancel(m)
		if blocker := r.awaitBlocker(m, migration.ReasonStorageMigration); !strings.Contains(blocker.Remedy, "storage-migration/vm1") {
			t.Errorf("the blocker is %+v", blocker)
		}
		r.expectTouched()
		r.setVolumesChange(corev1.ConditionFalse)
		r.awaitAborted(m, cancellation.CauseRequested)
	})
	t.Run("cross-cluster", func(t *testing.T) {
		r := newRig(t)
		r.vm.Hold(kubevirt.Queued)
		m := r.createMigration(map[string]any{"sendTo": map[string]any{"migrationID": "m-1", "connectURL": "127.0.0.1:1"}})
		r.run(migration.Options{})
		r.cancel(m)
		r.awaitBlocker(m, migration.ReasonCrossCluster)
		r.Must(m.Delete(r.ctx))
		r.awaitAborted(m, cancellation.CauseRequested)
		r.expectTouched()
	})
}
