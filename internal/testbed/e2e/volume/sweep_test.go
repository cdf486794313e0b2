package volume_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	belaylonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

func TestASweepLeavesAMigrationAloneAndRemovesItsOrphanOnRequest(t *testing.T) {
	f := onLonghorn(t)
	f.runGuest(f.source)
	sweep := f.sweep(f.eager())
	f.createPod(f.pod(f.target))
	f.Until("the target's pod to run", func() bool {
		if progress, err := sweep(); err != nil || !progress.Done {
			t.Fatalf("while an attach starts: %+v, %v", progress, err)
		}
		phase, _, _ := unstructured.NestedString(f.get(standin.Pods, f.Namespace, f.target).Object, "status", "phase")
		return phase == string(corev1.PodRunning)
	})

	f.orphan(f.target)
	if blocker := f.untilBlocked(volume.ReasonOrphaned, f.sweep(volume.ReleaseOptions{})); !strings.Contains(blocker.Message, f.target) {
		t.Errorf("the node is not named: %v", blocker)
	}
	f.assertWrites()

	f.untilDone("the sweep", sweep)
	f.assertWrites(removeTicket)
	f.Must(f.lh.RolledBack(f.ctx, f.handle, f.source))
}

// Removing both at once, or the source's first, would commit the volume to the target.
func TestTwoOrphansGoTargetFirst(t *testing.T) {
	f := onLonghorn(t)
	f.Must(f.lh.Publish(f.ctx, f.handle, f.source))
	f.Must(f.lh.Publish(f.ctx, f.handle, f.target))
	sweep := f.sweep(f.eager())
	f.lh.HangManagers()
	for range 2 {
		f.untilBlocked(volume.ReasonWouldHandOver, sweep)
	}
	f.assertWrites(removeTicket)

	f.Must(f.lh.StartManagers(f.ctx))
	f.untilDone("the sweep", sweep)
	f.untilDone("the release", f.release(f.source, volume.ReleaseOptions{}))
	f.assertWrites(removeTicket, removeTicket)
	for _, e := range f.Journal.Entries() {
		if object, ok := e.Object.(*unstructured.Unstructured); ok && e.Is(longhorn.Volumes, f.handle) {
			if node, _, _ := unstructured.NestedString(object.Object, "spec", "nodeID"); node == f.target {
				t.Fatal("the volume was committed to the target")
			}
		}
	}
}

func TestATicketIsNotRemovedOnceAnyTicketHasChanged(t *testing.T) {
	f := onLonghorn(t)
	f.Must(f.lh.Publish(f.ctx, f.handle, f.source))
	// With a second ticket, the removal that was judged a detach would be a commit.
	f.client.Before(func(testbed.Write) error { return f.lh.Attach(f.ctx, f.handle, f.target) })
	progress, err := f.sweep(f.eager())()
	if err != nil || progress.Done || f.ticketPatches() != 1 {
		t.Errorf("a lost race: %+v, %v, after %v", progress, err, f.client.Writes())
	}
	f.assertWrites()
}

