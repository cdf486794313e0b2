package rig

import (
	"net"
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
			t.Skipf("%s is not installed: this test needs the packages fence-agents, openipmi, ipmitool, snmp and snmpd", program)
		}
	}
}

// FreePort returns a UDP port of the loopback address that nothing uses.
func FreePort(t *testing.T) int {
	t.Helper()
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	return socket.LocalAddr().(*net.UDPAddr).Port
}
