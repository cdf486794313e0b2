package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed/process"
)

// The credentials of every PDU. They hold what a shell or snmp.conf would take apart.
const (
	Community      = `c0mm'un #ity"`
	SNMPUser       = "fencer"
	AuthPassphrase = `auth\pass $phrase`
	PrivPassphrase = `"priv'phrase`
)

// outletOID is where fence_apc_snmp reads and switches outlet 1 of a model that it
// does not know. 1 is on, and 2 is off.
const outletOID = ".1.3.6.1.4.1.318.1.1.4.4.2.1.3.1"

// PDU is Net-SNMP's snmpd on loopback, playing an APC PDU whose only outlet is 1.
type PDU struct {
	port string
	dir  string
}

// StartPDU runs a PDU, with its outlet on, until the test ends.
func StartPDU(t *testing.T) *PDU {
	t.Helper()
	Need(t, "fence_apc_snmp", "snmpd", "snmpget", "snmpset", "snmpwalk")
	p := &PDU{port: strconv.Itoa(FreePort(t)), dir: t.TempDir()}
	quote := func(text string) string { return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(text) + `"` }
	config := strings.Join([]string{
		"com2sec fencers 127.0.0.1 " + quote(Community),
		"group fencers v1 fencers",
		"group fencers v2c fencers",
		"view all included .1",
		`access fencers "" any noauth exact all all none`,
		fmt.Sprintf("createUser %s SHA %s AES %s", SNMPUser, quote(AuthPassphrase), quote(PrivPassphrase)),
		"rwuser " + SNMPUser + " priv",
		"override -rw " + outletOID + " integer 1",
	}, "\n")
	file := filepath.Join(p.dir, "pdu.conf")
	if err := os.WriteFile(file, []byte(config+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	// With only these modules it opens no other socket, and serves nothing of this machine.
	server, err := process.Start(t.Output(), p.env(), "snmpd", "-f", "-Lo", "-C", "-c", file, "-I", "override,vacm_conf,usmConf", "udp:127.0.0.1:"+p.port)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Kill)
	p.Switch(t, true)
	return p
}

func (p *PDU) env() []string {
	return []string{"MIBS=", "SNMPCONFPATH=" + p.dir, "SNMP_PERSISTENT_DIR=" + p.dir}
}

// Parameters aim fence_apc_snmp at an outlet, with a version of SNMP.
func (p *PDU) Parameters(plug, version string) map[string]string {
	return map[string]string{"ip": "127.0.0.1", "ipport": p.port, "plug": plug, "snmp_version": version}
}

// Switch sets the outlet behind belay's back. It waits for a server that is starting.
func (p *PDU) Switch(t *testing.T, on bool) {
	t.Helper()
	state := map[bool]string{true: "1", false: "2"}[on]
	cmd := exec.CommandContext(t.Context(), "snmpset", "-v2c", "-c", Community, "-t", "0.25", "-r", "240", "127.0.0.1:"+p.port, outletOID, "i", state)
	cmd.Env = p.env()
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("snmpset: %v: %s", err, output)
	}
}