// Harvester's webhook denies with a 409, the code of a lost race.
func TestARefusedRemovalIsReportedOnceAndNotRetriedInALoop(t *testing.T) {
	testbed.Long(t)
	f := onLonghorn(t)
	f.Must(f.lh.Publish(f.ctx, f.handle, f.source))
	var relented atomic.Bool
	_, err := f.Admit(standin.Webhook{
		Name:  "validator.harvesterhci.io",
		Rules: []registrationv1.RuleWithOperations{standin.Rule("longhorn.io", "volumeattachments", "UPDATE")},
		Handle: func(context.Context, *standin.Request) error {
			if relented.Load() {
				return nil
			}
			return apierrors.NewConflict(longhorn.Attachments.GroupResource(), f.handle, errors.New("an upgrade is running"))
		},
	})
	f.Must(err)
	clock, events := clocktesting.NewFakeClock(time.Now()), &recorder{}
	f.host.Clock, f.host.Events = clock, events
	sweep := f.sweep(f.eager())

	if blocker := f.untilBlocked(belay.ReasonWebhookDenied, sweep); !strings.Contains(blocker.Message, "an upgrade is running") {
		t.Errorf("the blocker does not say why: %v", blocker)
	}
	// A host that steps every five seconds tries again after fifteen.
	before := f.ticketPatches()
	for range 5 {
		clock.Step(5 * time.Second)
		f.untilBlocked(belay.ReasonWebhookDenied, sweep)
	}
	if tries := f.ticketPatches() - before; tries != 1 || events.count(belay.ReasonWebhookDenied) != 1 {
		t.Errorf("%d more tries and %d Events, want one of each", tries, events.count(belay.ReasonWebhookDenied))
	}

	relented.Store(true)
	f.Must(f.lh.StopManagers(f.ctx))
	clock.Step(time.Minute)
	f.untilBlocked(belay.ReasonWebhookUnavailable, sweep)
	f.untilBlocked(belaylonghorn.ReasonManagerDown, sweep)

	f.Must(f.lh.StartManagers(f.ctx))
	clock.Step(time.Minute)
	f.untilDone("the sweep", sweep)
	f.assertWrites(removeTicket)
}

func TestF9AStaleAttachmentIsFlaggedAndTheWorkloadsIsProtected(t *testing.T) {
	f := onLonghorn(t)
	f.RunPod(f.pod(f.source))
	// The source is Ready, but its kubelet cannot let go of the old device.
	unmount := f.Hold(standin.Unmount, standin.OnNode(f.source))
	f.forcePod(f.source)
	f.runGuest(f.target)

	sweep := f.sweep(f.eager())
	blocker := f.untilBlocked(volume.ReasonAttachedTwice, sweep)
	if blocker.Object.Name != f.attachmentName(f.source) || !strings.Contains(blocker.Remedy, "Leave node "+f.target) {
		t.Errorf("the wrong side is blamed: %+v", blocker)
	}
	f.untilBlocked(volume.ReasonStillMounted, sweep)
	f.untilBlocked(belay.ReasonPodRunning, f.release(f.target, f.eager()))
	f.assertWrites()

	unmount()
	f.untilDone("the sweep", sweep)
	f.Must(f.lh.AwaitRolledBack(f.ctx, f.handle, f.target))
	f.untilDone("a clean inspection", f.inspect)
}

func TestF10AMaintenanceTicketIsNamedAndNeverRemoved(t *testing.T) {
	f := onLonghorn(t)
	f.Must(f.lh.AddTicket(f.ctx, f.handle, longhorn.NewTicket("longhorn-ui", longhorn.TicketAPI, f.source, true)))
	f.Must(f.lh.Await(f.ctx, f.handle, func(s longhorn.State) bool { return s.Satisfied("longhorn-ui") }))
	f.untilDone("the release, which has no workload to move", f.release(f.source, f.eager()))
	f.createPod(f.pod(f.source))

	blocker := f.untilSeen(belaylonghorn.ReasonForeignTicket)
	for _, fact := range []string{`"longhorn-ui"`, `"longhorn-api"`, f.source, "maintenance"} {
		if !strings.Contains(blocker.Message, fact) {
			t.Errorf("%s is not in %q", fact, blocker.Message)
		}
	}
	f.Until("Longhorn's own reason to be shown", func() bool {
		return strings.Contains(f.untilSeen(belaylonghorn.ReasonTicketUnsatisfied).Message, "AttachedWithIncompatibleParameters")
	})
	f.untilDone("the sweep", f.sweep(f.eager()))
	f.assertWrites()

	f.Must(f.lh.RemoveTicket(f.ctx, f.handle, "longhorn-ui"))
	f.untilDone("a clean inspection", f.inspect)
}
