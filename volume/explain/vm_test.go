package explain_test

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
	"github.com/belay-k8s/belay/volume/explain"
)

// scene is VM "vm1" in the middle of migration "mig", from node a to node b. A
// test sets what has gone to nil.
type scene struct {
	vt.Cluster
	vm, vmi, migration, source, target *unstructured.Unstructured
	// state is the VMI's migrationState.
	state vt.Fields
}

func newScene() *scene {
	s := &scene{
		Cluster: vt.Cluster{Nodes: vt.Nodes("a", "b")},
		state:   vt.Fields{"migrationUid": "uid-mig", "sourceNode": "a", "targetNode": "b", "targetDirectMigrationNodePorts": vt.Fields{"1": int64(1)}},
	}
	object := func(kind, name string, content vt.Fields) *unstructured.Unstructured {
		return vt.Object("kubevirt.io/v1", kind, vt.Namespace, name, content)
	}
	s.vm = object("VirtualMachine", "vm1", vt.Fields{})
	s.vmi = object("VirtualMachineInstance", "vm1", vt.Fields{"status": vt.Fields{"phase": "Running", "nodeName": "a", "migrationState": s.state}})
	s.migration = object("VirtualMachineInstanceMigration", "mig", vt.Fields{"spec": vt.Fields{"vmiName": "vm1"}, "status": vt.Fields{"phase": "Running"}})
	s.migration.SetLabels(map[string]string{"kubevirt.io/vmi-name": "vm1"})
	s.source, s.target = podOf(s.vmi, "source", "a", "virt-launcher"), podOf(s.vmi, "target", "b", "virt-launcher")
	set(s.target, "uid-mig", "metadata", "labels", "kubevirt.io/migrationJobUID")
	set(s.target, "mig", "metadata", "annotations", "kubevirt.io/migrationJobName")
	return s
}

func podOf(owner *unstructured.Unstructured, name, node, component string) *unstructured.Unstructured {
	pod := vt.Object("v1", "Pod", vt.Namespace, name, vt.Fields{"spec": vt.Fields{"nodeName": node}, "status": vt.Fields{"phase": "Running"}})
	pod.SetLabels(map[string]string{"kubevirt.io": component})
	pod.SetOwnerReferences([]metav1.OwnerReference{{Kind: owner.GetKind(), Name: owner.GetName(), UID: owner.GetUID(), Controller: ptr.To(true)}})
	return pod
}

func set(obj *unstructured.Unstructured, value any, path ...string) {
	if err := unstructured.SetNestedField(obj.Object, value, path...); err != nil {
		panic(err)
	}
}

func (s *scene) explainer(more ...*unstructured.Unstructured) *explain.Explainer {
	for _, obj := range []*unstructured.Unstructured{s.vm, s.vmi, s.migration, s.source, s.target} {
		if obj != nil {
			more = append(more, obj)
		}
	}
	return explainer(s.Cluster, more...)
}

