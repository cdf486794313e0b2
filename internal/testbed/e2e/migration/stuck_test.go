package migration_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	lhvolume "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestAnOrphanedTicketIsRemoved(t *testing.T) {
	t.Parallel()
	// Before the handoff, nothing live is left that names the target.
	for _, point := range []kubevirt.Point{kubevirt.TargetPending, kubevirt.Transfer} {
		t.Run(string(point), func(t *testing.T) {
			longUnless(t, point == kubevirt.TargetPending)
			r := newRig(t)
			r.runApart(migration.Options{})
			m := r.migrate(point)
			r.orphanTickets(r.target)
			r.cancel(m)
			r.awaitAborted(m, cancellation.CauseRequested)

			m.Release()
			r.Attacher.SetStopped(false)
			r.target = r.third
			// One that ends cleanly before belay has seen it gets no token.
			next := r.migrate(kubevirt.Queued)
			r.token(next)
			next.Release()
			r.awaitOutcome(next, cancellation.Migrated)
		})
	}
}

func TestTheSourcesOrphanedTicketIsRemovedAfterASuccess(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	r.run(migration.Options{})
	m := r.migrate(kubevirt.Transfer)
	r.orphanTickets(r.source)
	m.Release()
	r.awaitOutcome(m, cancellation.Migrated)
	r.expectTouched(longhorn.Attachments, standin.VolumeAttachments)
}

func TestADeadTargetNeedsFencing(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		point kubevirt.Point
		cure  func(*rig)
	}{
		"evidence in the transfer":  {kubevirt.Transfer, func(r *rig) { r.attest(r.target) }},
		"evidence before the ports": {kubevirt.BeforePorts, func(r *rig) { r.attest(r.target) }},
		"the node comes back":       {kubevirt.Transfer, func(r *rig) { r.Machine(r.target).PowerOn() }},
	} {
		t.Run(name, func(t *testing.T) {
			longUnless(t, tc.point == kubevirt.Transfer)
			r := newRig(t)
			r.runApart(migration.Options{})
			m := r.migrate(tc.point)
			r.kill(r.target)
			r.cancel(m)
			if blocker := r.awaitBlocker(m, belay.ReasonFencingRequired); blocker.Object.Name != r.target {
				t.Errorf("the blocker is %v", blocker)
			}
			for _, w := range r.touched() {
				if w.Verb != "delete" || w.Resource == standin.VolumeAttachments || w.Options.GracePeriodSeconds != nil {
					t.Errorf("forced without evidence: %s", w)
				}
			}
			tc.cure(r)
			r.awaitOutcome(m, cancellation.Aborted)
		})
	}
}

func TestAStoppedLonghornManagerBlocks(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for name, orphan := range map[string]bool{"the owner": false, "all, with an orphaned ticket": true} {
		t.Run(name, func(t *testing.T) {
			longUnless(t, orphan)
			r := newRig(t)
			r.run(migration.Options{})
			m := r.migrate(kubevirt.Transfer)
			stopped := []string{r.source}
			if orphan {
				stopped = nil
				r.orphanTickets(r.target)
			}
			r.Must(r.lh.StopManagers(r.ctx, stopped...))
			r.cancel(m)
			r.awaitBlocker(m, lhvolume.ReasonManagerDown)
			if orphan {
				r.awaitBlocker(m, belay.ReasonWebhookUnavailable)
			}
			r.Must(r.lh.StartManagers(r.ctx, stopped...))
			r.awaitAborted(m, cancellation.CauseRequested)
		})
	}
}

