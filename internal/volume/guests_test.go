package volume_test

import (
	"errors"
	"slices"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/longhorn"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
	"github.com/belay-k8s/belay/volume/explain"
)

// hotplugged returns a VMI on node a that has "disk" hotplugged, and its launchers on
// both nodes. A side's pod stands for its hotplug pod.
func hotplugged(node vt.Node, phase string, sides ...vt.Side) (vt.Cluster, vt.Client) {
	claim := vt.Fields{"name": "disk", "persistentVolumeClaim": vt.Fields{"claimName": "disk", "hotpluggable": true}}
	vmi := vt.Object("kubevirt.io/v1", "VirtualMachineInstance", vt.Namespace, "vm1", vt.Fields{
		"spec": vt.Fields{"volumes": []any{claim}}, "status": vt.Fields{"phase": "Running", "nodeName": "a"},
	})
	objects := []*unstructured.Unstructured{vmi}
	for _, side := range sides {
		pod := vt.Object("v1", "Pod", vt.Namespace, "launcher-"+side.Node, vt.Fields{"spec": vt.Fields{"nodeName": side.Node}, "status": vt.Fields{"phase": phase}})
		pod.SetLabels(map[string]string{"kubevirt.io": "virt-launcher"})
		pod.SetOwnerReferences([]metav1.OwnerReference{{Kind: vmi.GetKind(), Name: vmi.GetName(), UID: vmi.GetUID(), Controller: ptr.To(true)}})
		objects = append(objects, pod)
	}
	cluster := clusterOf(node, vt.Attached("disk", sides...))
	return cluster, cluster.Client(objects...)
}

func TestAHotpluggedDiskStaysWithItsGuest(t *testing.T) {
	claim := types.NamespacedName{Namespace: vt.Namespace, Name: "disk"}
	for name, test := range map[string]struct {
		sides []vt.Side
		want  reasons
	}{
		"with its pod":             {[]vt.Side{vt.Using("a")}, nil},
		"without":                  {[]vt.Side{idle("a")}, reasons{volume.ReasonDiskUnmounted}},
		"without, mid-migration":   {[]vt.Side{idle("a"), vt.Using("b")}, reasons{volume.ReasonDiskUnmounted}},
		"with only its ticket":     {[]vt.Side{{Node: "a", Ticket: vt.Alive}, vt.Using("b")}, reasons{volume.ReasonDiskUnmounted}},
		"without the target's pod": {[]vt.Side{vt.Using("a"), idle("b")}, nil},
	} {
		_, client := hotplugged(vt.Node{}, "Running", test.sides...)
		host := client.Host()
		releaser := eager(host, nil)
		want(t, name+": Sweep", must(releaser.Sweep(ctx)).Blockers, test.want...)
		explainer := must(explain.New(host, explain.Options{}))
		want(t, name+": the claim", must(explainer.Claim(ctx, claim)).AllBlockers(), test.want...)
		want(t, name+": the VM", must(explainer.VM(ctx, types.NamespacedName{Namespace: vt.Namespace, Name: "vm1"})).AllBlockers(), test.want...)

		reader := must(volume.NewReader(host))
		repairer := must(longhorn.NewRepairer(host, must(longhorn.New(host, longhorn.Options{})), longhorn.RepairOptions{}))
		for _, side := range test.sides {
			on := must(reader.Attachments(ctx, side.Node, volume.Bound(must(reader.Claims(ctx, claim.Namespace, claim.Name)))...))[0]
			if on.Unused() || must(releaser.Step(ctx, side.Node)).Done {
				t.Errorf("%s: node %s counts as free of the disk", name, side.Node)
			}
			must(repairer.KeepOnly(ctx, claim, side.Node))
		}
		if writes := client.Writes(); len(writes) > 0 {
			t.Errorf("%s: wrote %v", name, writes)
		}
	}
}

func TestAHotpluggedDiskGoesAfterItsLauncher(t *testing.T) {
	cluster, client := hotplugged(vt.Node{NotReady: true, Fenced: true}, "Failed", idle("a"))
	if progress := must(eager(client.Host(), cluster).Step(ctx, "a")); len(progress.Actions) != 1 {
		t.Errorf("got %+v", progress)
	}
}

func TestNothingIsReleasedWhileGuestsCannotBeRead(t *testing.T) {
	_, client := hotplugged(vt.Node{}, "Running", idle("a"))
	client.PrependReactor("list", "virtualmachineinstances", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, apierrors.NewForbidden(action.GetResource().GroupResource(), "", errors.New("no role allows it"))
	})
	progress := must(eager(client.Host(), nil).Step(ctx, "a"))
	if !slices.Contains(vt.Reasons(progress.Blockers), belay.ReasonForbidden) || len(client.Writes()) > 0 {
		t.Errorf("got %+v, after %v", progress, client.Writes())
	}
}
