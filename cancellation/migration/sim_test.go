package migration

import (
	"context"
	"flag"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/testsupport/sim"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

var (
	simSeed      = flag.Uint64("sim.seed", 0, "the first seed to simulate")
	simSchedules = flag.Uint64("sim.schedules", 0, "how many seeds to simulate (default 1000, or 100000 with BELAY_LONG)")
	simTrace     = flag.Bool("sim.trace", false, "print each schedule's trace, unshrunk")
)

// What a batch must have seen, or it has not tested that.
var simCoverage = []string{
	"Aborted", "Migrated", "Lost", "Superseded", "FencingRequired", "SourceSilent", "a failure after the switch",
	"deleted a migration", "deleted a pod", "force-deleted a pod", "removed attachment", "removed ticket",
	"released a lock", "a late removal", "set a bar", "lifted a bar", "stopped a barred target", "the policy went from under a bar",
	"a hold kept the policy", "a hold was refused", "swept a hold", "read a stale cache",
}

func TestSimulation(t *testing.T) {
	t.Parallel()
	schedules := *simSchedules
	if schedules == 0 {
		schedules = 1000
		if os.Getenv("BELAY_LONG") != "" {
			schedules = 100_000
		}
	}
	seen, failures, steps := map[string]int{}, map[string]int{}, 0
	for seed := *simSeed; seed < *simSeed+schedules; seed++ {
		schedule := sim.Generate(seed)
		if *simTrace {
			t.Log(story(schedule, simulated))
		}
		result := sim.Run(schedule, simulated)
		for _, what := range result.Seen {
			seen[what]++
		}
		steps += result.Steps
		if result.Violation == "" {
			continue
		}
		if failures[result.Rule]++; failures[result.Rule] == 1 {
			t.Errorf("%s\nReplay it with -sim.seed=%d -sim.schedules=1. Shrunk:\n%s", result.Violation, seed, story(sim.Shrink(schedule, simulated), simulated))
		}
	}
	t.Logf("%d schedules, %d steps; seen: %v; failures: %v", schedules, steps, seen, failures)
	for _, what := range simCoverage {
		if schedules >= 1000 && seen[what] == 0 {
			t.Errorf("no schedule got as far as %q", what)
		}
	}
}

func story(schedule sim.Schedule, program sim.Program) string {
	return schedule.String() + "\n" + strings.Join(sim.Replay(schedule, program).Trace, "\n")
}

func TestASimulationRepeatsItself(t *testing.T) {
	t.Parallel()
	for seed := range uint64(30) {
		if first, second := story(sim.Generate(seed), simulated), story(sim.Generate(seed), simulated); first != second {
			t.Fatalf("seed %d ran as\n%s\nand then as\n%s", seed, first, second)
		}
	}
}

// swapSides has a step take the target for the source, and the source for the target.
func swapSides(p *pass) {
	if p.vmi == nil || p.facts.target == "" {
		return
	}
	other := map[string]string{p.facts.source: p.facts.target, p.facts.target: p.facts.source}
	p.facts.source, p.facts.target = p.facts.target, p.facts.source
	p.vmi.Status.NodeName = other[p.vmi.Status.NodeName]
	if state := p.state(); state != nil {
		swapped := *state
		swapped.SourceNode, swapped.TargetNode = state.TargetNode, state.SourceNode
		p.vmi.Status.MigrationState = &swapped
	}
	for _, pod := range p.pods {
		if p.ours(pod) {
			delete(pod.Labels, kubevirt.LabelMigrationUID)
		} else {
			pod.Labels[kubevirt.LabelMigrationUID] = string(p.subject.UID)
		}
	}
}

func TestTheSimulationCatchesSwappedSides(t *testing.T) {
	t.Parallel()
	confused := func(env sim.Environment) func(context.Context, sim.Look) error {
		c, err := simulatedController(env)
		if err != nil {
			t.Fatal(err)
		}
		return func(ctx context.Context, look sim.Look) error { return quickStep(ctx, c, look, swapSides) }
	}
	for seed := range uint64(1000) {
		schedule := sim.Generate(seed)
		rule := sim.Run(schedule, confused).Rule
		if !strings.Contains(rule, "holds the guest") {
			continue
		}
		shrunk := sim.Shrink(schedule, confused)
		t.Logf("seed %d, shrunk from %d events: %s", seed, len(schedule.Events), story(shrunk, confused))
		for i := range shrunk.Events {
			shorter := sim.Schedule{Setup: shrunk.Setup, Events: slices.Concat(shrunk.Events[:i], shrunk.Events[i+1:])}
			if sim.Run(shorter, confused).Rule == rule {
				t.Errorf("it also fails without event %d", i)
			}
		}
		if sim.Run(shrunk, confused).Rule != rule {
			t.Error("the shrunk schedule does not fail")
		}
		return
	}
	t.Error("no schedule had the guest's pod deleted")
}