func TestLost(t *testing.T) {
	t.Parallel()
	for name, orphans := range map[string]bool{"Kubernetes detaches": false, "both tickets orphaned": true} {
		t.Run(name, func(t *testing.T) {
			longUnless(t, orphans)
			t.Parallel()
			r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
			r.withVM(kubevirt.VMOptions{Claims: r.claims("root"), RunStrategy: kubevirt.Once}).run(migration.Options{})
			m := r.migrate(kubevirt.Transfer)
			r.token(m)
			if orphans {
				r.orphanTickets(r.target)
				r.orphanTickets(r.source)
			}
			r.vm.Crash()
			r.awaitToken(m, "waits for the target's launcher", func(token cancellation.Token) bool {
				return slices.ContainsFunc(token.Blockers, func(b belay.Blocker) bool { return strings.Contains(b.Remedy, "stop or restart the VM") })
			})
			r.expectTouched()
			r.Must(r.vm.SetRunStrategy(r.ctx, kubevirt.Halted))
			r.awaitOutcome(m, cancellation.Lost)

			if state := must(r.lh.Read(r.ctx, r.disks[0].Handle))(r); len(state.CSINodes()) > 0 || len(state.Engines) != 1 {
				t.Errorf("tickets on %v and %d engines remain", state.CSINodes(), len(state.Engines))
			}
			_, committed := r.Journal.First(func(e testbed.Entry) bool {
				return e.Resource == longhorn.Volumes && strings.Contains(strings.Join(e.Changes(), " "), "spec.nodeID="+r.target)
			})
			if orphans && committed {
				t.Error("Longhorn committed the migration: the source was released too soon")
			}
		})
	}
}

func TestASuccessorIsLeftAlone(t *testing.T) {
	t.Parallel()
	for name, hold := range map[string]kubevirt.Point{"starting": kubevirt.TargetPending, "in its transfer": kubevirt.Transfer, "finished": ""} {
		t.Run(name, func(t *testing.T) {
			longUnless(t, hold == kubevirt.Transfer)
			r := newRig(t)
			p := r.process(migration.Options{}, allRoles...)
			first := r.migrate(kubevirt.Transfer)
			must(p.Abort(r.ctx, keyOf(first), "try again"))(r)
			r.Must(first.AwaitGone(r.ctx))
			first.Release()
			r.Must(r.lh.AwaitRolledBack(r.ctx, r.disks[0].Handle, r.source))

			// It reuses the name, the node, the attachment's name and the ticket's ID.
			second := must(r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{Name: first.Name, To: r.target, HoldAt: hold}))(r)
			if hold == "" {
				r.Must(second.AwaitPhase(r.ctx, kubevirt.Succeeded))
			}
			before := len(r.touched())
			r.start(p)
			if token := r.awaitOutcome(first, cancellation.Aborted); !strings.Contains(token.Note, "has taken over") {
				t.Errorf("the note is %q", token.Note)
			}
			second.Release()
			r.Must(r.vm.AwaitRunning(r.ctx, r.target))
			r.Must(r.lh.AwaitRolledBack(r.ctx, r.disks[0].Handle, r.target))
			if later := r.touched()[before:]; len(later) > 0 {
				t.Errorf("belay touched the successor: %v", later)
			}
		})
	}
}

// Longhorn refuses the successor's ticket until the orphan has gone.
func TestASuccessorElsewhereIsUnblocked(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	first := r.migrate(kubevirt.Transfer)
	r.orphanTickets(r.target)
	must(r.process(migration.Options{}, migration.Owner, migration.Compute).Abort(r.ctx, keyOf(first), "wrong node"))(r)
	r.AwaitGone(standin.VolumeAttachments, "", longhorn.TicketID(r.disks[0].Handle, r.target))
	first.Release()
	r.Attacher.SetStopped(false)
	r.target = r.third
	second := r.migrate("")
	r.Await("Longhorn's refusal", func(e testbed.Entry) bool {
		return e.Resource == standin.VolumeAttachments && strings.Contains(strings.Join(e.Changes(), " "), "attachError")
	})
	r.run(migration.Options{})
	r.awaitOutcome(first, cancellation.Aborted)
	r.awaitOutcome(second, cancellation.Migrated)
}

