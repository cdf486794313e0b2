package volume_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
)

type reasons = []belay.Reason

var ctx = context.Background()

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func want(t *testing.T, what string, blockers []belay.Blocker, reasons ...belay.Reason) {
	t.Helper()
	if got := vt.Reasons(blockers); !slices.Equal(got, reasons) {
		t.Errorf("%s: got %v, want %v", what, blockers, reasons)
	}
}

func backends(host belay.Host) []volume.Backend {
	return []volume.Backend{must(longhorn.New(host, longhorn.Options{}))}
}

func eager(host belay.Host, evidence fencing.Reader) *volume.Releaser {
	return must(volume.NewReleaser(host, volume.ReleaseOptions{Backends: backends(host), Evidence: evidence, DeleteAttachments: true, RemoveOrphans: true}))
}

func clusterOf(a vt.Node, disks ...vt.Disk) vt.Cluster {
	a.Name = "a"
	return vt.Cluster{Nodes: []vt.Node{a, {Name: "b"}}, Disks: disks}
}

func idle(node string) vt.Side { return vt.Side{Node: node, Attachment: vt.Alive, Ticket: vt.Alive} }

func TestNames(t *testing.T) {
	// As Longhorn 1.11.3 computed it.
	const recorded = "csi-72d2e2069991f6685dd23d759b8218dc2646bb63b5c55ae962994d755bcb846c"
	if got := kube.AttachmentName(vt.Driver, "vol", "node-1"); got != recorded {
		t.Errorf("got the attachment name %s", got)
	}
	if got := kube.AttacherFinalizer(vt.Driver); got != "external-attacher/driver-longhorn-io" {
		t.Errorf("got the finalizer %s", got)
	}
}

func TestClaimsAreToldApart(t *testing.T) {
	claim := func(name, pv string) *unstructured.Unstructured {
		return vt.Object("v1", "PersistentVolumeClaim", vt.Namespace, name, vt.Fields{"spec": vt.Fields{"volumeName": pv}})
	}
	nfs := vt.Object("v1", "PersistentVolume", "", "pv-nfs", vt.Fields{"spec": vt.Fields{"claimRef": vt.Fields{"namespace": vt.Namespace, "name": "nfs"}}})
	client := clusterOf(vt.Node{}, vt.Disk{Name: "bound"}, vt.Disk{Name: "lost", NoPV: true}).
		Client(claim("new", ""), claim("pretender", "pv-bound"), claim("nfs", "pv-nfs"), nfs)
	claims := must(must(volume.NewReader(client.Host())).Claims(ctx, vt.Namespace, "bound", "lost", "new", "pretender", "nfs", "none"))
	var got []volume.ClaimState
	for _, claim := range claims {
		got = append(got, claim.State)
	}
	if fmt.Sprint(got) != "[Bound PVMissing Unbound Unbound NotCSI Missing]" {
		t.Errorf("got %v", got)
	}
	if bound := volume.Bound(claims); len(bound) != 1 || bound[0].Handle != "vol-bound" {
		t.Errorf("got the volumes %v", bound)
	}
}

// Its volume may still be attached, so it must not pass for one that never had any.
func TestAClaimThatGoesBetweenTwoReadsIsMissing(t *testing.T) {
	claim := vt.Object("v1", "PersistentVolumeClaim", vt.Namespace, "going", vt.Fields{"spec": vt.Fields{"volumeName": "pv"}})
	claim.SetUID("its-own")
	for uid, want := range map[string]volume.ClaimState{"its-own": volume.ClaimMissing, "a-namesake's": volume.ClaimUnbound} {
		released := vt.Object("v1", "PersistentVolume", "", "pv", vt.Fields{
			"spec":   vt.Fields{"claimRef": vt.Fields{"namespace": vt.Namespace, "name": "going", "uid": uid}},
			"status": vt.Fields{"phase": "Released"},
		})
		claims := must(must(volume.NewReader(vt.Cluster{}.Client(claim, released).Host())).Claims(ctx, vt.Namespace, "going"))
		if claims[0].State != want {
			t.Errorf("released from the claim with the UID %s: got %s, want %s", uid, claims[0].State, want)
		}
	}
}

