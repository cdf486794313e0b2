package agent_test

import (
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/fencing/agent"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
)

// A node with two power supplies is off only when both its outlets are.
func Example() {
	host := fixture.Host(nil)
	outlet := func(pdu, plug string) agent.Device {
		return agent.Device{
			Agent:      "fence_apc_snmp",
			Parameters: map[string]string{"ip": pdu, "plug": plug},
			Secret:     types.NamespacedName{Namespace: "belay-fencing", Name: "pdu"},
			Outlet:     true,
		}
	}
	devices := map[string][]agent.Device{
		"node-1": {outlet("pdu-a.example", "1"), outlet("pdu-b.example", "1")},
		"node-2": {outlet("pdu-a.example", "2"), outlet("pdu-b.example", "1")}, // a slip
	}
	_, err := agent.New(host, devices, agent.Options{})
	fmt.Println(err)

	devices["node-2"][1] = outlet("pdu-b.example", "2")
	fencer, err := agent.New(host, devices, agent.Options{Name: "pdu"})
	fmt.Println(fencer.Name(), err)
	// Output:
	// agent: one fence_apc_snmp device is listed twice, for nodes node-1 and node-2
	// pdu <nil>
}