// The target that won keeps its label, and is the source of the next migration.
func TestALateAbortNeverStopsTheWinner(t *testing.T) {
	r := newRig(t)
	first := r.migrate(kubevirt.Transfer)
	first.LoseAbort()
	p := r.process(migration.Options{}, allRoles...)
	must(p.Abort(r.ctx, keyOf(first), "too late"))(r)
	r.Must(first.AwaitGone(r.ctx))
	r.Must(r.lh.AwaitRolledBack(r.ctx, r.disks[0].Handle, r.target))
	must(r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{To: r.source, HoldAt: kubevirt.Transfer}))(r)

	r.stepUntil(p, first, "the first token to settle", done)
	r.awaitOutcome(first, cancellation.Migrated)
	r.expectTouched(kubevirt.VMIMs)
}

func TestAMigrationDeletedBeforeItWasSeen(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	t.Run("its pod remains", func(t *testing.T) {
		r := newRig(t)
		m := r.migrate(kubevirt.BeforeHandoff)
		r.kv.StopController()
		r.Must(m.Delete(r.ctx))
		r.patch(kubevirt.VMIMs, m.Namespace, m.Name, `{"metadata":{"finalizers":null}}`)
		r.run(migration.Options{})
		if token := r.awaitAborted(m, cancellation.CauseSubjectDeleted); token.Subject.Name != m.Name {
			t.Errorf("the token is for %v", token.Subject)
		}
	})
	t.Run("only the VMI's state and a ticket remain", func(t *testing.T) {
		r := newRig(t)
		m := r.migrate(kubevirt.BeforePorts)
		r.orphanTickets(r.target)
		r.Must(m.Delete(r.ctx))
		must(r.Kubectl("-n", r.Namespace, "delete", "pod", m.TargetPod().Name))(r)
		r.Must(m.AwaitGone(r.ctx))
		r.run(migration.Options{})
		r.awaitAborted(m, cancellation.CauseSubjectDeleted)
	})
	t.Run("nothing remains", func(t *testing.T) {
		r := newRig(t)
		m := r.migrate(kubevirt.Transfer)
		r.Must(m.Delete(r.ctx))
		r.Must(m.AwaitGone(r.ctx))
		r.Eventually("the rollback", func() error { return r.servedOnlyOn(r.source) })
		if progress := must(r.process(migration.Options{}, allRoles...).Step(r.ctx, keyOf(m)))(r); !progress.Done {
			t.Errorf("got %+v", progress)
		}
		r.expectNoToken(m)
	})
}

func TestAnOldSuccessGetsNoTokenWhenItsVMEnds(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
	r.withVM(kubevirt.VMOptions{Claims: r.claims("root"), RunStrategy: kubevirt.Once})
	m := r.migrate("")
	r.Must(m.AwaitPhase(r.ctx, kubevirt.Succeeded))
	r.Attacher.SetStopped(true)
	r.vm.Crash()
	r.Until("the VMI to end", func() bool { return r.vm.VMI().Final() })
	if progress := must(r.process(migration.Options{}, allRoles...).Step(r.ctx, keyOf(m)))(r); !progress.Done {
		t.Errorf("got %+v", progress)
	}
	r.expectNoToken(m)
}

func TestAVanishedTokenLosesNoAbort(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	r.run(migration.Options{})
	m := r.migrate(kubevirt.Transfer)
	restore := r.kv.SilenceHandler(r.source)
	r.cancel(m)
	r.awaitBlocker(m, migration.ReasonMigrationFinalizer)
	lease := r.token(m).Lease
	must(r.Kubectl("-n", lease.Namespace, "delete", "lease", lease.Name, "--wait=false"))(r)
	r.patch(standin.Leases, lease.Namespace, lease.Name, `{"metadata":{"finalizers":null}}`)
	r.token(m)
	restore()
	r.awaitAborted(m, cancellation.CauseSubjectDeleted)
}
