package power_test

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/agent"
	"github.com/belay-k8s/belay/fencing/fencingtest"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/e2e/drivers/rig"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
)

// agentRig returns a rig for one agent, which lacks the machine's functions.
func agentRig(program string, parameters, secret map[string]string) fencingtest.Rig {
	data := map[string][]byte{}
	r := rig.For(rig.Node(nodeName, ownUUID))
	for key, value := range secret {
		data[key] = []byte(value)
	}
	r.Secrets = []string{secret["password"]}
	parameters["power_wait"] = "0"
	r.NewFencer = func() (fencing.Fencer, error) {
		return agent.New(hostWith(data), map[string][]agent.Device{nodeName: {{Agent: program, Parameters: parameters, Secret: secretName}}}, agent.Options{AllowDummyForTests: true})
	}
	return r
}

func dummyRig(t *testing.T) fencingtest.Rig {
	rig.Need(t, "fence_dummy")
	state := filepath.Join(t.TempDir(), "state")
	must(t, os.WriteFile(state, []byte("on"), 0o600))
	r := agentRig("fence_dummy", map[string]string{"status_file": state}, nil)
	// The agent keeps only the present state, so stops are counted as they are seen.
	var machine rig.Machine
	r.Running = func() bool {
		if text, _ := os.ReadFile(state); string(text) == "off" {
			machine.PowerOff()
		} else {
			machine.PowerOn()
		}
		return machine.Powered()
	}
	r.Stops = func() int { r.Running(); return machine.Stops() }
	r.Break = func() { must(t, os.WriteFile(state, []byte("garbled"), 0o600)) }
	return r
}

func redfishAgentRig(t *testing.T) fencingtest.Rig {
	rig.Need(t, "fence_redfish")
	machine := &rig.Machine{}
	b := startBMC(t, machine, bmc.Options{UUID: ownUUID})
	address, err := url.Parse(b.URL())
	must(t, err)
	r := agentRig("fence_redfish",
		map[string]string{"ip": address.Hostname(), "ipport": address.Port(), "ssl_insecure": "1"},
		map[string]string{"username": bmc.Username, "password": bmc.Password})
	r.Running, r.Stops, r.Break = machine.Powered, machine.Stops, func() { b.SetFault(bmc.Busy) }
	return r
}

const (
	ipmiPassword = "hunter2;$x"

	ipmiConfig = `name "belay"
set_working_mc 0x20
startlan 1
  addr 127.0.0.1 %d
  priv_limit admin
  allowed_auths_admin md5
  guid a123456789abcdefa123456789abcdef
  %s
endlan
chassis_control "%s"
user 2 true "fencer" "%s" admin 10 md5
`
	ipmiCommands = `mc_setbmc 0x20
mc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02
mc_enable 0x20
`
	// chassis appends each change of power to a file.
	chassis = `#!/bin/sh
cd "$(dirname "$0")"
[ -e broken ] && exit 1
now=$(tail -n 1 power)
case "$1 $2" in
"get power") echo "power:$now" ;;
"set power") [ "$3" = "$now" ] || echo "$3" >>power ;;
esac
`
)

func ipmiRig(t *testing.T) fencingtest.Rig { return ipmiRigWith(t, "ipmitool", "") }

// ipmiRigWith has the agent run that tool, against a BMC with that Kg key, if any.
func ipmiRigWith(t *testing.T, tool, key string) fencingtest.Rig {
	rig.Need(t, "fence_ipmilan", "ipmi_sim", "ipmitool")
	dir := t.TempDir()
	in := func(name string) string { return filepath.Join(dir, name) }
	port := rig.FreePort(t)
	tool, err := exec.LookPath(tool)
	must(t, err)
	secret, keyLine := map[string]string{"username": "fencer", "password": ipmiPassword}, ""
	if key != "" {
		secret["hexadecimal_kg"], keyLine = key, "bmc_key "+key
	}
	for name, content := range map[string]string{
		"lan.conf": fmt.Sprintf(ipmiConfig, port, keyLine, in("chassis"), ipmiPassword), "commands": ipmiCommands, "chassis": chassis, "power": "1\n",
	} {
		must(t, os.WriteFile(in(name), []byte(content), 0o700))
	}
	simulator := exec.CommandContext(t.Context(), "ipmi_sim", "-n", "-c", in("lan.conf"), "-f", in("commands"), "-s", dir)
	simulator.Stdout, simulator.Stderr = t.Output(), t.Output()
	must(t, simulator.Start())
	alive, exited := context.WithTimeout(context.Background(), testbed.Patience)
	ended := make(chan struct{})
	go func() {
		_ = simulator.Wait()
		exited()
		close(ended)
	}()
	t.Cleanup(func() { <-ended })

	r := agentRig("fence_ipmilan",
		map[string]string{"ip": "127.0.0.1", "ipport": fmt.Sprint(port), "lanplus": "1", "cipher": "3", "ipmitool_path": tool}, secret)
	changes := func() string {
		text, _ := os.ReadFile(in("power"))
		return string(text)
	}
	r.Running = func() bool { return strings.HasSuffix(changes(), "1\n") }
	r.Stops = func() int { return strings.Count(changes(), "0") }
	r.Break = func() { must(t, os.WriteFile(in("broken"), nil, 0o600)) }

	fencer, err := r.NewFencer()
	must(t, err)
	for {
		if _, err = fencer.Status(alive, target); err == nil {
			return r
		}
		if alive.Err() != nil {
			t.Fatalf("ipmi_sim does not answer: %v", err)
		}
	}
}

var peers = map[string]func(*testing.T) fencingtest.Rig{"fence_dummy": dummyRig, "fence_redfish": redfishAgentRig, "fence_ipmilan": ipmiRig}

func TestAgentContract(t *testing.T) {
	t.Parallel()
	for name, setup := range peers {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if name != "fence_dummy" {
				testbed.Long(t) // each of some sixty calls starts Python and logs in
			}
			fencingtest.Run(t, setup)
		})
	}
}

func TestAgentSwitchesItsPeer(t *testing.T) {
	t.Parallel()
	for name, setup := range peers {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := setup(t)
			fencer, err := r.NewFencer()
			must(t, err)
			expect := func(want fencing.State) {
				t.Helper()
				if got, err := fencer.Status(t.Context(), target); got.State != want || r.Running() != (want != fencing.Off) {
					t.Fatalf("got %+v, %v, want %s; the machine runs: %t", got, err, want, r.Running())
				}
			}
			must(t, fencer.PowerOff(t.Context(), target))
			expect(fencing.Off)
			must(t, fencer.PowerOn(t.Context(), target))
			expect(fencing.Running)
			r.Break()
			expect(fencing.Unknown)
		})
	}
}

// The agent warns of a parameter that it does not know, quotes it whole, and goes
// on: here it would report "off".
func TestAgentThatIgnoresAParameterIsNoEvidence(t *testing.T) {
	t.Parallel()
	rig.Need(t, "fence_dummy")
	r := agentRig("fence_dummy", map[string]string{"status_file": filepath.Join(t.TempDir(), "state")}, map[string]string{"token": "hunter2"})
	fencer, err := r.NewFencer()
	must(t, err)
	got, err := fencer.Status(t.Context(), target)
	if got.State != fencing.Unknown || err == nil || !strings.Contains(err.Error(), "token=[redacted]") {
		t.Errorf("got %+v, %v", got, err)
	}
}
