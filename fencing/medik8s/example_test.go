package medik8s_test

import (
	"fmt"

	"github.com/belay-k8s/belay/fencing/internal/fixture"
	"github.com/belay-k8s/belay/fencing/medik8s"
)

func Example() {
	host := fixture.Host(nil)

	// NodeHealthCheck does the fencing here, and belay only acts on the result.
	adopter, _ := medik8s.New(host, medik8s.FenceAgents, "operators", medik8s.Options{})
	fmt.Println(adopter.Name(), adopter.Strength())

	// This one asks by itself. Its evidence needs fencing.StoreOptions.AllowAssumed.
	watchdog, _ := medik8s.New(host, medik8s.SelfNode, "operators", medik8s.Options{
		Template: "self-node-remediation-automatic-strategy-template",
	})
	fmt.Println(watchdog.Name(), watchdog.Strength())
	// Output:
	// fence-agents-remediation Observed
	// self-node-remediation Assumed
}
