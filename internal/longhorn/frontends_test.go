package longhorn_test

import (
	"context"
	"slices"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay/internal/longhorn"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

// v2Volume is a volume of the v2 data engine, attached to node a.
type v2Volume struct {
	disk   vt.Disk
	status vt.Fields
	more   []*unstructured.Unstructured
}

func newV2Volume() *v2Volume {
	v := &v2Volume{disk: vt.Attached("disk", vt.Using("a")), status: vt.Fields{"currentEngineNodeID": "a"}}
	v.add("EngineFrontend", "kept", vt.Fields{"nodeID": "a", "active": true, "engineName": v.disk.EngineName(0)}, vt.Fields{"endpoint": "/dev/longhorn/vol-disk"})
	return v
}

func (v *v2Volume) add(kind, name string, spec, status vt.Fields) *unstructured.Unstructured {
	status["currentState"] = "running"
	obj := vt.Object("longhorn.io/v1beta2", kind, vt.Longhorn, name, vt.Fields{"spec": spec, "status": status})
	obj.SetLabels(map[string]string{"longhornvolume": v.disk.Handle()})
	v.more = append(v.more, obj)
	return obj
}

// spare adds what Longhorn is deleting from node b, with its spec.nodeID blanked.
func (v *v2Volume) spare(kind string) {
	vt.Deleting(v.add(kind, "spare", vt.Fields{}, vt.Fields{"ownerID": "b"}), "longhorn.io")
}

func (v *v2Volume) engineOnB() {
	v.disk.Engines[0].Node, v.status["currentEngineNodeID"] = "b", "b"
}

func (v *v2Volume) client() vt.Client {
	objects := vt.Cluster{Nodes: vt.Nodes("a", "b"), Disks: []vt.Disk{v.disk}}.Objects()
	volume := objects[slices.IndexFunc(objects, func(obj *unstructured.Unstructured) bool { return obj.GetKind() == "Volume" })].Object
	volume["spec"].(vt.Fields)["dataEngine"] = "v2"
	for name, value := range v.status {
		volume["status"].(vt.Fields)[name] = value
	}
	return vt.Cluster{}.Client(append(objects, v.more...)...)
}

func TestAV2VolumeIsVerifiedDownToItsFrontend(t *testing.T) {
	kept := func(v *v2Volume, part string) vt.Fields { return v.more[0].Object[part].(vt.Fields) }
	for name, test := range map[string]struct {
		edit           func(*v2Volume)
		onlyOnA, leftB reasons
	}{
		"rolled back":      {edit: func(*v2Volume) {}},
		"a remote engine":  {edit: (*v2Volume).engineOnB},
		"a spare frontend": {func(v *v2Volume) { v.spare("EngineFrontend") }, reasons{longhorn.ReasonFrontendRemains}, reasons{longhorn.ReasonFrontendRemains}},
		"a spare engine":   {func(v *v2Volume) { v.spare("Engine") }, reasons{longhorn.ReasonEngineRemains}, reasons{longhorn.ReasonEngineRemains}},
		"no frontend":      {edit: func(v *v2Volume) { v.more = nil }, onlyOnA: reasons{longhorn.ReasonNotServing}},
		"no device":        {edit: func(v *v2Volume) { kept(v, "status")["endpoint"] = "" }, onlyOnA: reasons{longhorn.ReasonNotServing}},
		"another engine's": {edit: func(v *v2Volume) { kept(v, "spec")["engineName"] = "old" }, onlyOnA: reasons{longhorn.ReasonNotServing}},
	} {
		v := newV2Volume()
		test.edit(v)
		s := must(backendOf(v.client()).Read(context.Background(), v.disk.Handle()))
		want(t, name+": AttachedOnlyTo", s.AttachedOnlyTo("a"), test.onlyOnA...)
		want(t, name+": Detached", s.Detached("b"), test.leftB...)
	}
}

func TestAV2VolumeNeedsNoFrontendBeforeLonghornHasThem(t *testing.T) {
	v := newV2Volume()
	client := v.client()
	client.PrependReactor("list", "enginefrontends", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, apierrors.NewNotFound(action.GetResource().GroupResource(), "")
	})
	want(t, "AttachedOnlyTo", must(backendOf(client).Read(context.Background(), v.disk.Handle())).AttachedOnlyTo("a"))
}

func TestNoEngineIsRemovedThatAV2VolumeMayUse(t *testing.T) {
	for name, test := range map[string]struct {
		edit    func(*v2Volume)
		removed bool
	}{
		"the extra one":       {func(*v2Volume) {}, true},
		"during a switchover": {func(v *v2Volume) { v.status["switchoverState"] = "finalizing" }, false},
		"the remote one":      {func(v *v2Volume) { v.status["currentEngineNodeID"] = "b" }, false},
		"the frontend's":      {func(v *v2Volume) { v.more[0].Object["spec"].(vt.Fields)["engineName"] = v.disk.EngineName(1) }, false},
	} {
		v := newV2Volume()
		v.disk.Engines = append(v.disk.Engines, vt.Engine{Node: "b", Active: true})
		test.edit(v)
		client := v.client()
		repairer := must(longhorn.NewRepairer(client.Host(), backendOf(client), longhorn.RepairOptions{}))
		progress := must(repairer.RemoveExtraEngine(context.Background(), types.NamespacedName{Namespace: vt.Namespace, Name: "disk"}))
		if removed := len(client.Writes()) > 0; removed != test.removed {
			t.Errorf("%s: got %+v", name, progress)
		}
	}
}
