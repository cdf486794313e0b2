package migration

import (
	"slices"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/testsupport/sim"
)

// The policy goes before each request in turn of the step that would stop a barred target.
// Only the VMI's read and the deletion itself may come too late for the step to notice.
func TestThePolicyIsProbedLast(t *testing.T) {
	t.Parallel()
	deletes := func(request int) bool {
		schedule := sim.Schedule{Setup: sim.Setup{Release: sim.KubeVirt17, Processes: 1, Variant: 1, Policy: sim.PolicyComesAndGoes}, Events: []sim.Event{
			{Kind: sim.Migrate}, {Kind: sim.HandOff}, {Kind: sim.Abort}, {Kind: sim.StepStalling, B: uint8(request), C: 1}, {Kind: sim.TogglePolicy},
		}}
		result := sim.Replay(schedule, simulated)
		if result.Violation != "" {
			t.Fatal(story(schedule, simulated))
		}
		stop := slices.IndexFunc(result.Trace, func(line string) bool { return strings.HasSuffix(line, "the faults stop") })
		index := func(text string) int {
			return slices.IndexFunc(result.Trace[:stop], func(line string) bool { return strings.HasSuffix(line, text) })
		}
		return index("launcher-1: deleted by belay") > index("the policy is in force: false")
	}
	var unnoticed []int
	for request := 1; request < 100; request++ {
		if deletes(request) {
			unnoticed = append(unnoticed, request)
		}
	}
	if len(unnoticed) != 2 {
		t.Errorf("the target was deleted though the policy had gone before the requests %v", unnoticed)
	}
}
