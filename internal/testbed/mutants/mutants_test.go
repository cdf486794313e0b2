// Package mutants_test shows that the safety checks can fail: it takes each guard
// out of the library in turn, and expects a test to notice.
package mutants_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed/checkout"
)

// mutant is one edit, with paths from the root of the checkout.
type mutant struct {
	guard          string
	file, old, new string
	// pkg and run select the test that must fail.
	pkg, run string
}

var mutants = slices.Concat(
	storageGuards,
	engineGuards,
	driverGuards,
	migrationGuards,
	fencingGuards,
	volumeGuards,
	finalizerGuards,
	backupGuards,
	evacuationGuards,
)

func (m mutant) apply(t *testing.T) (path, mutated string) {
	t.Helper()
	path, err := checkout.Path(m.file)
	if err != nil {
		t.Fatal(err)
	}
	source, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if n := strings.Count(string(source), m.old); n != 1 {
		t.Fatalf("%s has %q %d times, not once: bring the mutant up to date", m.file, m.old, n)
	}
	return path, strings.Replace(string(source), m.old, m.new, 1)
}

func TestEachMutantStillApplies(t *testing.T) {
	for _, m := range mutants {
		t.Run(m.guard, func(t *testing.T) { m.apply(t) })
	}
}

func TestEachMutantIsCaught(t *testing.T) {
	if os.Getenv("BELAY_MUTANTS") == "" {
		t.Skip("compiles the library once for each guard: run make mutants")
	}
	for _, m := range mutants {
		t.Run(m.guard, func(t *testing.T) {
			t.Parallel()
			test := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay(t, m), "-vet=off", "-failfast", "-count=1", "-run", m.run)
			if strings.HasPrefix(m.pkg, "internal/testbed") {
				test.Env = append(os.Environ(), "BELAY_LONG=1")
			}
			var err error
			if test.Dir, err = checkout.Path(m.pkg); err != nil {
				t.Fatal(err)
			}
			output, _ := test.CombinedOutput()
			// A mutant that does not compile has shown nothing.
			_, failure, caught := strings.Cut(string(output), "--- FAIL: ")
			if !caught {
				t.Fatalf("no test failed:\n%s", output)
			}
			t.Logf("caught by %.400s", failure)
		})
	}
}

// overlay has the go command read the mutated file, so the checkout stays as it is.
func overlay(t *testing.T, m mutant) string {
	original, mutated := m.apply(t)
	dir := t.TempDir()
	source, index := filepath.Join(dir, "mutant.go"), filepath.Join(dir, "overlay.json")
	replacements, err := json.Marshal(struct{ Replace map[string]string }{map[string]string{original: source}})
	if err != nil {
		t.Fatal(err)
	}
	for path, content := range map[string][]byte{source: []byte(mutated), index: replacements} {
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return index
}
