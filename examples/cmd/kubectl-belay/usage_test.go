package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
)

func TestKindsAreSpeltAsKubectlAllows(t *testing.T) {
	for want, spellings := range map[kind][]string{
		kindVM:        {"vm/a", "VMs/a", "VirtualMachine/a", "virtualmachines.kubevirt.io/a", "virtualmachines.v1.kubevirt.io/a", "vm a"},
		kindVMI:       {"vmi/a", "vmis/a", "virtualmachineinstance/a"},
		kindMigration: {"VMIM/a", "vmims/a", "virtualmachineinstancemigration.kubevirt.io/a"},
		kindBackup:    {"vmbackup/a", "virtualmachinebackups.harvesterhci.io/a"},
		kindRestore:   {"vmrestores/a", "VirtualMachineRestore/a"},
		kindClaim:     {"pvc/a", "PersistentVolumeClaims/a", "persistentvolumeclaims.v1./a"},
		kindNode:      {"no/a", "Node/a", "nodes a"},
		kindDrain:     {"drain/a", "Drains/a"},
	} {
		for _, spelling := range spellings {
			got, err := parseTarget(strings.Fields(spelling), "ns", allKinds...)
			if err != nil || got.kind != want || got.Name != "a" || (got.Namespace == "") != want.clusterWide {
				t.Errorf("%s is read as %v (%v), want a %s", spelling, got.ref(), err, want.name)
			}
		}
	}
}

func TestSlipsAreNamedAndMakeNoRequest(t *testing.T) {
	t.Parallel()
	o := newOperator(t, testbed.NewCell(t, testbed.CellOptions{Nodes: -1}))
	for line, message := range map[string]string{
		"abrot vm/a":                       `unknown command "abrot"`,
		"abort":                            "expected KIND/NAME",
		"abort a":                          "expected KIND/NAME",
		"abort vm/":                        "expected KIND/NAME",
		"deadline pvc/a":                   `takes no "pvc": choose from vm, `,
		"abort cm/a --hold":                "only for a migration or a drain",
		"abort vm/ns/a":                    "give the namespace with --namespace",
		"abort vm/a vm/b":                  "one object at a time",
		"explain vm/A\x1b[2J":              "is not a name",
		"abort vm/a --delete-vm":           "only for a vmrestore",
		"abort vmbackup/a --hold":          "only for a migration or a drain",
		"abort vm/a --timeout -1s":         "must not be negative",
		"abort vm/a --force":               "unknown flag: --force",
		"list -o wide":                     "choose json or yaml",
		"list -n ../a":                     "--namespace: .* is not the name of a namespace",
		"deadline --node-down-timeout 1ms": "under one second",
		"fence a --attest":                 "--attest needs --reason",
		"fence a --attest --revoke":        "attest revoke",
		"fence a --reason off":             "only for --attest",
		"fence a --fencing-config nowhere": "nowhere",
		"sweep --token-namespace=a --evidence-namespace=a": "must differ",
	} {
		o.run(exitUsage, strings.Fields(line)...).prints("^error: .*" + message)
	}
	o.run(exitOK, "abort", "--help").prints("kubectl belay abort KIND/NAME", "--context")
	if n := o.Requests(); n > 0 {
		t.Errorf("%d requests were made", n)
	}
}

func TestUnusableKubeconfigIsNamed(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "kubeconfig")
	o := &operator{t: t, flags: []string{"--kubeconfig", path}}
	o.run(exitFailed, "list").prints("^error: read the kubeconfig: .*no such file")

	config := rest.AnonymousClientConfig(testbed.Shared(t).Config())
	config.BearerToken = "expired"
	if err := controlplane.WriteKubeconfig(path, config); err != nil {
		t.Fatal(err)
	}
	o.run(exitFailed, "explain", "pvc/a").prints("^error: .*Unauthorized")
	o.run(exitUsage, "list", "--context").prints("flag needs an argument")
	o.run(exitFailed, "list", "--context", "other").prints(`context .*other`)
}

// The test binary is the plugin when it has that name.
func TestKubectlRunsThePlugin(t *testing.T) {
	t.Parallel()
	cell, dir := testbed.NewCell(t, testbed.CellOptions{Nodes: -1}), t.TempDir()
	self, err := os.Executable()
	cell.Must(err)
	cell.Must(os.Symlink(self, filepath.Join(dir, programName)))
	args := append([]string{"belay", "explain", "PVCs/typo"}, newOperator(t, cell, explainRoles...).flags...)
	kubectl := exec.CommandContext(t.Context(), cell.Bed.Kubectl(), args...)
	kubectl.Env = append(os.Environ(), "PATH="+dir, "HOME="+dir)
	out, _ := kubectl.CombinedOutput()
	if code := kubectl.ProcessState.ExitCode(); exitCode(code) != exitNotFound || !strings.Contains(string(out), cell.Namespace+"/typo: not found") {
		t.Errorf("exit code %d:\n%s", code, out)
	}
}