func TestAVolumeIsFoundAfterItsClaimAndItsAttachmentHaveGone(t *testing.T) {
	left := func(name, claim, uid string) *unstructured.Unstructured {
		return vt.Object("v1", "PersistentVolume", "", name, vt.Fields{"spec": vt.Fields{
			"csi": vt.Fields{"driver": vt.Driver, "volumeHandle": name}, "claimRef": vt.Fields{"namespace": vt.Namespace, "name": claim, "uid": uid},
		}})
	}
	client := clusterOf(vt.Node{}, vt.Disk{Name: "bound"}).Client(left("left", "gone", "1"), left("reserved", "gone", ""), left("foreign", "other", "2"))
	volumes := must(must(volume.NewReader(client.Host())).Volumes(ctx, vt.Namespace, "bound", "gone"))
	if len(volumes) != 2 || volumes[0].Handle != "vol-bound" || volumes[1].Handle != "left" {
		t.Errorf("got %v", volumes)
	}
}

func TestStepOnOneNode(t *testing.T) {
	mounted := vt.Side{Node: "a", Attachment: vt.Alive, Ticket: vt.Alive, InUse: true}
	held := reasons{longhorn.ReasonTicketRemains, longhorn.ReasonStillAttached, longhorn.ReasonEngineRemains}
	for name, test := range map[string]struct {
		node   vt.Node
		side   vt.Side
		want   reasons
		action string
	}{
		"a pod":                 {vt.Node{}, vt.Using("a"), reasons{belay.ReasonPodRunning}, ""},
		"a pod on a fenced one": {vt.Node{Fenced: true}, vt.Using("a"), reasons{belay.ReasonPodRunning}, ""},
		"a pod on a dead one":   {vt.Node{NotReady: true}, vt.Using("a"), reasons{belay.ReasonFencingRequired}, ""},
		"mounted":               {vt.Node{}, mounted, reasons{volume.ReasonStillMounted}, ""},
		"no plugin":             {vt.Node{NoPlugin: true}, mounted, reasons{volume.ReasonPluginMissing}, ""},
		"tainted, not fenced":   {vt.Node{NotReady: true, Tainted: true}, mounted, reasons{belay.ReasonFencingRequired}, ""},
		"fenced, not tainted":   {vt.Node{NotReady: true, Fenced: true}, mounted, reasons{volume.ReasonTaintMissing}, "delete"},
		"fenced and tainted":    {vt.Node{Fenced: true, Tainted: true}, mounted, reasons{volume.ReasonDetachPending}, "delete"},
		"unmounted":             {vt.Node{}, idle("a"), reasons{volume.ReasonDetachPending}, ""},
		"unmounted, not Ready":  {vt.Node{NotReady: true}, idle("a"), reasons{volume.ReasonDetachPending}, ""},
		"node gone":             {vt.Node{Gone: true}, idle("a"), reasons{volume.ReasonNodeGone, belay.ReasonFencingRequired}, ""},
		"detaching":             {vt.Node{}, vt.Side{Node: "a", Attachment: vt.Ending, Ticket: vt.Alive}, append(reasons{volume.ReasonDetaching}, held...), ""},
		"orphaned":              {vt.Node{}, vt.Side{Node: "a", Ticket: vt.Alive}, append(reasons{volume.ReasonOrphaned}, held...), "remove ticket"},
		"orphaned, and mounted": {vt.Node{}, vt.Side{Node: "a", Ticket: vt.Alive, InUse: true}, reasons{volume.ReasonOrphaned, volume.ReasonStillMounted}, ""},
		"orphaned on a dead one": {
			vt.Node{NotReady: true}, vt.Side{Node: "a", Ticket: vt.Alive}, append(reasons{volume.ReasonOrphaned, belay.ReasonFencingRequired}, held...), "",
		},
		"detached by force, not fenced": {vt.Node{NotReady: true}, vt.Side{Node: "a", InUse: true}, reasons{belay.ReasonFencingRequired}, ""},
		"Longhorn lags":                 {vt.Node{}, vt.Side{Node: "a"}, held[1:], ""},
	} {
		cluster := clusterOf(test.node, vt.Attached("disk", test.side), vt.Attached("bystander", vt.Using("b")))
		progress := must(eager(cluster.Client().Host(), cluster).Step(ctx, "a"))
		want(t, name, progress.Blockers, test.want...)
		action := ""
		for _, made := range progress.Actions {
			action += made.Verb
		}
		if action != test.action || progress.Done {
			t.Errorf("%s: got %+v, want the action %q", name, progress, test.action)
		}
	}
}

