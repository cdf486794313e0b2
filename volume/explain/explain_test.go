package explain_test

import (
	"context"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/longhorn"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
	"github.com/belay-k8s/belay/volume/explain"
)

type reasons = []belay.Reason

var ctx = context.Background()

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func key(name string) types.NamespacedName {
	return types.NamespacedName{Namespace: vt.Namespace, Name: name}
}

func explainer(cluster vt.Cluster, more ...*unstructured.Unstructured) *explain.Explainer {
	return must(explain.New(cluster.Client(more...).Host(), explain.Options{Evidence: cluster}))
}

func want(t *testing.T, what string, tree *explain.Tree, reasons ...belay.Reason) {
	t.Helper()
	if got := vt.Reasons(tree.AllBlockers()); !slices.Equal(got, reasons) {
		t.Errorf("%s: got %v, want %v, in\n%s", what, got, reasons, tree)
	}
}

func TestNodeShowsOnlyWhatIsOnIt(t *testing.T) {
	cluster := vt.Cluster{
		Nodes: []vt.Node{{Name: "busy"}, {Name: "empty"}, {Name: "dead", NotReady: true}, {Name: "gone", Gone: true}},
		Disks: []vt.Disk{
			vt.Attached("one", vt.Using("busy")),
			vt.Attached("two", vt.Using("dead")),
			vt.Attached("three", vt.Side{Node: "gone", Attachment: vt.Alive, Ticket: vt.Alive}),
		},
	}
	for node, reasons := range map[string]reasons{
		"busy":  {belay.ReasonPodRunning},
		"empty": nil,
		"dead":  {belay.ReasonFencingRequired},
		"gone":  {belay.ReasonFencingRequired, longhorn.ReasonManagerDown, volume.ReasonNodeGone},
	} {
		tree := must(explainer(cluster).Node(ctx, node))
		if want(t, node, tree, reasons...); len(tree.Children) != min(1, len(reasons)) {
			t.Errorf("%s has %d volumes", node, len(tree.Children))
		}
	}
}

func TestAVolumeIsDrawnFromTheHighestLayerThatIsLeft(t *testing.T) {
	orphan := vt.Attached("disk", vt.Side{Node: "a", Ticket: vt.Alive})
	orphan.NoPV = true
	inline := vt.Object("storage.k8s.io/v1", "VolumeAttachment", "", "inline", vt.Fields{"spec": vt.Fields{"attacher": "other", "nodeName": "a"}})
	tree := must(explainer(vt.Cluster{Nodes: vt.Nodes("a"), Disks: []vt.Disk{orphan}}, inline).Node(ctx, "a"))
	if len(tree.Children) != 2 || tree.Children[0].Object.Kind != "Volume.longhorn.io" || tree.Children[1].Object.Name != "inline" {
		t.Errorf("got\n%s", tree)
	}
}

func TestALockThatOutlivedItsVolumeIsDrawn(t *testing.T) {
	disk := vt.Disk{Name: "deleted"}
	stored := lh.Lock{Namespace: vt.Longhorn, Volume: disk.Handle(), Node: "a"}.Object(disk.AttachmentName("a"))
	lock := vt.Object("storage.k8s.io/v1", "VolumeAttachment", "", stored.Name, must(runtime.DefaultUnstructuredConverter.ToUnstructured(stored)))
	e := explainer(vt.Cluster{Nodes: vt.Nodes("a")}, lock)
	want(t, "node a", must(e.Node(ctx, "a")), volume.ReasonLocked)
	if got := lines(must(e.Status(ctx, ""))); len(got) > 0 {
		t.Errorf("nothing waits for the lock, and the status has %q", got)
	}
}

func TestWithoutLonghornAClaimEndsAtItsAttachment(t *testing.T) {
	cluster := vt.Cluster{Nodes: vt.Nodes("a"), Disks: []vt.Disk{vt.Attached("disk", vt.Using("a"))}, NoLonghorn: true}
	tree := must(explainer(cluster).Claim(ctx, key("disk")))
	if want(t, "Claim", tree); !strings.Contains(tree.String(), "VolumeAttachment csi-") || strings.Contains(tree.String(), "Ticket") {
		t.Errorf("got\n%s", tree)
	}
}

func TestATreeSurvivesJSON(t *testing.T) {
	cluster := vt.Cluster{Nodes: vt.Nodes("a", "b"), Disks: []vt.Disk{vt.Attached("disk", vt.Using("a"), vt.Side{Node: "b", Ticket: vt.Alive})}}
	tree := must(explainer(cluster).Claim(ctx, key("disk")))
	var back explain.Tree
	if err := json.Unmarshal(must(json.Marshal(tree)), &back); err != nil || !reflect.DeepEqual(tree, &back) || len(back.AllBlockers()) == 0 {
		t.Errorf("got %v and\n%s", err, &back)
	}
}

func TestTextFromTheClusterCannotDriveATerminal(t *testing.T) {
	tree := explain.Tree{Object: belay.Ref{Kind: "Pod", Name: "a"}, Status: "\x1b[2J\nRunning"}
	if got := tree.String(); got != `Pod a (\x1b[2J\nRunning)`+"\n" {
		t.Errorf("got %q", got)
	}
}

func TestAbsenceIsToldFromIgnoranceAndBadInput(t *testing.T) {
	cluster := vt.Cluster{Nodes: vt.Nodes("a")}
	ask := func(e *explain.Explainer, name string) map[string]error {
		errs := map[string]error{}
		_, errs["Claim"] = e.Claim(ctx, key(name))
		_, errs["VM"] = e.VM(ctx, key(name))
		_, errs["Migration"] = e.Migration(ctx, key(name))
		_, errs["Node"] = e.Node(ctx, name)
		return errs
	}
	for method, err := range ask(explainer(cluster), "none") {
		if !apierrors.IsNotFound(err) {
			t.Errorf("%s of nothing: %v", method, err)
		}
	}
	for method, err := range ask(explainer(cluster), "Not/A name") {
		if err == nil || apierrors.IsNotFound(err) || !strings.Contains(err.Error(), "Not/A name") {
			t.Errorf("%s of a malformed name: %v", method, err)
		}
	}

	client := cluster.Client()
	client.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if resource := action.GetResource().GroupResource(); resource.Group == "kubevirt.io" {
			return true, nil, apierrors.NewNotFound(resource, "")
		}
		return action.GetResource().Resource != "pods", nil, apierrors.NewServiceUnavailable("try later")
	})
	errs := ask(must(explain.New(client.Host(), explain.Options{})), "none")
	for method, cause := range map[string]string{"Claim": "try later", "Node": "try later", "VM": "not installed", "Migration": "not installed"} {
		if err := errs[method]; err == nil || apierrors.IsNotFound(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want an error with %q", method, err, cause)
		}
	}
}
