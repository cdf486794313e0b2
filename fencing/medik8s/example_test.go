package medik8s_test

import (
	"fmt"
	"log"
	"time"

	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
	"github.com/belay-k8s/belay/fencing/medik8s"
)

// NodeHealthCheck does the fencing here, and belay only acts on the result.
func Example() {
	host := fixture.Host(nil)
	adopter, err := medik8s.New(host, medik8s.FenceAgents, "operators", medik8s.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(adopter.Name(), adopter.Strength())
	// Output: fence-agents-remediation Observed
}

// The watchdog is the last resort. It is asked only under
// fencing.StoreOptions.AllowAssumed.
func Example_escalation() {
	host := fixture.Host(nil)
	bmc, err := medik8s.New(host, medik8s.FenceAgents, "operators", medik8s.Options{Template: "ipmi"})
	if err != nil {
		log.Fatal(err)
	}
	watchdog, err := medik8s.New(host, medik8s.SelfNode, "operators", medik8s.Options{
		Template: "self-node-remediation-automatic-strategy-template",
	})
	if err != nil {
		log.Fatal(err)
	}
	escalation := []failover.Stage{
		{Fencer: bmc, Timeout: time.Minute},
		{Fencer: watchdog, Timeout: 5 * time.Minute},
	}
	for _, stage := range escalation {
		fmt.Println(stage.Fencer.Name(), stage.Fencer.Strength())
	}
	// Output:
	// fence-agents-remediation Observed
	// self-node-remediation Assumed
}
