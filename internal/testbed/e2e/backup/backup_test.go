package backup_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestAnAbortLeavesTheGuestAndEarlierBackupsAlone(t *testing.T) {
	t.Parallel()
	r := emptyRig(t, 1).withBelay(backup.Options{})
	lh, err := longhorn.Start(r.World, longhorn.Options{})
	r.Must(err)
	kv, err := kubevirt.Start(r.World, kubevirt.Options{Heartbeat: time.Minute})
	r.Must(err)
	disk, err := lh.CreateVolume(r.ctx, "root", longhorn.VolumeOptions{})
	r.Must(err)
	vm, err := kv.CreateVM(r.ctx, kubevirt.VMOptions{Claims: []string{"root"}})
	r.Must(err)
	tickets := func(want int) {
		t.Helper()
		r.Must(lh.Await(r.ctx, disk.Handle, func(s longhorn.State) bool { return len(s.Attachment.Spec.Tickets) == want }))
	}
	r.run()

	earlier, release := r.uploading("monday")
	earlier.awaitToken("a token", func(token cancellation.Token) bool { return token.State == cancellation.Active })
	release()
	earlier.awaitOutcome(cancellation.Completed, "")

	b, _ := r.uploading("tuesday")
	tickets(2)
	b.annotate(cancellation.AnnotationAbort, "wrong VM")
	if token := b.awaitOutcome(cancellation.Aborted, cancellation.CauseAnnotation); token.Cause.Reason != "wrong VM" {
		t.Errorf("the reason is %q", token.Cause.Reason)
	}
	tickets(1)
	uploads, err := r.Dynamic.Resource(backups.Uploads).Namespace(r.LonghornNamespace).List(r.ctx, metav1.ListOptions{})
	r.Must(err)
	if len(uploads.Items) != 1 || !statusFlag(earlier.object(), "readyToUse") || vm.RunsOn() == "" {
		t.Errorf("%d uploads are left; %s; the earlier backup is %v", len(uploads.Items), vm, earlier.object())
	}
}

func TestEveryWayToCancel(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, backup.Options{})
	r.run()
	lease := func(b operation, args ...string) {
		_, err := r.Kubectl(append(args, "-n", r.TokenNamespace, "lease/"+"harvester-cancellation-"+string(b.uid))...)
		r.Must(err)
	}
	for cause, cancel := range map[cancellation.CauseKind]func(operation){
		cancellation.CauseRequested:      func(b operation) { b.must(b.abort()); b.must(b.abort()) },
		cancellation.CauseSubjectDeleted: func(b operation) { r.remove(backups.Backups, b.key.Name) },
		cancellation.CauseDeadline:       func(b operation) { b.annotate(annotations.AbortTimeout, "1") },
		"Backdated": func(b operation) {
			lease(b, "patch", "--type=merge", "-p", `{"spec":{"acquireTime":"2000-01-01T00:00:00.000000Z"}}`)
		},
	} {
		// One name serves all: an old token must not cancel its successor.
		b, _ := r.uploading("nightly")
		b.awaitToken("an active token", func(token cancellation.Token) bool { return token.State == cancellation.Active })
		cancel(b)
		b.awaitOutcome(cancellation.Aborted, cause)
	}
}

func TestAbortedOnlyOnceEveryLayerHasGone(t *testing.T) {
	t.Parallel()
	r := emptyRig(t, -1).withVM(kubevirt.Halted, "root", "data").withBelay(backup.Options{})
	b, _ := r.uploading("nightly")
	layers := []struct {
		move   backups.Move
		reason belay.Reason
		object string
	}{
		{backups.ReleaseBackup, backup.ReasonFinalizer, "VirtualMachineBackup"},
		{backups.ReleaseContent, backup.ReasonSnapshotRemains, "VolumeSnapshot"},
		{backups.ReleaseUpload, backup.ReasonUploadRemains, "Backup.longhorn.io"},
	}
	var releases []func()
	for _, layer := range layers {
		releases = append(releases, r.harvester.Hold(layer.move))
	}
	r.harvester.Hold(backups.RemoveTicket)
	if progress := b.must(b.abort()); deletions(progress) != 1 || progress.Done {
		t.Fatalf("the abort's progress is %+v", progress)
	}
	for i, layer := range layers {
		if blocker := b.stepUntilBlocked(layer.reason); !strings.HasPrefix(blocker.Object.Kind, layer.object) {
			t.Errorf("the blocker is %s, want one about a %s", blocker, layer.object)
		}
		releases[i]()
	}

	// With the uploads gone, nothing but a person removes their tickets.
	r.Until("only the tickets to be left", func() bool {
		blockers := b.must(b.step()).Blockers
		return len(blockers) == 2 && blockers[0].Reason == backup.ReasonTicketRemains
	})
	for range 2 {
		attachment := b.stepUntilBlocked(backup.ReasonTicketRemains).Object
		_, err := r.Dynamic.Resource(longhorn.Attachments).Namespace(attachment.Namespace).
			Patch(r.ctx, attachment.Name, types.MergePatchType, []byte(`{"spec":{"attachmentTickets":null}}`), metav1.PatchOptions{})
		r.Must(err)
	}
	b.stepUntil(cancellation.Aborted, cancellation.CauseRequested)
}

