package fencingtest_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/agent"
	"github.com/belay-k8s/belay/fencing/fencingtest"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
)

// This is the body of a test of a fence agent. The agent's simulator appends each
// change of power, "off" or "on", to a file.
func ExampleRun() {
	_ = func(t *testing.T) {
		fencingtest.Run(t, func(t *testing.T) fencingtest.Rig {
			dir, target, boots := t.TempDir(), fixture.Target("node-1"), 0
			changes := func() string {
				text, _ := os.ReadFile(filepath.Join(dir, "changes"))
				return string(text)
			}
			return fencingtest.Rig{
				NewFencer: func() (fencing.Fencer, error) {
					device := agent.Device{Agent: "fence_mine", Parameters: map[string]string{"simulator": dir}}
					return agent.New(fixture.Host(nil), map[string][]agent.Device{"node-1": {device}}, agent.Options{})
				},
				Target:  func() fencing.Target { return fencing.Target{Node: target.Node.DeepCopy()} },
				Running: func() bool { return !strings.HasSuffix(changes(), "off\n") },
				Stops:   func() int { return strings.Count(changes(), "off\n") },
				Revive: func() {
					boots++
					target.Node.Status.NodeInfo.BootID = fmt.Sprint(boots)
				},
				Break: func() { _ = os.RemoveAll(dir) },
			}
		})
	}
}
