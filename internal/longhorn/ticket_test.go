package longhorn_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/longhorn"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

// removeFromB removes the ticket of a migration's target.
func removeFromB(side vt.Side, prepare func(vt.Client)) (belay.Progress, vt.Client) {
	side.Node, side.Ticket = "b", vt.Alive
	disk := vt.Attached("disk", vt.Using("a"), side)
	client := vt.Cluster{Nodes: vt.Nodes("a", "b"), Disks: []vt.Disk{disk}}.Client()
	prepare(client)
	backend, ctx := backendOf(client), context.Background()
	return must(backend.RemoveTicket(ctx, must(backend.Read(ctx, disk.Handle())), "b", longhorn.RollBack)), client
}

func TestATicketStaysWhileItsNodeMayUseIt(t *testing.T) {
	for name, side := range map[string]vt.Side{
		"a VolumeAttachment": {Attachment: vt.Alive},
		// It may go at any moment, and another take its name.
		"a deleted VolumeAttachment": {Attachment: vt.Ending},
		"a mount":                    {InUse: true},
	} {
		progress, client := removeFromB(side, func(vt.Client) {})
		if !slices.Equal(vt.Reasons(progress.Blockers), []belay.Reason{longhorn.ReasonRemovalRefused}) || len(client.Writes()) > 0 {
			t.Errorf("with %s: %+v, after %v", name, progress, client.Writes())
		}
	}
}

func TestWithoutTheRightToLockNoTicketIsRemoved(t *testing.T) {
	progress, client := removeFromB(vt.Side{}, func(client vt.Client) {
		client.PrependReactor("create", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
			return true, nil, apierrors.NewForbidden(action.GetResource().GroupResource(), "", errors.New("no role allows it"))
		})
	})
	if !slices.Equal(vt.Reasons(progress.Blockers), []belay.Reason{belay.ReasonForbidden}) || len(client.Writes()) != 1 {
		t.Errorf("got %+v, after %v", progress, client.Writes())
	}
}

func TestALockIsReleasedWhereLonghornTakesOnlyTheRemoval(t *testing.T) {
	_, holder := removeFromB(vt.Side{}, func(vt.Client) {})
	left := holder.Writes()[0].(clienttesting.CreateAction).GetObject().(*unstructured.Unstructured)
	for _, inUse := range []bool{false, true} {
		disk := vt.Attached("disk", vt.Using("a"), vt.Side{Node: "b", Ticket: vt.Alive, InUse: inUse})
		client := vt.Cluster{Nodes: vt.Nodes("a", "b"), Disks: []vt.Disk{disk}}.
			Client(vt.Object(left.GetAPIVersion(), left.GetKind(), "", left.GetName(), left.Object))
		removed := false
		client.PrependReactor("patch", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
			removed = removed || strings.Contains(string(action.(clienttesting.PatchAction).GetPatch()), disk.AttachmentName("b")+`":null`)
			return !removed, nil, errors.New(`admission webhook "validator.longhorn.io" denied the request: cannot have second CSI ticket`)
		})
		progress := must(backendOf(client).Unlock(context.Background(), disk.Handle(), "b"))
		if progress.Done == inUse || removed == inUse || slices.Contains(vt.Reasons(progress.Blockers), longhorn.ReasonRemovalRefused) != inUse {
			t.Errorf("in use %t: got %+v, after %v", inUse, progress, client.Writes())
		}
	}
}

func TestATicketThatOutlivesItsVolumeIsLeftAlone(t *testing.T) {
	s := longhorn.State{Name: "vol", Presence: longhorn.NoSuchVolume, Tickets: []longhorn.Ticket{csi("a")}}
	if actions, _ := s.PlanRemoval("a", longhorn.Commit); len(actions) > 0 {
		t.Errorf("got %v", actions)
	}
	want(t, "Detached", s.Detached("a"), longhorn.ReasonTicketRemains)
}
