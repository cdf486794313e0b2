package longhorn

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// These tests cover what the stand-in takes from Longhorn's source and from
// field reports, rather than from a recording.

func TestAClaimsLifeThroughKubernetes(t *testing.T) {
	t.Parallel()
	p := newCell(t, 3)
	p.create(longhorn.VolumeOptions{ReadWriteOnce: true})
	pod := p.RunPod(testbed.AsGuest(p.NewPod("guest", p.node(1), p.disk.Claim)))
	p.failsClause(0)
	p.request(2)
	p.rests("attached healthy on node-1")
	p.unpublish(2)

	p.Must(p.Kube.CoreV1().PersistentVolumeClaims(p.Namespace).Delete(p.ctx, p.disk.Claim, metav1.DeleteOptions{}))
	p.Must(p.Kube.CoreV1().Pods(p.Namespace).Delete(p.ctx, pod.Name, metav1.DeleteOptions{}))
	p.AwaitGone(standin.PersistentVolumes, "", p.disk.PV)
	p.awaitNothingLeft()
}

func (p *play) awaitNothingLeft() {
	p.t.Helper()
	p.await(func(s longhorn.State) bool {
		return s.Volume == nil && s.Attachment == nil && len(s.Engines)+len(s.Replicas) == 0
	})
	p.servedOn()
}

func TestDeletingAVolumeTakesItsClaimAndWaitsForItsInstances(t *testing.T) {
	t.Parallel()
	p := newPlay(t, 3)
	release := p.lh.HoldDeletions()
	p.Must(p.delete(longhorn.Volumes, vol))
	p.rests("deleting healthy on node-1")
	p.AwaitGone(standin.Claims, p.Namespace, p.disk.Claim)
	release()
	p.awaitNothingLeft()
	p.AwaitGone(standin.PersistentVolumes, "", p.disk.PV)
}

func TestCommittingUnderAGuestIsAViolation(t *testing.T) {
	t.Parallel()
	p := newPlay(t, 3)
	p.Truth.RunGuest(standin.Guest{ID: "guest", Name: "guest", Node: p.node(1), Volumes: []string{vol}})
	p.publish(2)
	p.unpublish(1)
	p.settle()
	if got := p.Truth.TakeViolations(); len(got) != 1 || !strings.Contains(got[0], "without its disk") {
		t.Errorf("violations = %q, want the loss of the disk", got)
	}
}

func TestWithoutManagersClaimsCannotBeUpdatedButNodesCan(t *testing.T) {
	t.Parallel()
	p := newPlay(t, 3)
	label := []byte(`{"metadata":{"labels":{"a":"b"}}}`)
	update := func() (claimErr, nodeErr error) {
		_, claimErr = p.Kube.CoreV1().PersistentVolumeClaims(p.Namespace).Patch(p.ctx, p.disk.Claim, types.MergePatchType, label, metav1.PatchOptions{})
		_, nodeErr = p.Kube.CoreV1().Nodes().Patch(p.ctx, p.node(1), types.MergePatchType, label, metav1.PatchOptions{})
		return claimErr, nodeErr
	}
	p.Must(p.lh.StopManagers(p.ctx))
	claimErr, nodeErr := update()
	p.refused(claimErr, http.StatusInternalServerError, `failed calling webhook "validator.longhorn.io"`)
	p.Must(nodeErr)
	if p.lh.Unpublish(p.ctx, vol, p.node(1)) == nil {
		t.Error("Unpublish worked without a manager")
	}
	p.servedOn(1)

	p.Must(p.lh.StartManagers(p.ctx, p.node(3)))
	claimErr, nodeErr = update()
	p.Must(claimErr)
	p.Must(nodeErr)
}

func TestStrippingTheAttachmentObjectDetaches(t *testing.T) {
	t.Parallel()
	p := newPlay(t, 3)
	const strip = `{"metadata":{"finalizers":null}}`
	p.Must(p.patch(longhorn.Attachments, vol, strip))
	p.Must(p.delete(longhorn.Attachments, vol))
	old := p.rests("attached healthy on node-1").Attachment
	if !old.Deleting() {
		t.Fatal("the mutator did not put the finalizer back")
	}
	p.Must(p.patch(longhorn.Attachments, vol, strip))
	p.await(func(s longhorn.State) bool { return s.Attachment != nil && s.Attachment.UID != old.UID })
	p.rests("detached unknown on none")
}