func TestWhatIsNeverDeleted(t *testing.T) {
	r := newRig(t, backup.Options{Timeout: time.Millisecond})
	imported := r.operation(backups.Backups, "imported", r.harvester.Import)
	finished, onceReady := r.finished("finished"), r.finished("once-ready")
	r.Must(r.harvester.TurnUnready(r.ctx, "once-ready"))
	// This kind has no metadata at a target, and so no condition that says so.
	local := r.operation(backups.Backups, "local", r.harvester.Snapshot)
	local.awaitStatus("readyToUse")
	r.Must(r.harvester.TurnUnready(r.ctx, "local"))
	r.quiesce()

	for b, why := range map[operation]string{finished: "has finished", imported: "imported", onceReady: "finished earlier", local: "finished earlier"} {
		b.annotate(cancellation.AnnotationAbort, "now")
		if progress, err := b.abort(); !errors.Is(err, cancellation.ErrNothingToAbort) || !strings.Contains(err.Error(), why) || !progress.Done {
			t.Errorf("aborting %s: %+v, %v; want %q", b.key.Name, progress, err, why)
		}
		if _, err := r.tokens.Get(r.ctx, b.uid); !errors.Is(err, cancellation.ErrNotFound) {
			t.Errorf("%s has a token: %v", b.key.Name, err)
		}

		// Nor does a cancelled token make it so.
		subject := cancellation.Subject{Kind: "VirtualMachineBackup", Namespace: r.Namespace, Name: b.key.Name, UID: b.uid}
		_, err := r.tokens.Open(r.ctx, cancellation.Spec{Subject: subject})
		r.Must(err)
		_, err = r.tokens.Cancel(r.ctx, b.uid, cancellation.CauseRequested, "by hand")
		r.Must(err)
		if token := b.stepUntil(cancellation.Completed, cancellation.CauseRequested); !strings.Contains(token.Note, why) {
			t.Errorf("the note of %s is %q, want %q", b.key.Name, token.Note, why)
		}
	}
	if _, err := r.belay.Abort(r.ctx, types.NamespacedName{Namespace: r.Namespace, Name: "none"}, ""); !errors.Is(err, cancellation.ErrNothingToAbort) {
		t.Errorf("aborting a backup that does not exist: %v", err)
	}
	r.assertNoDeletion()
}

// Harvester's own webhook lets this deletion through, as the restore is retrying.
func TestFieldCaseF19ABackupThatARestoreReads(t *testing.T) {
	r := newRig(t, backup.Options{})
	b, _ := r.uploading("nightly")
	r.restore("reader", "nightly", "vm2")
	r.quiesce()
	b.must(b.abort())
	if blocker := b.stepUntilBlocked(backup.ReasonInUse); blocker.Object.Name != "reader" {
		t.Errorf("the blocker is %s", blocker)
	}
	r.assertNoDeletion()

	// Harvester holds the deleted restore while the backup is unready, so the abort
	// cannot wait for it to go.
	r.remove(backups.Restores, "reader")
	b.stepUntil(cancellation.Aborted, cancellation.CauseRequested)
	r.AwaitGone(backups.Restores, r.Namespace, "reader")
}

func TestFieldCaseF19AnUnreachableTarget(t *testing.T) {
	r := newRig(t, backup.Options{})
	cure := r.harvester.Inject(backups.TargetDown)
	r.run()
	b := r.backUp("nightly")
	b.awaitBlocker(backup.ReasonFailing)

	b.annotate(annotations.AbortTimeout, "1")
	blocker := b.awaitBlocker(backup.ReasonFinalizer)
	token := b.awaitToken("the cancel", func(token cancellation.Token) bool { return token.State == cancellation.Cancelled })
	if token.Settled() || !strings.Contains(blocker.Message, backups.BackupFinalizer) || !strings.Contains(blocker.Remedy, "backup target") {
		t.Errorf("the outcome is %q, and the blocker %+v", token.Outcome, blocker)
	}
	cure()
	b.awaitOutcome(cancellation.Aborted, cancellation.CauseDeadline)
}

