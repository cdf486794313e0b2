package main

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
)

func TestBadFlagsAreNamed(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	for name, text := range map[string]string{"empty": "", "off.yaml": "powerOff: true\nfencers: [seeder: {}]", "spare.yaml": "leaveIsolatedRunning: true"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	// Should a bad flag pass, the program finds only this listener, which never answers.
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	if err := controlplane.WriteKubeconfig(dir+"/kubeconfig", &rest.Config{Host: "https://" + silent.Addr().String()}); err != nil {
		t.Fatal(err)
	}
	for args, want := range map[string]string{
		"--roles owner,stroage": `no role is called "stroage"`,
		"--roles=":              "--roles is empty",
		"--clone-timeout 1h":    "--clone-timeout has no effect unless --roles has clone",
		"--roles maintenance --maintenance-timeout 0s":     "--maintenance-timeout must be positive",
		"--backup-timeout 1h":                              "--backup-timeout has no effect unless --roles has backup",
		"--abort-timeout 0s":                               "--abort-timeout must be positive",
		"--abort-timeout 30":                               "missing unit",
		"--longhorn-namespace Longhorn":                    `--longhorn-namespace: "Longhorn" is not a namespace's name`,
		"--token-namespace belay-fencing":                  "must differ from --token-namespace",
		"--token-namespace=":                               `--token-namespace: "" is not`,
		"--node-name $(NODE_NAME)":                         "is not a node's name",
		"--node-name n --outside-cluster":                  "contradict each other",
		"--roles teardown --remove-finalizers x":           `"x", which is not a guarded finalizer`,
		"--roles failover --fencing-config DIR/off.yaml":   "powerOff needs --node-name or --outside-cluster",
		"--roles failover --fencing-config DIR/spare.yaml": "spare.yaml: ",
		"--fencing-config DIR/absent":                      "absent: no such file",
		"--kubeconfig DIR/absent":                          "absent: no such file",
		"--kubeconfig DIR/empty":                           "empty names no cluster",
		"--context absent":                                 `context "absent" does not exist`,
		"--health-address 8081":                            "missing port",
		"--metrics-address " + silent.Addr().String():      "address already in use",
	} {
		output, err := execute(t, strings.Fields(strings.ReplaceAll("--kubeconfig DIR/kubeconfig "+args, "DIR", dir))...)
		if err == nil || !strings.Contains(output, want) {
			t.Errorf("%s: got %v and %q, want a failure with %q", args, err, output, want)
		}
	}
}

func TestItEndsAtOnceIfItCannotUseItsTokens(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	kubeconfig := map[string]string{"forbidden": cell.Client("controller").Kubeconfig(), "not found": cell.Bed.Kubeconfig()}
	for want, path := range kubeconfig {
		output, err := execute(t, "--kubeconfig", path, "--token-namespace", "absent")
		if err == nil || !strings.Contains(output, want) || !strings.Contains(output, "absent") {
			t.Errorf("got %v and %q, want a failure with %q", err, output, want)
		}
	}
}

func TestCheckPrintsTheFileAsUnderstood(t *testing.T) {
	t.Parallel()
	if output, err := execute(t, "check", "../../manifests/example/fencing.yaml"); err != nil || !strings.Contains(output, "secret: bmc-3\n") {
		t.Errorf("got %v and %q", err, output)
	}
	if output, err := execute(t, "check", "../../manifests/example/kustomization.yaml"); err == nil || !strings.Contains(output, "field apiVersion not found") {
		t.Errorf("got %v and %q", err, output)
	}
}
