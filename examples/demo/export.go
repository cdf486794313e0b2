package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/rig"
)

// export plays the README's program, which is built beside the controller.
func export(s *stage) {
	dir, err := os.MkdirTemp("", "belay-export")
	s.Must(err)
	s.take.Cleanup(func() { _ = os.RemoveAll(dir) })
	program := filepath.Join(filepath.Dir(s.take.controller), "belay-export")
	owner, uploader := rig.StartExport(s.Cell, rig.Command{Program: program, Args: []string{"-dir", dir}}, "export")
	owner.AwaitLog("making the snapshot")
	uploader.AwaitLog("making the upload")
	s.say("The README's program runs twice: the owner (pid %d) has made a snapshot, and the uploader (pid %d) is at work.", owner.PID(), uploader.PID())
	s.say("$ kubectl annotate configmap export %s='wrong day'\n", cancellation.AnnotationAbort)
	_, err = s.Kubectl("--namespace", s.TokenNamespace, "annotate", "configmap", "export", cancellation.AnnotationAbort+"=wrong day")
	s.Must(err)
	outcome := owner.AwaitLog("Completed|Aborted")[0]
	for _, process := range []*rig.Controller{uploader, owner} {
		for _, line := range strings.Split(strings.TrimSpace(process.Log()), "\n")[1:] {
			s.say("  %-9s %s", process.Client.Name, line)
		}
	}
	if left, err := os.ReadDir(dir); outcome != string(cancellation.Aborted) || len(left) > 0 || err != nil {
		s.Must(fmt.Errorf("the outcome is %s, and %v is left (%v)", outcome, left, err)) //nolint:errorlint // There may be none.
	}
	s.say("\nOutcome: %s. Each undid its work, the owner last, and no file is left.", outcome)
}
