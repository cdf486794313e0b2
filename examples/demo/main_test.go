package main

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/belay-k8s/belay/internal/testbed"
)

// "make demo" shows that the scenes pass. These tests are of its other endings.

const asProgram = "BELAY_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

const idleController = "echo msg=Started; while :; do sleep 1; done"

func TestCtrlCLeavesNothing(t *testing.T) {
	testbed.Long(t)
	expectEnd(t, idleController, syscall.SIGINT, 130, "Interrupted.")
}

func TestAKillLeavesNothing(t *testing.T) {
	testbed.Long(t)
	expectEnd(t, idleController, syscall.SIGKILL, -1, "")
}

func TestAFailureIsReported(t *testing.T) {
	testbed.Long(t)
	expectEnd(t, "echo broken; exit 1", 0, 1, "The demo failed")
}

// expectEnd plays the demo with a script for its controller, and signals it once
// every process is up.
func expectEnd(t *testing.T, script string, signal syscall.Signal, code int, says string) {
	// Every child names a file in this folder on its command line.
	scratch, controller := t.TempDir(), filepath.Join(t.TempDir(), "controller")
	if err := os.WriteFile(controller, []byte("#!/bin/sh\n"+script+"\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "--controller", controller)
	cmd.Env = append(os.Environ(), asProgram+"=1", "TMPDIR="+scratch)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		if strings.HasPrefix(lines.Text(), "belay runs as 3 processes") {
			if running := leftIn(t, scratch); len(running) < 7 {
				t.Errorf("want the control plane and three controllers; got %q", running)
			}
			_ = cmd.Process.Signal(signal)
		}
	}
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != code || !strings.Contains(stderr.String(), says) {
		t.Errorf("it ended with %s and %q, want %d and %q", cmd.ProcessState, &stderr, code, says)
	}
	for deadline := time.Now().Add(testbed.Patience); len(leftIn(t, scratch)) > 0; time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("left behind: %q", leftIn(t, scratch))
		}
	}
}

// leftIn returns the folder's files, and the processes that name it.
func leftIn(t *testing.T, dir string) []string {
	left, _ := filepath.Glob(dir + "/*")
	for _, command := range commandLines(t) {
		if strings.Contains(command, dir) {
			left = append(left, command)
		}
	}
	return left
}

// commandLines prefers /proc, since a slim container has no ps.
func commandLines(t *testing.T) (commands []string) {
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		command, _ := os.ReadFile(file)
		commands = append(commands, string(command))
	}
	if len(files) > 0 {
		return commands
	}
	listing, err := exec.Command("ps", "-Awwo", "args").Output()
	if err != nil {
		t.Fatal(err)
	}
	return strings.Split(string(listing), "\n")
}