func TestAMountOnlyDriverHoldsNothing(t *testing.T) {
	cluster := clusterOf(vt.Node{}, vt.Disk{Name: "share", Sides: []vt.Side{{Node: "a", Pod: vt.Alive}}})
	cluster.NoLonghorn = true
	if progress := must(eager(cluster.Client().Host(), nil).Step(ctx, "a")); !progress.Done {
		t.Errorf("got %+v", progress)
	}
}

func TestInspect(t *testing.T) {
	with := func(disk vt.Disk, edit func(*vt.Disk)) vt.Disk { edit(&disk); return disk }
	used := vt.Attached("disk", vt.Using("a"))
	for name, test := range map[string]struct {
		disk vt.Disk
		want reasons
	}{
		"in use":          {used, nil},
		"migrating":       {vt.Attached("disk", vt.Using("a"), vt.Using("b")), nil},
		"attached twice":  {vt.Attached("disk", idle("a"), vt.Using("b")), reasons{volume.ReasonAttachedTwice, volume.ReasonDetachPending}},
		"left on both":    {vt.Attached("disk", idle("a"), idle("b")), reasons{volume.ReasonAttachedTwice, volume.ReasonDetachPending}},
		"a lost ticket":   {vt.Attached("disk", vt.Side{Node: "a", Pod: vt.Alive, Attachment: vt.Alive}), reasons{volume.ReasonNotPublished}},
		"attaching":       {vt.Disk{Name: "disk", Sides: []vt.Side{{Node: "a", Pod: vt.Alive}}}, reasons{volume.ReasonAttaching}},
		"deleted in use":  {with(used, func(d *vt.Disk) { d.ClaimDeleting = true }), reasons{volume.ReasonClaimInUse}},
		"a finished user": {vt.Disk{Name: "disk", ClaimDeleting: true, Sides: []vt.Side{{Node: "a", Pod: vt.Ended}}}, reasons{volume.ReasonClaimInUse}},
		"deleted, unused": {vt.Disk{Name: "disk", ClaimDeleting: true}, reasons{finalizer.ReasonFinalizerPending}},
		"no backend disk": {with(used, func(d *vt.Disk) { d.NoVolume = true }), reasons{volume.ReasonBackendVolumeMissing}},
	} {
		client := clusterOf(vt.Node{}, test.disk).Client()
		inspector := must(volume.NewInspector(client.Host(), volume.InspectOptions{Backends: backends(client.Host())}))
		want(t, name+": All", must(inspector.All(ctx))[0].Blockers(), test.want...)
		want(t, name+": Claims", must(inspector.Claims(ctx, vt.Namespace, "disk"))[0].Blockers(), test.want...)
		if writes := client.Writes(); len(writes) > 0 {
			t.Errorf("%s: wrote %v", name, writes)
		}
	}
}

