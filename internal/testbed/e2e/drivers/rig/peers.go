package rig

import (
	"os"
	"os/exec"
	"testing"
)

// FindAgents prepares the environment for the real agents, from a TestMain.
// Debian keeps them in /usr/sbin, and fence_redfish honours a proxy.
func FindAgents() {
	os.Setenv("PATH", os.Getenv("PATH")+string(os.PathListSeparator)+"/usr/sbin")
	os.Setenv("no_proxy", "127.0.0.1")
}

// Need skips the test unless all the programs are installed.
func Need(t *testing.T, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not installed: this test needs the packages fence-agents, openipmi and ipmitool", program)
		}
	}
}
