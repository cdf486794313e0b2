// Package agents knows the ClusterLabs fence agents and parameters whose success
// does not show a machine without power.
package agents

import "path/filepath"

// Two agents that [NoPower] names have a use all the same.
const (
	// Dummy serves in tests.
	Dummy = "fence_dummy"
	// SBD has the machine's watchdog stop it, which can be assumed.
	SBD = "fence_sbd"
)

// NoPower says what an agent does in place of reading a machine's power. It
// returns "" for any other agent, known or not.
func NoPower(agent string) string {
	switch filepath.Base(agent) {
	case "fence_aws_vpc_net", "fence_brocade", "fence_cisco_mds", "fence_ifmib", "fence_mpath", "fence_sanbox2", "fence_scsi":
		return "only cuts the machine off from one resource"
	case "fence_compute", "fence_evacuate":
		return "reads the state of a Nova service"
	case "fence_crosslink":
		return "takes an unanswered ping for off"
	case "fence_kubevirt", "fence_lpar", "fence_skalar":
		return "can read a running guest as off when its host is out of reach"
	case SBD:
		return "only leaves the machine an order to stop"
	case Dummy:
		return "only reads a file"
	case "fence_heuristics_ping", "fence_ovh", "fence_rcd_serial":
		return "cannot read the power"
	}
	return ""
}

// OffByDefault reports whether an agent says off for every answer that it does not
// know, such as that about an outlet which does not exist. Its off counts only from a
// device that it has read as on.
func OffByDefault(agent string) bool {
	switch filepath.Base(agent) {
	case "fence_apc_snmp", "fence_tripplite_snmp", "fence_emerson", "fence_ibmblade", "fence_intelmodular", "fence_ipdu",
		"fence_amt", "fence_rhevm", "fence_virsh", "fence_vmware_soap":
		return true
	}
	return false
}

// FalseOff holds the parameters with which an agent says off of a machine that
// runs, by their names on standard input, and how.
var FalseOff = map[string]string{
	"missing_as_off":  "would make a wrong plug read as off",
	"network_fencing": "would make a machine that has only lost its network read as off",
}

// CyclesByDefault reports whether an agent's "reboot" is a reset that it does not
// verify, unless it is given the method "onoff".
func CyclesByDefault(agent string) bool { return filepath.Base(agent) == "fence_gce" }
