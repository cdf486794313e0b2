package main

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
)

// The test binary is also the program, so that the race detector covers it.
const asProgram = "BELAY_TEST_RUN_MAIN"

var programEnv = []string{asProgram + "=1", "GORACE=halt_on_error=1"}

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt", "longhorn", "harvester", "snapshots", "medik8s", "inventory", "images"}})
}

func controller(roles []string, args ...string) rig.Command {
	return rig.Command{Program: os.Args[0], Env: programEnv, Roles: roles, Args: args}
}

// execute runs the program to its end, and returns all that it printed.
func execute(t *testing.T, args ...string) (string, error) {
	cmd := exec.CommandContext(t.Context(), os.Args[0], args...)
	cmd.Env = append(os.Environ(), programEnv...)
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func newSite(t *testing.T) *rig.Site {
	t.Parallel()
	return rig.NewSite(testbed.NewCell(t, testbed.CellOptions{}))
}

func terminate(t *testing.T, c *rig.Controller) {
	t.Helper()
	if err := c.Signal(syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	if err := c.Wait(); err != nil {
		t.Errorf("after SIGTERM: %v", err)
	}
}

func exists(cancellation.Token) bool { return true }

func expectAborted(t *testing.T, token cancellation.Token, cause cancellation.CauseKind) {
	t.Helper()
	if token.Outcome != cancellation.Aborted || token.Cause.Kind != cause {
		t.Errorf("got %s by %s, want Aborted by %s", token.Outcome, token.Cause.Kind, cause)
	}
}