func TestWhatBlocksAVMAndItsMigration(t *testing.T) {
	abort := func(s *scene) { vt.Deleting(s.migration, "kubevirt.io/migrationJobFinalize") }
	for name, test := range map[string]struct {
		edit func(*scene)
		want reasons
		says string
	}{
		"transferring":    {func(*scene) {}, nil, "Pod default/target (Running, on b)"},
		"no VM":           {func(s *scene) { s.vm = nil }, nil, "VirtualMachineInstance default/vm1"},
		"aborting":        {abort, reasons{explain.ReasonAbortPending}, "virt-handler on node a has not confirmed"},
		"before ports":    {func(s *scene) { abort(s); delete(s.state, "targetDirectMigrationNodePorts") }, reasons{explain.ReasonAbortPending}, "node b prepares"},
		"in post-copy":    {func(s *scene) { abort(s); s.state["mode"] = "PostCopy" }, reasons{explain.ReasonAbortPending}, "Stopping either pod kills the guest"},
		"aborted":         {func(s *scene) { abort(s); s.state["failed"] = true }, reasons{explain.ReasonAbortPending}, "virt-controller has yet to end it"},
		"leftover target": {func(s *scene) { s.migration, s.state["failed"] = nil, true }, reasons{explain.ReasonTargetLeftover}, "the guest is on node a"},
		"stripped":        {func(s *scene) { s.migration = nil }, reasons{explain.ReasonStateOpen, "GuestUnlocated"}, "virt-handler on node a"},
		"failed with the guest on the target": {
			func(s *scene) {
				s.migration, s.state["failed"], s.state["targetNodeDomainReadyTimestamp"] = nil, true, "2030-01-01T00:00:00Z"
			},
			reasons{"GuestUnlocated"}, "Stop no launcher",
		},
		"failed in post-copy": {
			func(s *scene) { s.migration, s.state["failed"], s.state["mode"] = nil, true, "PostCopy" }, reasons{"GuestUnlocated"}, "Stop no launcher",
		},
		"failed by virt-controller alone": {
			func(s *scene) {
				s.migration, s.state["failed"], s.state["completed"], s.state["sourcePod"] = nil, true, true, "source"
			},
			reasons{"GuestUnlocated"}, "Stop no launcher",
		},
		"a target that won": {
			func(s *scene) {
				s.migration, s.source, s.state["completed"] = nil, nil, true
				set(s.vmi, "b", "status", "nodeName")
			},
			nil, "(Running, on b)",
		},
		"outlived its VMI": {func(s *scene) { abort(s); s.vmi, s.source, s.target = nil, nil, nil }, reasons{finalizer.ReasonFinalizerPending}, "migrationJobFinalize"},
		"dead target":      {func(s *scene) { s.Nodes[1].NotReady = true }, reasons{belay.ReasonFencingRequired}, "pod target may still run"},
		"fenced target":    {func(s *scene) { s.Nodes[1].Fenced = true }, reasons{belay.ReasonPodRunning}, "Force-delete"},
		"stopping":         {func(s *scene) { vt.Deleting(s.target) }, reasons{belay.ReasonPodRunning}, "has yet to stop"},
		"no room": {
			func(s *scene) {
				set(s.target, "", "spec", "nodeName")
				set(s.target, []any{vt.Fields{"type": "PodScheduled", "status": "False", "message": "0/2 nodes"}}, "status", "conditions")
			},
			reasons{explain.ReasonUnschedulable}, "0/2 nodes",
		},
	} {
		s := newScene()
		test.edit(s)
		e := s.explainer()
		for _, tree := range []*explain.Tree{must(e.VM(ctx, key("vm1"))), must(e.Migration(ctx, key("mig")))} {
			if want(t, name, tree, test.want...); !strings.Contains(tree.String(), test.says) {
				t.Errorf("%s: %q is not in\n%s", name, test.says, tree)
			}
		}
	}
}

func TestAVMsDisksAreFoundInItsSpecAndItsPods(t *testing.T) {
	uses := func(claim string) []any {
		return []any{vt.Fields{"name": claim, "persistentVolumeClaim": vt.Fields{"claimName": claim}}}
	}
	s := newScene()
	s.Disks = []vt.Disk{{Name: "hot"}, {Name: "theirs"}}
	set(s.vm, uses("absent"), "spec", "template", "spec", "volumes")
	hotplug := podOf(s.source, "hotplug", "a", "hotplug-disk")
	set(hotplug, uses("hot"), "spec", "volumes")
	stranger := podOf(vt.Object("kubevirt.io/v1", "VirtualMachineInstance", vt.Namespace, "vm2", vt.Fields{}), "stranger", "a", "virt-launcher")
	set(stranger, uses("theirs"), "spec", "volumes")

	tree := must(s.explainer(hotplug, stranger).VM(ctx, key("vm1")))
	want(t, "VM", tree, volume.ReasonClaimMissing, volume.ReasonAttaching)
	if text := tree.String(); strings.Contains(text, "stranger") || strings.Contains(text, "theirs") {
		t.Errorf("another VM shows in\n%s", text)
	}
}

func TestAVMThatKubeVirtWillNotStartSaysWhichClaimsToPutBack(t *testing.T) {
	s := newScene()
	s.vmi, s.migration, s.source, s.target = nil, nil, nil, nil
	set(s.vm, []any{vt.Fields{"type": "ManualRecoveryRequired", "status": "True"}}, "status", "conditions")
	moved := vt.Fields{"volumeName": "root", "sourcePVCInfo": vt.Fields{"claimName": "old"}, "destinationPVCInfo": vt.Fields{"claimName": "new"}}
	set(s.vm, []any{moved}, "status", "volumeUpdateState", "volumeMigrationState", "migratedVolumes")
	tree := must(s.explainer().VM(ctx, key("vm1")))
	if want(t, "VM", tree, "ManualRecoveryRequired"); !strings.Contains(tree.String(), `claim "old" in volume "root"`) {
		t.Errorf("the original claim is not named in\n%s", tree)
	}
}
