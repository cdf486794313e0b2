package kubevirt

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/belay-k8s/belay/internal/kube"
)

// read decodes a recorded object as belay would a live one. It is nil if the
// snapshot has none.
func read[T any](t *testing.T, resource kube.Resource[T], snapshot, file string) *T {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(snapshot, file))
	if os.IsNotExist(err) {
		return nil
	}
	obj := &unstructured.Unstructured{}
	if err == nil {
		text, err = yaml.ToJSON(text)
	}
	if err == nil {
		err = json.Unmarshal(text, obj)
	}
	if err != nil {
		t.Fatalf("%s: %v", file, err)
	}
	view, err := resource.Decode(obj)
	if err != nil {
		t.Fatal(err)
	}
	return view
}

func flags(all map[string]bool) string {
	var set []string
	for name, on := range all {
		if on {
			set = append(set, name)
		}
	}
	slices.Sort(set)
	return strings.Join(set, " ")
}

func describeState(s *MigrationState) string {
	if s == nil {
		return "none"
	}
	return flags(map[string]bool{
		"ports": len(s.TargetPorts) > 0, "started": s.Start != nil, "ended": s.End != nil, "arrived": s.TargetDomainReady != nil,
		"completed": s.Completed, "failed": s.Failed && s.FailureReason != "", "asked": s.AbortRequested,
		"aborted": s.AbortStatus == "Succeeded", "post-copy": s.PostCopy(),
	})
}

func TestViewsOfRecordedSnapshots(t *testing.T) {
	upstream := os.Getenv("BELAY_UPSTREAM")
	if upstream == "" {
		t.Skip("needs the recordings: set BELAY_UPSTREAM")
	}
	const aborted = "aborted asked ended failed ports started"
	wanted := map[string]struct {
		phase Phase
		state string
	}{
		"01-running":                     {PhaseRunning, "ports started"},
		"01-succeeded":                   {PhaseSucceeded, "arrived completed ended ports started"},
		"02-scheduling":                  {PhaseScheduling, "none"},
		"03-deleted-in-preparingtarget":  {PhasePreparingTarget, ""},
		"03-deleted-in-targetready":      {PhaseTargetReady, "ports"},
		"04-aborted":                     {"", aborted},
		"05-stuck-source-handler-silent": {PhaseRunning, "asked ports started"},
		"06-stuck-target-node-dead":      {PhasePending, aborted},
		"07-finalizer-stripped":          {"", "asked ports started"},
		"07-next-migration-pending":      {PhasePending, "asked ports started"},
		"08-target-pod-deleted":          {"", "asked ports started"},
		"09-evacuation-running":          {PhaseRunning, "ports started"},
		"10-stuck-both-nodes-dead":       {PhaseFailed, "ports started"},
	}
	for name, want := range wanted {
		t.Run(name, func(t *testing.T) {
			expect := func(what string, got, want any) {
				t.Helper()
				if fmt.Sprint(got) != fmt.Sprint(want) {
					t.Errorf("%s = %v, want %v", what, got, want)
				}
			}
			snapshot := filepath.Join(upstream, "observed/kubevirt/objects", name)
			vmi, evacuee := read(t, VMIs, snapshot, "vmi.yaml"), read(t, VMIs, snapshot, "vmi.yaml")
			if vmi == nil {
				t.Fatal("the snapshot has no VMI")
			}
			const claims = "[vm1-data vm1-root]"
			node, state, evacuating, ended := "node-1", vmi.Status.MigrationState, name[:2] == "09", name[:2] == "10"
			if want.phase == PhaseSucceeded {
				node = "node-2"
			}
			expect("the node", []string{vmi.Status.NodeName, evacuee.Status.NodeName, vmi.Labels[LabelNodeName]}, []string{node, node, node})
			expect("Final and Ending", []bool{vmi.Final(), evacuee.Ending()}, []bool{ended, ended})
			expect("Claims", Claims(vmi, nil), claims)
			expect("MigrationBytes", vmi.MigrationBytes(), 1<<30)
			expect("the state", describeState(state), want.state)
			migratable, _ := evacuee.Migratable()
			expect("Migratable and Marked", []bool{migratable, evacuee.Marked()}, []bool{true, evacuating})
			expect("the eviction strategy", evacuee.Spec.EvictionStrategy, EvictLiveMigrate)
			if state != nil {
				c := state.Configuration
				expect("the sides", []string{state.SourceNode, state.TargetNode}, "[node-1 node-2]")
				expect("the configuration", []any{*c.CompletionTimeoutPerGiB, *c.ProgressTimeout, *c.AllowPostCopy, *c.AllowWorkloadDisruption, c.NodeDrainTaintKey},
					[]any{150, 150, false, false, DefaultDrainTaintKey})
			}

			m := read(t, Migrations, snapshot, "vmim.yaml")
			expect("a migration exists", m != nil, want.phase != "")
			if m != nil {
				expect("the phase", []Phase{m.Status.Phase, m.Status.Transitions[len(m.Status.Transitions)-1].Phase}, []Phase{want.phase, want.phase})
				expect("its VMI", []string{m.Spec.VMIName, m.Labels[LabelVMIName]}, []string{vmi.Name, vmi.Name})
				expect("its finalizer", slices.Contains(m.Finalizers, FinalizerMigration), !m.Final())
				expect("it is an evacuation", m.Annotations[AnnotationEvacuation] == node, evacuating)
				expect("the VMI's state is its own", vmi.StateOf(m.UID) != nil, want.phase != PhasePending && want.phase != PhaseScheduling)
				expect("it has a copy of the state", m.State() != nil, m.Final())
			}

			source, target := read(t, kube.Pods, snapshot, "source-pod.yaml"), read(t, kube.Pods, snapshot, "target-pod.yaml")
			for _, pod := range slices.DeleteFunc([]*corev1.Pod{source, target}, func(pod *corev1.Pod) bool { return pod == nil }) {
				expect("the pod's VMI", []any{ControllerUID(pod), pod.Labels[LabelCreatedBy]}, []any{vmi.UID, vmi.UID})
				expect("the pod's claims", Claims(nil, []*corev1.Pod{pod}), claims)
				expect("it is a target", []bool{pod.Labels[LabelMigrationUID] != "", pod.Annotations[AnnotationMigrationName] != ""}, []bool{pod == target, pod == target})
			}
			if state != nil && source != nil {
				expect("the source pod", state.SourcePod, source.Name)
			}
			if state != nil && target != nil {
				expect("the target's migration", target.Labels[LabelMigrationUID], state.MigrationUID)
			}
			if vm := read(t, VMs, snapshot, "vm.yaml"); vm != nil {
				expect("the VM", []any{vm.UID, vm.Spec.RunStrategy, vm.Spec.Template.Spec.Claims()}, []any{ControllerUID(vmi), "Always", claims})
				expect("its status", []any{vm.Status.Created, vm.Status.Ready, vm.Status.PrintableStatus, vm.Status.Conditions[0]}, "[true true Migrating {Ready True  }]")
			}
		})
	}
}
