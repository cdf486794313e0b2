// Package agents knows the ClusterLabs fence agents whose success does not show
// a machine without power.
package agents

import "path/filepath"

// NoPower says what an agent does in place of reading a machine's power. It
// returns "" for any other agent, known or not.
func NoPower(agent string) string {
	switch filepath.Base(agent) {
	case "fence_brocade", "fence_cisco_mds", "fence_compute", "fence_ifmib", "fence_mpath", "fence_sanbox2", "fence_scsi":
		return "only cuts the machine off from one resource"
	case "fence_sbd":
		return "only leaves the machine an order to stop"
	case "fence_heuristics_ping", "fence_ovh", "fence_rcd_serial":
		return "cannot read the power"
	}
	return ""
}

// CyclesByDefault reports whether an agent's "reboot" is a reset that it does not
// verify, unless it is given the method "onoff".
func CyclesByDefault(agent string) bool { return filepath.Base(agent) == "fence_gce" }
