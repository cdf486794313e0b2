package migration

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/testsupport/sim"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// Each case has a step see the VMI as if belay lacked one rule.
func TestTheSimulationCatchesAStoppedWinner(t *testing.T) {
	t.Parallel()
	const source, target, network = 0, 1, 7
	do := func(kind sim.Kind, whom uint8) []sim.Event { return []sim.Event{{Kind: kind, A: whom, B: target}} }
	settle := []sim.Event{{Kind: sim.Move, B: target, C: 100}}
	unreported := slices.Concat(
		do(sim.Migrate, 0), do(sim.Toggle, network), settle, do(sim.PostCopy, 0), do(sim.ToggleHandler, source), do(sim.ToggleHandler, target),
		do(sim.EvictHotplugPod, 0), settle, do(sim.Step, 0), do(sim.Wait, 2), do(sim.Step, 0),
	)
	overtaken := slices.Concat(
		do(sim.Migrate, 0), do(sim.ToggleHandler, target), settle, do(sim.ToggleKubelet, target), do(sim.Abort, 0), do(sim.ToggleHandler, target), settle,
	)
	believeController := func(_ *pass, state *kubevirt.MigrationState) { state.FailureReason = "a handler's" }
	stopEarly := func(p *pass, state *kubevirt.MigrationState) { p.migration, state.Failed = nil, true }
	for name, tc := range map[string]struct {
		release   sim.Release
		events    []sim.Event
		misread   func(*pass, *kubevirt.MigrationState)
		violation string
	}{
		"if 1.8's controller is believed":         {sim.KubeVirt18, unreported, believeController, "which holds the guest"},
		"if 1.9's controller is believed":         {sim.KubeVirt19, unreported, believeController, "which holds the guest"},
		"if a target is stopped before its ports": {sim.KubeVirt17, overtaken, stopEarly, "which belay had deleted"},
	} {
		careless := func(env sim.Environment) func(context.Context, sim.Look) error {
			c, err := simulatedController(env)
			if err != nil {
				t.Fatal(err)
			}
			return func(ctx context.Context, look sim.Look) error {
				return quickStep(ctx, c, look, func(p *pass) {
					vmi, state := *p.vmi, *p.state()
					p.vmi, vmi.Status.MigrationState = &vmi, &state
					tc.misread(p, &state)
				})
			}
		}
		schedule := sim.Schedule{Setup: sim.Setup{Release: tc.release, Processes: 1}, Events: tc.events}
		if !strings.HasSuffix(sim.Run(schedule, careless).Violation, tc.violation) {
			t.Errorf("%s, no guest is lost: %s", name, story(schedule, careless))
		}
		if sim.Run(schedule, simulated).Violation != "" {
			t.Errorf("%s: it fails with the rule too: %s", name, story(schedule, simulated))
		}
	}
}
