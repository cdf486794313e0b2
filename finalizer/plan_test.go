package finalizer_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
)

func removes(obj finalizer.Object, name string) []finalizer.Removal {
	return []finalizer.Removal{{Object: obj, Finalizer: name}}
}

func TestWrongPlansAreRefused(t *testing.T) {
	a := finalizer.Object{Resource: claims, Name: "a", UID: "a"}
	b := finalizer.Object{Resource: claims, Name: "b", UID: "b"}
	awaitA, awaitB := []finalizer.Object{a}, []finalizer.Object{b}
	for want, stages := range map[string][]finalizer.Stage{
		"no stage":                 nil,
		"no name":                  {{Await: awaitA}},
		"removes nothing and":      {{Name: "x"}},
		"never be checked":         {{Name: "x", Await: awaitA, Guard: passes}},
		"no UID":                   {{Name: "x", Await: []finalizer.Object{{Resource: claims, Name: "a"}}}},
		"not a finalizer's name":   {{Name: "x", Remove: removes(a, "two words")}},
		`two stages are named "x"`: {{Name: "x", Await: awaitA}, {Name: "x", Await: awaitB}},
		"not in the plan":          {{Name: "x", Await: awaitA, After: []string{"y"}}},
		"cycle: x after x":         {{Name: "x", Await: awaitA, After: []string{"x"}}},
		"cycle: x after y after x": {{Name: "x", Await: awaitA, After: []string{"y"}}, {Name: "y", Await: awaitB, After: []string{"x"}}},
		`cycle: "x" awaits`:        {{Name: "x", Await: awaitA}, {Name: "y", Remove: removes(a, mine)}},
		"removed twice":            {{Name: "x", Remove: removes(a, mine)}, {Name: "y", Remove: removes(a, mine)}},
		"awaited twice":            {{Name: "x", Await: awaitA}, {Name: "y", Await: awaitA}},
	} {
		if _, err := finalizer.NewPlan(stages...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestAnUnguardedOverrideStopsAPlanBeforeItsFirstWrite(t *testing.T) {
	client := newCluster()
	obj := client.add(claims, "data", anHour, mine, theirs)
	plan := must(finalizer.NewPlan(finalizer.Stage{Name: "x", Remove: removes(obj, mine)}, finalizer.Stage{Name: "y", Remove: removes(obj, theirs)}))
	editor := must(finalizer.NewEditor(belay.Host{Client: client}, finalizer.Options{Own: []string{mine}, Allow: []string{theirs}}))
	if _, err := editor.Step(context.Background(), plan); err == nil || len(client.finalizers(obj)) != 2 {
		t.Errorf("error %v, finalizers %v", err, client.finalizers(obj))
	}
}

func TestADryRunShowsTheWholePlan(t *testing.T) {
	client := newCluster()
	vmi, claim := client.add(vmis, "vm1", anHour, theirs), client.add(claims, "data", anHour, mine)
	plan := must(finalizer.NewPlan(
		finalizer.Stage{Name: "compute", Guard: passes, Remove: removes(vmi, theirs), Await: []finalizer.Object{vmi}},
		finalizer.Stage{Name: "storage", Remove: removes(claim, mine)},
	))
	editor := must(finalizer.NewEditor(belay.Host{Client: client}, finalizer.Options{Own: []string{mine}, Allow: []string{theirs}, DryRun: true}))
	progress := must(editor.Step(context.Background(), plan))
	if progress.Done || len(progress.Actions) != 2 || len(progress.Blockers) != 0 {
		t.Errorf("got %+v", progress)
	}
	if len(client.finalizers(vmi))+len(client.finalizers(claim)) != 2 || len(client.events) != 0 {
		t.Error("a dry run wrote")
	}
}

// Guards waver, writes fail, and each step is taken by a new process.
func TestRandomPlansRunInOrder(t *testing.T) {
	for seed := range int64(100) {
		rng, client := rand.New(rand.NewSource(seed)), newCluster()
		passed := map[string]bool{}
		guard := finalizer.Guard{Why: "the dice say so", Check: func(_ context.Context, obj *unstructured.Unstructured) ([]belay.Blocker, error) {
			if passed[obj.GetName()] = rng.Intn(3) > 0; passed[obj.GetName()] {
				return nil, nil
			}
			return []belay.Blocker{{Reason: belay.ReasonPodRunning}}, nil
		}}
		stages := make([]finalizer.Stage, 1+rng.Intn(5))
		for i := range stages {
			stages[i] = finalizer.Stage{Name: fmt.Sprint(i), Guard: guard}
			for j := range 1 + rng.Intn(2) {
				name := []string{mine, theirs, finalizer.Hold("test")}[rng.Intn(3)]
				stages[i].Remove = append(stages[i].Remove, removes(client.add(claims, fmt.Sprintf("%d-%d", i, j), anHour, name), name)...)
			}
			if i > 0 {
				stages[i].After = []string{fmt.Sprint(rng.Intn(i))}
			}
		}
		listed := slices.Clone(stages)
		rng.Shuffle(len(listed), func(i, j int) { listed[i], listed[j] = listed[j], listed[i] })
		plan := must(finalizer.NewPlan(listed...))
		order := plan.Order()
		pending := func(stage finalizer.Stage) bool {
			return slices.ContainsFunc(stage.Remove, func(r finalizer.Removal) bool { return len(client.finalizers(r.Object)) > 0 })
		}

		client.PrependReactor("patch", "*", func(action k8stesting.Action) (bool, runtime.Object, error) {
			name := action.(k8stesting.PatchAction).GetName()
			own := stages[name[0]-'0']
			for _, other := range stages {
				earlier := slices.Contains(own.After, other.Name) || slices.Index(order, other.Name) < slices.Index(order, own.Name)
				if earlier && pending(other) {
					t.Fatalf("seed %d: stage %s started before %s in %v", seed, own.Name, other.Name, order)
				}
			}
			if !passed[name] {
				t.Fatalf("seed %d: %s was written although its guard blocked", seed, name)
			}
			return rng.Intn(4) == 0, nil, errors.New("the connection broke")
		})
		for steps, done := 0, false; !done; steps++ {
			editor := must(finalizer.NewEditor(belay.Host{Client: client}, finalizer.Options{Own: []string{mine}, Allow: []string{theirs}}))
			progress, _ := editor.Step(context.Background(), plan)
			if done = progress.Done; done == slices.ContainsFunc(stages, pending) || steps > 200 {
				t.Fatalf("seed %d, step %d: %+v", seed, steps, progress)
			}
		}
	}
}
