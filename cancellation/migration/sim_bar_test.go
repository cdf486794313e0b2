package migration

import (
	"context"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testsupport/sim"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// earlyAbort has the events follow an abort that sets the bar if it can.
func earlyAbort(fate sim.Policy, events ...sim.Event) sim.Schedule {
	return sim.Schedule{
		Setup:  sim.Setup{Release: sim.KubeVirt17, Processes: 1, Variant: 1, Policy: fate},
		Events: append([]sim.Event{{Kind: sim.Migrate}, {Kind: sim.HandOff}, {Kind: sim.Abort}}, events...),
	}
}

// patches sees each patch, and may claim to have sent it.
type patches struct {
	dynamic.Interface
	dynamic.NamespaceableResourceInterface
	resource string
	skips    func(resource string, dryRun bool) bool
}

func (c patches) Resource(resource schema.GroupVersionResource) dynamic.NamespaceableResourceInterface {
	c.NamespaceableResourceInterface, c.resource = c.Interface.Resource(resource), resource.Resource
	return c
}

func (c patches) Namespace(namespace string) dynamic.ResourceInterface {
	c.NamespaceableResourceInterface = c.NamespaceableResourceInterface.Namespace(namespace).(dynamic.NamespaceableResourceInterface)
	return c
}

func (c patches) Patch(ctx context.Context, name string, kind types.PatchType, body []byte, opts metav1.PatchOptions, _ ...string) (*unstructured.Unstructured, error) {
	if c.skips(c.resource, len(opts.DryRun) > 0) {
		claimed := &unstructured.Unstructured{}
		claimed.SetFinalizers([]string{policy.Pin})
		return claimed, nil
	}
	return c.NamespaceableResourceInterface.Patch(ctx, name, kind, body, opts)
}

func patching(skips func(resource string, dryRun bool) bool) sim.Program {
	return func(env sim.Environment) func(context.Context, sim.Look) error {
		env.Host.Client = patches{Interface: env.Host.Client, skips: skips}
		return simulated(env)
	}
}

// The policy, or its binding, is deleted before each request in turn of the step that would
// stop a barred target, and after the last.
func TestThePolicyIsHeldUntilTheTargetHasStopped(t *testing.T) {
	t.Parallel()
	unheld := patching(func(resource string, _ bool) bool { return strings.HasPrefix(resource, "validatingadmission") })
	seen, caught := map[string]bool{}, false
	for request := range uint8(40) {
		for object := range uint8(2) {
			schedule := earlyAbort(sim.PolicyComesAndGoes, sim.Event{Kind: sim.StepStalling, B: request, C: 1}, sim.Event{Kind: sim.TogglePolicy, A: object})
			result := sim.Run(schedule, simulated)
			if result.Violation != "" {
				t.Fatal(story(schedule, simulated))
			}
			stopped, kept := slices.Contains(result.Seen, "stopped a barred target"), slices.Contains(result.Seen, "a hold kept the policy")
			seen["stopped"], seen["left"] = seen["stopped"] || stopped && kept, seen["left"] || !stopped
			caught = caught || sim.Run(schedule, unheld).Violation != ""
		}
	}
	if !seen["stopped"] || !seen["left"] || !caught {
		t.Errorf("the target was %v; with no hold, a violation was found: %t", seen, caught)
	}
}

// The API server begins to delete the binding before the abort, and ends after its steps.
func TestADeletionThatFoundNoFinalizerHarmsNoGuest(t *testing.T) {
	t.Parallel()
	step, deletion := sim.Event{Kind: sim.Step}, sim.Event{Kind: sim.TogglePolicy, A: 1}
	schedule := earlyAbort(sim.PolicyUnpinned, step, step, deletion)
	schedule.Events = slices.Insert(schedule.Events, 0, deletion)
	if result := sim.Run(schedule, simulated); result.Violation != "" || slices.Contains(result.Seen, "stopped a barred target") {
		t.Error(story(schedule, simulated))
	}
}

func TestTheBarIsProbedOnceForEachWrite(t *testing.T) {
	t.Parallel()
	step := sim.Event{Kind: sim.Step}
	for fate, want := range map[sim.Policy]struct{ probes, dryHolds int }{sim.PolicyStays: {2, 2}, sim.NoPolicy: {0, 1}, sim.PolicyOutOfReach: {0, 1}, sim.PolicyUnpinned: {0, 2}} {
		dryRuns := map[bool]int{}
		result := sim.Run(earlyAbort(fate, step, step, step, step, step), patching(func(resource string, dryRun bool) bool {
			if dryRun {
				dryRuns[resource == kubevirt.VMIs.GVR.Resource]++
			}
			return false
		}))
		if dryRuns[true] != want.probes || dryRuns[false] != want.dryHolds || result.Violation != "" || slices.Contains(result.Seen, "set a bar") != (fate == sim.PolicyStays) {
			t.Errorf("policy %d: %d probes and %d trials of the hold, want %v; %+v", fate, dryRuns[true], dryRuns[false], want, result)
		}
	}
}

func TestAStepReleasesTheHoldOfAVMIThatHasGone(t *testing.T) {
	t.Parallel()
	result := sim.Run(earlyAbort(sim.PolicyStays, sim.Event{Kind: sim.Step}, sim.Event{Kind: sim.DeleteVMI}), simulated)
	if result.Violation != "" || !slices.Contains(result.Seen, "stopped a barred target") || slices.Contains(result.Seen, "lifted a bar") || slices.Contains(result.Seen, "swept a hold") {
		t.Errorf("got %+v", result)
	}
}