func TestACutOffNodeKeepsServing(t *testing.T) {
	t.Parallel()
	p := newPlay(t, 3)
	p.Machine(p.node(1)).CutOff()
	p.notice(1)
	p.unpublish(1)
	p.publish(2)
	p.settle()
	p.servedOn(1, 2)
	p.die(1)
	p.servedOn(2)
}

func TestARebuildHoldsUpAMigration(t *testing.T) {
	t.Parallel()
	p := newPlay(t, 3)
	finish, err := p.lh.StartRebuild(p.ctx, vol, p.node(3))
	p.Must(err)
	p.request(2)
	p.rests("attached degraded on node-1, migrating to node-2")
	p.servedOn(1)
	finish()
	p.rests("attached healthy on node-1, migrating to node-2")
	p.servedOn(1, 2)
}

func TestAMaintenanceTicketKeepsTheWorkloadOut(t *testing.T) {
	t.Parallel()
	p := newCell(t, 3)
	p.create(longhorn.VolumeOptions{})
	p.Must(p.lh.AddTicket(p.ctx, vol, longhorn.NewTicket("longhorn-ui", longhorn.TicketAPI, p.node(1), true)))
	p.settle()
	p.request(1)
	answer := p.rests("attached healthy on node-1").Attachment.Status.Tickets[longhorn.TicketID(vol, p.node(1))]
	if answer.Satisfied || answer.Conditions[0].Reason != "AttachedWithIncompatibleParameters" {
		t.Errorf("the workload's ticket is answered %+v", answer)
	}
	p.servedOn()
	p.Must(p.lh.RemoveTicket(p.ctx, vol, "longhorn-ui"))
	p.failsClause(0)
	p.servedOn(1)
}

func TestF6SourceEngineDiesMidMigration(t *testing.T) {
	t.Parallel()
	const stuck = "detached unknown on none, migrating to node-2"
	crashed := func(t *testing.T) *play {
		t.Parallel()
		p := newPlay(t, 3)
		p.publish(2)
		p.Must(p.lh.CrashSourceMidMigration(p.ctx, vol))
		p.rests(stuck)
		return p
	}
	t.Run("releasing the target recovers on the source", func(t *testing.T) {
		p := crashed(t)
		p.unpublish(2)
		p.failsClause(0)
	})
	t.Run("releasing the source also takes clearing the field", func(t *testing.T) {
		p := crashed(t)
		p.unpublish(1)
		p.rests(stuck)
		p.Must(p.setMigrationNode(""))
		p.rests("attached healthy on node-2")
	})
}

func TestF7FlapsUntilTheStatusFieldIsBlanked(t *testing.T) {
	t.Parallel()
	p := newCell(t, 3)
	p.create(longhorn.VolumeOptions{})
	p.Must(p.lh.InterruptEngineSwitch(p.ctx, vol, p.node(2)))
	for _, state := range []string{"detaching", "detached", "detaching"} {
		p.await(func(s longhorn.State) bool {
			return s.Volume.Status.State == state && s.Volume.Status.CurrentMigrationNodeID != ""
		})
	}
	p.request(1)
	p.settle()
	p.servedOn()
	p.Must(p.patch(longhorn.Volumes, vol, `{"status":{"currentMigrationNodeID":""}}`, "status"))
	p.failsClause(0)
}

func TestF8TwoActiveEnginesStopEverything(t *testing.T) {
	t.Parallel()
	p := newPlay(t, 3)
	extra, err := p.lh.AddSecondActiveEngine(p.ctx, vol, p.node(2))
	p.Must(err)
	p.unpublish(1)
	p.rests("attached healthy on node-1→none")
	p.servedOn(1, 2)
	p.Must(p.delete(longhorn.Engines, extra))
	p.rests("detached unknown on none")
	p.servedOn()
}

func TestACellCarriesManyVolumes(t *testing.T) {
	p := newCell(t, 3)
	var group errgroup.Group
	group.SetLimit(20)
	for i := range 200 {
		group.Go(func() error {
			disk, err := p.lh.CreateVolume(p.Context(), fmt.Sprint("disk-", i), longhorn.VolumeOptions{ReplicaNodes: p.Nodes[2:]})
			if err != nil {
				return err
			}
			if err := p.lh.Publish(p.Context(), disk.Handle, p.node(1)); err != nil {
				return err
			}
			return p.lh.RolledBack(p.Context(), disk.Handle, p.node(1))
		})
	}
	p.Must(group.Wait())
}
