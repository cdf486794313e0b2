package power_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/fencingtest"
	"github.com/belay-k8s/belay/internal/testbed/e2e/drivers/rig"
)

// recorder stands between an agent and its tools, and notes their arguments.
type recorder struct {
	t   *testing.T
	dir string
}

// wrap returns a program that runs the tool.
func (r recorder) wrap(tool string) string {
	path := filepath.Join(r.dir, tool)
	script := fmt.Sprintf("#!/bin/sh\nprintf '%%s\\n' \"$*\" >>%[1]s/arguments\nprintf %%s \"$SNMPCONFPATH\" >%[1]s/credentials\nexec %s \"$@\"\n", r.dir, tool)
	must(r.t, os.WriteFile(path, []byte(script), 0o700))
	return path
}

// powerOff switches the rig's machine off, which takes the right credentials, and
// fails if a tool had one as an argument.
func (r recorder) powerOff(machine fencingtest.Rig, credentials ...string) {
	r.t.Helper()
	fencer, err := machine.NewFencer()
	must(r.t, err)
	expect := func(want fencing.State) {
		r.t.Helper()
		if got, err := fencer.Status(r.t.Context(), target); got.State != want {
			r.t.Fatalf("got %+v, %v; want %s", got, err, want)
		}
	}
	expect(fencing.Running)
	must(r.t, fencer.PowerOff(r.t.Context(), target))
	expect(fencing.Off)

	arguments, err := os.ReadFile(filepath.Join(r.dir, "arguments"))
	must(r.t, err)
	for _, credential := range credentials {
		if strings.Contains(string(arguments), credential) {
			r.t.Errorf("%q is among the arguments:\n%s", credential, arguments)
		}
	}
	folder, err := os.ReadFile(filepath.Join(r.dir, "credentials"))
	must(r.t, err)
	if _, err := os.Stat(string(folder)); err == nil {
		r.t.Errorf("the credentials are left in %s", folder)
	}
}

func TestNoCredentialIsAnArgument(t *testing.T) {
	t.Parallel()
	t.Run("IPMI", func(t *testing.T) {
		t.Parallel()
		const key = "a1b2c3d4e5f60718293a4b5c6d7e8f90"
		r := recorder{t, t.TempDir()}
		r.powerOff(ipmiRigWith(t, r.wrap("ipmitool"), key), ipmiPassword, key)
	})
	for version, secret := range map[string]map[string]string{
		"1":  {"community": rig.Community},
		"2c": {"community": rig.Community},
		"3":  {"username": rig.SNMPUser, "password": rig.AuthPassphrase, "snmp_priv_passwd": rig.PrivPassphrase},
	} {
		t.Run("SNMP "+version, func(t *testing.T) {
			t.Parallel()
			r, parameters := recorder{t, t.TempDir()}, rig.StartPDU(t).Parameters("1", version)
			parameters["snmp_auth_prot"], parameters["snmp_priv_prot"] = "SHA", "AES"
			for _, tool := range []string{"snmpget", "snmpset", "snmpwalk"} {
				parameters[tool+"_path"] = r.wrap(tool)
			}
			r.powerOff(agentRig("fence_apc_snmp", parameters, secret), rig.Community, rig.AuthPassphrase, rig.PrivPassphrase)
		})
	}
}