func TestASweepSeesWhatTheStorageHasYetToFinish(t *testing.T) {
	spareEngine := vt.Attached("disk", vt.Using("a"))
	spareEngine.Engines = append(spareEngine.Engines, vt.Engine{})
	for name, test := range map[string]struct {
		disk vt.Disk
		want reasons
	}{
		"a migration": {vt.Attached("disk", vt.Using("a"), vt.Using("b")), nil},
		"a rollback": {
			vt.Attached("disk", vt.Using("a"), vt.Side{Node: "b"}),
			reasons{longhorn.ReasonMigrating, longhorn.ReasonEngineRemains, longhorn.ReasonReplicaRemains},
		},
		"what is on no node": {spareEngine, reasons{longhorn.ReasonEngineRemains, longhorn.ReasonReplicaRemains}},
		"a detach":           {vt.Attached("disk", vt.Side{Node: "a"}), reasons{longhorn.ReasonStillAttached, longhorn.ReasonEngineRemains}},
		"the driver's part":  {vt.Disk{Name: "disk", Sides: []vt.Side{{Node: "a", Attachment: vt.Ending}}}, reasons{volume.ReasonDetaching}},
	} {
		client := clusterOf(vt.Node{}, test.disk).Client()
		progress := must(eager(client.Host(), nil).Sweep(ctx))
		want(t, name, progress.Blockers, test.want...)
		if progress.Done != (test.want == nil) || progress.RequeueAfter > time.Second || len(client.Writes()) > 0 {
			t.Errorf("%s: got %+v, after %v", name, progress, client.Writes())
		}
	}
}

func TestAnAttachmentWithoutItsPVIsNeverDeleted(t *testing.T) {
	disk := vt.Attached("disk", idle("a"))
	disk.NoPV = true
	client := clusterOf(vt.Node{}, disk).Client()
	progress := must(eager(client.Host(), nil).Step(ctx, "a"))
	if !slices.Contains(vt.Reasons(progress.Blockers), volume.ReasonPVMissing) || len(client.Writes()) > 0 {
		t.Errorf("got %+v and the writes %v", progress, client.Writes())
	}
}

func TestADiskIsInUseThroughAnyOfItsPVs(t *testing.T) {
	alias := vt.Object("v1", "PersistentVolume", "", "alias", vt.Fields{"spec": vt.Fields{"csi": vt.Fields{"driver": vt.Driver, "volumeHandle": "vol-disk"}}})
	client := clusterOf(vt.Node{}, vt.Attached("disk", vt.Side{Node: "a", Pod: vt.Alive, Attachment: vt.Alive, Ticket: vt.Alive})).Client(alias)
	want(t, "Step", must(eager(client.Host(), nil).Step(ctx, "a")).Blockers, belay.ReasonPodRunning)
	if writes := client.Writes(); len(writes) > 0 {
		t.Errorf("wrote %v", writes)
	}
}

func TestTheDetachedGuardJudgesTheDiskThatWasAttached(t *testing.T) {
	disk := vt.Disk{Name: "disk", Sides: []vt.Side{{Node: "a", Attachment: vt.Ending}}}
	cluster := clusterOf(vt.Node{NotReady: true, Fenced: true}, disk)
	host := cluster.Client().Host()
	objects := cluster.Objects()
	attachment := objects[slices.IndexFunc(objects, func(obj *unstructured.Unstructured) bool { return obj.GetName() == disk.AttachmentName("a") })]
	check := func(backends ...volume.Backend) []belay.Blocker {
		return must(must(volume.NewInspector(host, volume.InspectOptions{Backends: backends, Evidence: cluster})).DetachedGuard().Check(ctx, attachment))
	}
	want(t, "detached", check(backends(host)...))
	want(t, "with no backend", check(), volume.ReasonUnverified)
	attachment.SetName(vt.Disk{Name: "earlier"}.AttachmentName("a"))
	want(t, "once its PersistentVolume names another disk", check(backends(host)...), volume.ReasonUnverified)
}

