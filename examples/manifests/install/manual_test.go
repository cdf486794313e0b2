package install_test

import (
	"context"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/examples/internal/manual"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/checkout"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

var built struct {
	sync.Once
	dir string
	err error
}

// programs builds the example programs once, and returns their folder.
func programs(t *testing.T) string {
	bed := testbed.Shared(t)
	built.Do(func() {
		built.dir = filepath.Join(bed.Dir(), "programs")
		build := exec.Command("go", "build", "-o", built.dir+"/", "-ldflags", "-s -X github.com/belay-k8s/belay/examples/internal/version.release=v9.9.9", "../../cmd/...", "../../export")
		if out, err := build.CombinedOutput(); err != nil {
			built.err = fmt.Errorf("%w: %s", err, out)
		}
	})
	if built.err != nil {
		t.Fatal(built.err)
	}
	return built.dir
}

// reader follows a page of the manual in a shell, as an administrator with a clone.
type reader struct {
	*testbed.Cell
	t        *testing.T
	dir      string
	env      []string
	sections map[string]manual.Section
}

// newReader fails the test unless it goes on to follow every section but the build's.
func newReader(t *testing.T, cell *testbed.Cell, page, build string) *reader {
	r := &reader{Cell: cell, t: t, dir: t.TempDir(), sections: manual.Sections(t, page)}
	examples, err := checkout.Path("examples")
	r.Must(err)
	r.Must(os.Symlink(examples, filepath.Join(r.dir, "examples")))
	r.Must(os.Symlink(programs(t), filepath.Join(r.dir, "bin")))
	r.Must(os.Symlink(cell.Bed.Kubectl(), filepath.Join(r.dir, "kubectl")))
	r.env = append(os.Environ(), "HOME="+r.dir, "KUBECONFIG="+cell.Bed.Kubeconfig(), "PATH="+r.dir+":"+os.Getenv("PATH"))
	t.Cleanup(func() {
		if left := slices.Sorted(maps.Keys(r.sections)); !t.Failed() && !slices.Equal(left, []string{build}) {
			t.Errorf("of %s, these were not followed: %q", page, left)
		}
	})
	return r
}

// wrap puts a program on the reader's PATH, with more arguments.
func (r *reader) wrap(program string, args ...string) {
	script := fmt.Sprintf("#!/bin/sh\nexec '%s' \"$@\" %s\n", program, strings.Join(args, " "))
	r.Must(os.WriteFile(filepath.Join(r.dir, filepath.Base(program)), []byte(script), 0o700))
}

// follow runs a section's commands, and looks for its sample output, in which … is any text.
func (r *reader) follow(heading string, code int, typed string) string {
	r.t.Helper()
	section, found := r.sections[heading]
	if !found {
		r.t.Fatalf("the page has no commands under %q", heading)
	}
	delete(r.sections, heading)
	ctx, cancel := context.WithTimeout(r.Context(), testbed.SlowPatience)
	defer cancel()
	shell := exec.CommandContext(ctx, "sh", "-euc", section.Script)
	shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	shell.Cancel = func() error { return syscall.Kill(-shell.Process.Pid, syscall.SIGKILL) }
	shell.Dir, shell.Env, shell.Stdin, shell.WaitDelay = r.dir, r.env, strings.NewReader(typed), time.Second
	out, err := shell.CombinedOutput()
	if got := shell.ProcessState.ExitCode(); got != code {
		r.t.Fatalf("%q exited with %d, not %d: %v\n%s", heading, got, code, err, out)
	}
	r.t.Logf("%s:\n%s", heading, out)
	sample := strings.NewReplacer("…", ".*", "\n", "\n(?s:.*)").Replace(regexp.QuoteMeta(section.Output))
	if !regexp.MustCompile(sample).Match(out) {
		r.t.Errorf("under %q the page shows:\n%s", heading, section.Output)
	}
	return string(out)
}

func TestWriteACancellableOperation(t *testing.T) {
	r := newReader(t, testbed.NewCell(t, testbed.CellOptions{Nodes: -1}), "operations", "Build the example")
	r.follow("Try it", 0, "")
	if left, _ := filepath.Glob(filepath.Join(r.dir, "export.*")); len(left) > 0 {
		t.Errorf("the abort left %v", left)
	}
}

// No pod can run here, so the Deployment has no replica, and the plugin does the work
// itself. The programs get the cell's namespaces. The control plane is this test's own,
// since policies that are installed a second time can be stale.
func TestOperateACluster(t *testing.T) {
	helm, err := exec.LookPath("helm")
	if err != nil {
		t.Skip("Skipping: helm is not on the PATH")
	}
	t.Parallel()
	bed, err := testbed.Start(context.Background(), testbed.Options{CRDs: crds})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(bed.Stop)
	site := rig.NewSite(bed.NewCell(t, testbed.CellOptions{}))
	r, node := newReader(t, site.Cell, "cluster", "Build it"), site.Nodes[0]
	r.env = append(r.env, "image=belay", "vm=vm1", "ns="+site.Namespace, "node="+node)
	r.wrap(programs(t)+"/kubectl-belay", "--token-namespace", site.TokenNamespace, "--evidence-namespace", site.EvidenceNamespace, "--longhorn-namespace", site.LonghornNamespace)
	r.wrap(helm, "--set", fmt.Sprintf("replicas=0,namespaces.tokens=%s,namespaces.evidence=%s,namespaces.longhorn=%s", site.TokenNamespace, site.EvidenceNamespace, site.LonghornNamespace))

	r.follow("Install it", 0, "")
	site.Eventually("the policies to be in force", func() error {
		for _, status := range policy.Probe(site.Context(), belay.Host{Client: site.Dynamic}, site.TokenNamespace) {
			if site.ServesPolicies() && !status.OnRequest && status.State != policy.InForce {
				return fmt.Errorf("%s is %v", status.Name, status.State)
			}
		}
		return nil
	})
	faults := regexp.MustCompile(`(?m)^(failed|unknown) .*`).FindAllString(r.follow("Check it", 5, ""), -1)
	if len(faults) != 1 || !strings.Contains(faults[0], "0 replicas") {
		t.Errorf("the check finds %q", faults)
	}

	site.Migrate("", site.Nodes[1], kubevirt.Transfer)
	r.follow("Abort a migration", 0, "")
	site.CheckSettledOn(node)

	site.Machine(node).PowerOff()
	site.MarkUnknown(node)
	r.follow("Find what is stuck", 5, "")
	r.follow("Look closer", 5, "")
	r.follow("Recover from a dead node", 0, node+"\n")
	site.Until("the VM to run elsewhere", func() bool { return site.VM.RunsOn() != "" && site.VM.RunsOn() != node })

	site.Machine(node).PowerOn()
	r.follow("Bring the node back", 0, node+"\n")
	back, err := site.Kube.CoreV1().Nodes().Get(site.Context(), node, metav1.GetOptions{})
	if site.Must(err); slices.ContainsFunc(back.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == corev1.TaintNodeOutOfService }) {
		t.Errorf("the node still has %v", back.Spec.Taints)
	}

	r.wrap(programs(t) + "/belay-controller")
	r.sections["Turn it on"] = manual.Sections(t, "failover")["Turn it on"]
	r.Must(os.Symlink("examples/manifests/example/fencing.yaml", filepath.Join(r.dir, "fencing.yaml")))
	if out := r.follow("Turn it on", 5, ""); !regexp.MustCompile(`(?m)^ok +rights: .*failover, fencer-power`).MatchString(out) {
		t.Error("the controller lacks failover's rights")
	}

	r.wrap(programs(t)+"/belay-controller", "--token-namespace", site.TokenNamespace)
	r.wrap(helm)
	r.follow("Uninstall it", 0, "")
}
