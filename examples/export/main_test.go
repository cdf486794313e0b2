package main

import (
	"os"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/testbed"
)

const asProgram = "BELAY_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	testbed.Main(m, testbed.Options{APIServerOnly: true})
}

func TestTheExport(t *testing.T) {
	for _, tc := range []struct {
		takes, outcome string
		kubectl        []string
		files          int
	}{
		{"0s", "Completed", nil, 2},
		{"1h", "Aborted", []string{"annotate", "configmap", "export", cancellation.AnnotationAbort + "=wrong day"}, 0},
		{"1h", "Aborted", []string{"delete", "configmap", "export"}, 0},
		{"1h", "Aborted", []string{"annotate", "configmap", "export", annotations.AbortTimeout + "=1"}, 0},
	} {
		t.Run(strings.Join(tc.kubectl, " "), func(t *testing.T) {
			t.Parallel()
			cell, dir := testbed.NewCell(t, testbed.CellOptions{}), t.TempDir()
			owner, uploader := rig.StartExport(cell, rig.Command{Program: os.Args[0], Env: []string{asProgram + "=1"}, Args: []string{"-dir", dir, "-takes", tc.takes}}, "export")
			if tc.kubectl != nil {
				uploader.AwaitLog("making the upload")
				_, err := cell.Kubectl(append(tc.kubectl, "--namespace", cell.TokenNamespace)...)
				cell.Must(err)
			}
			outcome := owner.AwaitLog("Completed|Aborted")[0]
			if files, err := os.ReadDir(dir); outcome != tc.outcome || len(files) != tc.files || err != nil {
				t.Errorf("it ended as %s, and left %v (%v)", outcome, files, err)
			}
		})
	}
}

func TestTheREADMEShowsTheWholeProgram(t *testing.T) {
	_, program, _ := strings.Cut(string(must(os.ReadFile("main.go"))), "\n)\n\n")
	if lines := strings.Count(program, "\n"); lines == 0 || lines > 25 || !strings.Contains(string(must(os.ReadFile("../../README.md"))), program) {
		t.Errorf("the README must show these %d lines, which may be at most 25:\n%s", lines, program)
	}
}