func TestRequestsDoNotGrowWithVolumes(t *testing.T) {
	requests := func(volumes int) int {
		cluster := clusterOf(vt.Node{NotReady: true, Fenced: true})
		for i := range volumes {
			cluster.Disks = append(cluster.Disks, vt.Attached(fmt.Sprint("disk-", i), vt.Using("a")))
		}
		client := cluster.Client()
		releaser := eager(client.Host(), cluster)
		if got := len(must(releaser.Step(ctx, "a")).Blockers); got != volumes {
			t.Errorf("got %d blockers for %d volumes", got, volumes)
		}
		must(releaser.Sweep(ctx))
		return len(client.Actions())
	}
	if one, many := requests(1), requests(100); one != many {
		t.Errorf("one volume took %d requests, and a hundred took %d", one, many)
	}
}

// Whichever read fails, the answer is unknown: no removal, and not done.
func TestAFailedReadLicensesNothing(t *testing.T) {
	cluster := clusterOf(vt.Node{}, vt.Attached("disk", vt.Using("b"), vt.Side{Node: "a", Ticket: vt.Alive}))
	for failing := 0; ; failing++ {
		client, requests, removedAfter := cluster.Client(), 0, 0
		client.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
			if patch, ok := action.(clienttesting.PatchAction); ok && strings.Contains(string(patch.GetPatch()), "attachmentTickets") {
				removedAfter = requests
			}
			requests++
			return requests == failing+1 && removedAfter == 0, nil, apierrors.NewServiceUnavailable("try later")
		})
		progress, err := eager(client.Host(), nil).Step(ctx, "a")
		if err == nil {
			if removedAfter == 0 || failing != removedAfter {
				t.Errorf("the failure of request %d of %d was swallowed: %+v", failing+1, requests, progress)
			}
			return
		}
		if progress.Done || removedAfter > 0 {
			t.Fatalf("request %d failed, and yet: %+v, %v", failing+1, progress, client.Writes())
		}
	}
}

type unreadable struct{}

func (unreadable) Evidence(context.Context, string) (*fencing.Evidence, error) {
	return nil, errors.New("no answer")
}

func TestBadInput(t *testing.T) {
	host := clusterOf(vt.Node{}, vt.Attached("disk", idle("a"))).Client().Host()
	second := func(_ any, err error) error { return err }
	for cause, err := range map[string]error{
		"Client is nil":       second(volume.NewReleaser(belay.Host{}, volume.ReleaseOptions{})),
		"needs a backend":     second(volume.NewReleaser(host, volume.ReleaseOptions{RemoveOrphans: true})),
		"backend is nil":      second(volume.NewInspector(host, volume.InspectOptions{Backends: []volume.Backend{nil}})),
		"two volume backends": second(volume.NewInspector(host, volume.InspectOptions{Backends: append(backends(host), backends(host)...)})),
		"name is empty":       second(eager(host, nil).Step(ctx, "")),
		"no answer":           second(eager(host, unreadable{}).Step(ctx, "a")),
	} {
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error with %q", err, cause)
		}
	}
}

func TestAnImpossibleNameIsMissingAndHidesNoOtherClaim(t *testing.T) {
	odd := vt.Object("v1", "PersistentVolumeClaim", vt.Namespace, "odd", vt.Fields{"spec": vt.Fields{"volumeName": "a/b"}})
	client := clusterOf(vt.Node{}, vt.Disk{Name: "bound"}).Client(odd)
	client.PrependReactor("get", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return strings.Contains(action.(clienttesting.GetAction).GetName(), "/"), nil, errors.New("invalid resource name")
	})
	for name, want := range map[string]volume.ClaimState{"odd": volume.ClaimPVMissing, "c/d": volume.ClaimMissing} {
		claims, err := must(volume.NewReader(client.Host())).Claims(ctx, vt.Namespace, name, "bound")
		if err != nil || claims[0].State != want || claims[1].State != volume.ClaimBound {
			t.Errorf("%s: got %v, %v", name, claims, err)
		}
	}
}