func TestTheTimeoutOptionStopsABackup(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, backup.Options{Timeout: time.Second})
	b, _ := r.uploading("nightly")
	b.annotate(annotations.AbortTimeout, "3600")
	b.must(b.step())
	if progress := b.must(b.step()); !progress.Done && len(progress.Blockers) == 0 && progress.RequeueAfter > 10*time.Second {
		t.Errorf("the next step is in %s, long after the deadline", progress.RequeueAfter)
	}
	if token := b.stepUntil(cancellation.Aborted, cancellation.CauseDeadline); token.Deadline.Sub(token.Opened) != time.Second {
		t.Errorf("the deadline was %s after the opening", token.Deadline.Sub(token.Opened))
	}
}

func TestAnUploadThatNothingWillDeleteIsNamed(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, backup.Options{})
	// belay sees the backup only before Harvester does, and after all else has gone.
	release := r.harvester.Hold(backups.InitBackup)
	r.harvester.Inject(backups.HandleLost)
	b, _ := r.uploading("nightly")
	b.must(b.step())
	release()
	r.quiesce()
	r.remove(backups.Backups, "nightly")
	r.AwaitGone(backups.Snapshots, r.Namespace, "nightly-volume-root")

	upload := b.stepUntilBlocked(backup.ReasonUploadRemains).Object
	r.Must(r.Dynamic.Resource(backups.Uploads).Namespace(upload.Namespace).Delete(r.ctx, upload.Name, metav1.DeleteOptions{}))
	b.stepUntil(cancellation.Aborted, cancellation.CauseSubjectDeleted)
}

func TestASuccessorHoldsUpNoAbort(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, backup.Options{})
	first, release := r.uploading("nightly")
	first.must(first.abort())
	r.AwaitGone(backups.Snapshots, r.Namespace, "nightly-volume-root")
	second, _ := r.uploading("nightly")

	r.Until("the first to settle", func() bool {
		second.must(second.step())
		token, err := r.tokens.Get(r.ctx, first.uid)
		return err == nil && token.Settled()
	})
	first.awaitOutcome(cancellation.Aborted, cancellation.CauseRequested)
	release()
	second.stepUntil(cancellation.Completed, "")
}

func TestWhatHoldsUpADeletionIsNamed(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, backup.Options{})
	b, _ := r.uploading("nightly")
	b.annotate(annotations.AbortTimeout, "soon")
	if blocker := b.stepUntilBlocked(belay.ReasonInvalidInput); !strings.Contains(blocker.Message, `"soon"`) {
		t.Errorf("the blocker is %s", blocker)
	}

	_, dry, err := r.build(r.client.Host(), backup.Options{DryRun: true})
	r.Must(err)
	before := len(r.client.Writes())
	if progress := b.must(dry.Abort(r.ctx, b.key, "")); deletions(progress) != 1 || len(r.client.Writes()) != before {
		t.Errorf("a dry run gave %+v, and wrote %v", progress, r.client.Writes()[before:])
	}

	agent := cancellation.Report{Participant: cancellation.Participant{Name: "agent", Stage: 10 - 1}}
	_, err = r.tokens.Update(r.ctx, b.uid, cancellation.Change{Report: &agent})
	r.Must(err)
	b.must(b.abort())
	b.stepUntilBlocked(cancellation.ReasonParticipantLate)
	r.assertNoDeletion()

	r.harvester.Webhooks.SetDown(true)
	agent.Stopped = true
	_, err = r.tokens.Update(r.ctx, b.uid, cancellation.Change{Report: &agent})
	r.Must(err)
	b.stepUntilBlocked(belay.ReasonWebhookUnavailable)
	r.harvester.Webhooks.SetDown(false)
	b.stepUntil(cancellation.Aborted, cancellation.CauseRequested)
}

// The deletion comes between Harvester's reads and each of its writes, which may
// then make a part of a backup that is already deleted.
func TestAnAbortInFrontOfEachOfHarvestersCreations(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, backup.Options{})
	r.harvester.Hold(backups.FinishUpload)
	for _, move := range []backups.Move{backups.InitBackup, backups.CreateSnapshot, backups.CreateUpload} {
		aborted := make(chan error, 1)
		r.harvester.Before(move, func() {
			_, err := r.belay.Abort(unhurried{r.ctx}, types.NamespacedName{Namespace: r.Namespace, Name: "nightly"}, string(move))
			aborted <- err
		})
		b := r.backUp("nightly")
		select {
		case err := <-aborted:
			r.Must(err)
		case <-time.After(testbed.Patience):
			t.Fatalf("Harvester did not %s", move)
		}
		b.stepUntil(cancellation.Aborted, cancellation.CauseRequested)
	}
}
