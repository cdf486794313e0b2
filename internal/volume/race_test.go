package volume_test

import (
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
)

// changing serves one cluster for some requests, and another from then on.
type changing struct {
	before, after vt.Client
	left          int
}

func (c *changing) Resource(resource schema.GroupVersionResource) dynamic.NamespaceableResourceInterface {
	if c.left--; c.left >= 0 {
		return c.before.Resource(resource)
	}
	return c.after.Resource(resource)
}

// atEveryRequest changes the cluster before each request of a step in turn, until
// the step ends first. It gives the step the number of requests so far.
func atEveryRequest(before, after vt.Cluster, step func(requests int, client *changing)) {
	for requests := 0; ; requests++ {
		client := &changing{before: before.Client(), after: after.Client(), left: requests}
		if step(requests, client); client.left >= 0 {
			return
		}
	}
}

var (
	onB    = clusterOf(vt.Node{}, vt.Attached("disk", vt.Using("b")))
	onBoth = clusterOf(vt.Node{}, vt.Attached("disk", vt.Using("b"), vt.Using("a")))
)

func TestAnAttachOrADetachDuringASweepIsNoFinding(t *testing.T) {
	for name, change := range map[string][2]vt.Cluster{"attach": {onB, onBoth}, "detach": {onBoth, onB}} {
		atEveryRequest(change[0], change[1], func(requests int, client *changing) {
			progress := must(eager(belay.Host{Client: client}, nil).Sweep(ctx))
			// A VolumeAttachment read before its pod left is only a detach under way.
			orphaned := slices.Contains(vt.Reasons(progress.Blockers), volume.ReasonOrphaned)
			if orphaned || len(progress.Actions) > 0 || name == "attach" && !progress.Done {
				t.Errorf("%s after %d requests: %+v", name, requests, progress)
			}
		})
	}
}

func TestAnAttachDuringAnInspectionIsNoLostTicket(t *testing.T) {
	atEveryRequest(onB, onBoth, func(requests int, client *changing) {
		host := belay.Host{Client: client}
		blockers := must(must(volume.NewInspector(host, volume.InspectOptions{Backends: backends(host)})).All(ctx))[0].Blockers()
		if slices.Contains(vt.Reasons(blockers), volume.ReasonNotPublished) {
			t.Errorf("after %d requests: %v", requests, blockers)
		}
	})
}

// A new pod takes over a ticket that was left behind, which does not change its version.
// Only one that comes after the very last read may go unseen, and the lock keeps that one out.
func TestAWriteRestsOnReadsMadeJustBeforeIt(t *testing.T) {
	wrote := false
	orphan := vt.Side{Node: "a", Ticket: vt.Alive}
	atEveryRequest(clusterOf(vt.Node{}, vt.Attached("disk", vt.Using("b"), orphan)), onBoth, func(requests int, client *changing) {
		must(eager(belay.Host{Client: client}, nil).Step(ctx, "a"))
		// The fake takes a lock whose name is taken, where a server would refuse it.
		removed := slices.ContainsFunc(client.after.Writes(), func(write clienttesting.Action) bool { return write.GetVerb() != "create" })
		if late := len(client.after.Actions()); removed && late > 1 && len(client.before.Writes()) == 0 {
			t.Errorf("the ticket was removed, although a pod came after %d requests and %d more followed", requests, late)
		}
		wrote = wrote || len(client.before.Writes()) > 0
	})
	if !wrote {
		t.Error("a ticket that stayed unused was not removed")
	}
}

func TestStaleCachesNeitherLicenseAWriteNorMeanReleased(t *testing.T) {
	for name, test := range map[string]struct{ cached, live vt.Cluster }{
		"a ticket that is wanted again": {
			cached: clusterOf(vt.Node{}, vt.Attached("disk", vt.Side{Node: "a", Ticket: vt.Alive})),
			live:   clusterOf(vt.Node{}, vt.Attached("disk", vt.Side{Node: "a", Attachment: vt.Alive, Ticket: vt.Alive, InUse: true})),
		},
		"nothing": {cached: clusterOf(vt.Node{}), live: clusterOf(vt.Node{}, vt.Attached("disk", vt.Using("a")))},
		"only an orphan that has gone": {
			cached: clusterOf(vt.Node{}, vt.Attached("old", vt.Side{Node: "a", Ticket: vt.Alive})),
			live:   clusterOf(vt.Node{}, vt.Disk{Name: "old"}, vt.Attached("disk", vt.Using("a"))),
		},
	} {
		client := test.live.Client()
		host := client.Host()
		host.Caches = test.cached.Caches()
		if progress := must(eager(host, nil).Step(ctx, "a")); progress.Done || len(client.Writes()) > 0 {
			t.Errorf("with %s in the caches: %+v", name, progress)
		}
	}
}
