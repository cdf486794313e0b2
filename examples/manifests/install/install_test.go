// Package install_test installs the chart with the real helm. It has a control plane of
// its own, since what the chart makes has the same names in every cluster.
package install_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
	"github.com/belay-k8s/belay/internal/testbed/process"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

var crds = []string{"kubevirt", "longhorn", "harvester", "snapshots"}

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{CRDs: crds}) }

// installation is the chart on a site. The Deployment's pods are only played, so the
// controller runs as a child process, with the Deployment's flags and its account.
type installation struct {
	*rig.Site
	t              *testing.T
	bin, namespace string

	mu  sync.Mutex
	log strings.Builder
}

func (i *installation) Write(p []byte) (int, error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.log.Write(p)
}

func (i *installation) logged(pattern string) []string {
	i.mu.Lock()
	defer i.mu.Unlock()
	return regexp.MustCompile(pattern).FindAllString(i.log.String(), -1)
}

// run runs a program as the administrator.
func (i *installation) run(code int, program string, args ...string) string {
	i.t.Helper()
	command := exec.CommandContext(i.Context(), program, args...)
	command.Env = append(os.Environ(), "HOME="+i.bin, "KUBECONFIG="+i.Bed.Kubeconfig())
	out, err := command.CombinedOutput()
	if got := command.ProcessState.ExitCode(); got != code {
		i.t.Fatalf("%s %q exited with %d, not %d: %v\n%s", program, args, got, code, err, out)
	}
	return string(out)
}

func (i *installation) expect(text string, patterns ...string) {
	i.t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			i.t.Errorf("nothing matches %q in:\n%s", pattern, text)
		}
	}
}

// start returns the controller's first scrape.
func (i *installation) start() (controller *process.Process, metrics string) {
	ctx := i.Context()
	deployment, err := i.Kube.AppsV1().Deployments(i.namespace).Get(ctx, "belay-controller", metav1.GetOptions{})
	i.Must(err)
	pod := deployment.Spec.Template.Spec
	token, err := i.Kube.CoreV1().ServiceAccounts(i.namespace).CreateToken(ctx, pod.ServiceAccountName, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	i.Must(err)
	config, kubeconfig, fencing := rest.AnonymousClientConfig(i.Bed.Config()), filepath.Join(i.bin, "kubeconfig"), filepath.Join(i.bin, "fencing.yaml")
	config.BearerToken = token.Status.Token
	i.Must(controlplane.WriteKubeconfig(kubeconfig, config))
	file, err := i.Kube.CoreV1().ConfigMaps(i.namespace).Get(ctx, pod.Volumes[0].ConfigMap.Name, metav1.GetOptions{})
	i.Must(err)
	i.Must(os.WriteFile(fencing, []byte(file.Data["fencing.yaml"]), 0o600))
	here := strings.NewReplacer("$(NODE_NAME)", i.Nodes[0], "/etc/belay/fencing.yaml", fencing, ":8080", "127.0.0.1:0", ":8081", "127.0.0.1:0")
	args := append(strings.Fields(here.Replace(strings.Join(pod.Containers[0].Args, " "))), "--kubeconfig", kubeconfig)

	const serving = `Serving address=\S+`
	before := len(i.logged(serving))
	controller, err = process.Start(i, nil, filepath.Join(i.bin, "belay-controller"), args...)
	i.Must(err)
	i.OnClose(controller.Kill)
	i.Until("the controller to listen", func() bool { return len(i.logged(serving)) > before })
	reply, err := http.Get("http://" + strings.TrimPrefix(i.logged(serving)[before], "Serving address=") + "/metrics")
	i.Must(err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	i.Must(err)
	return controller, string(body)
}

func TestEveryRoleRunsUnderTheChartsOwnRights(t *testing.T) {
	if _, err := exec.LookPath("helm"); err != nil {
		t.Skip("Skipping: helm is not on the PATH")
	}
	t.Parallel() // Only beside a test that has a control plane of its own.
	bin := programs(t)
	site := rig.NewSite(testbed.NewCell(t, testbed.CellOptions{}))
	ctx, i, plugin := site.Context(), &installation{Site: site, t: t, bin: bin, namespace: site.Unique("belay")}, filepath.Join(bin, "kubectl-belay")
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(i.logged("(?s).*"))
		}
	})
	i.expect(i.run(0, plugin, "--version")+i.run(0, filepath.Join(bin, "belay-controller"), "--version"), "belay version v9.9.9", "belay-controller version v9.9.9")

	values := fmt.Sprintf("image.repository=belay,replicas=0,namespaces.tokens=%s,namespaces.evidence=%s,namespaces.longhorn=%s,fencing=deleteAttachments: true,viewers[0].kind=User,viewers[0].name=viewer",
		site.TokenNamespace, site.EvidenceNamespace, site.LonghornNamespace)
	for _, component := range []string{"teardown", "delete-restored-vm", "failover", "failover-delete", "fencer-power", "fencer-medik8s", "fencer-seeder", "flow-schema"} {
		values += ",components." + component + "=true"
	}
	i.run(0, "helm", "install", "belay", "..", "--namespace", i.namespace, "--create-namespace", "--set", values)
	t.Cleanup(func() {
		uninstall := exec.Command("helm", "uninstall", "belay", "--namespace", i.namespace, "--kubeconfig", site.Bed.Kubeconfig())
		if out, err := uninstall.CombinedOutput(); err != nil {
			t.Errorf("helm uninstall: %s", out)
		}
		site.Must(policy.Unpin(context.Background(), site.Admin(), true))
	})
	controller, metrics := i.start()
	i.expect(metrics, "^belay_tokens_open 0$", "^belay_blockers_oldest_age_seconds ", "^belay_status_hidden 0$", "^belay_nodes_without_fencer 3$")

	// The migration roles, and backup.
	release := site.VM.Hold(kubevirt.Transfer)
	migration := site.Migrate("", site.Nodes[1], "")
	site.Must(migration.Await(ctx, kubevirt.Transfer))
	site.Abort(migration, "test")
	harvester, err := backups.Start(site.World)
	site.Must(err)
	harvester.Hold(backups.FinishUpload)
	backup, err := harvester.Backup(ctx, "nightly", "vm1")
	site.Must(err)
	_, err = site.Kubectl("--namespace", site.Namespace, "annotate", "virtualmachinebackup", "nightly", cancellation.AnnotationAbort+"=test")
	site.Must(err)
	for _, subject := range []types.UID{migration.UID, backup} {
		if token := site.AwaitOutcome(subject); token.Outcome != cancellation.Aborted {
			t.Errorf("%s ended as %s", token.Subject.Ref(), token.Outcome)
		}
	}
	release()

	// Evacuation and teardown.
	site.Must(site.VM.Evict(ctx))
	site.Until("a drain's outcome", func() bool { return len(i.logged(`TokenSettled.*subject="Drain `)) > 0 })
	held, err := site.Kube.CoreV1().PersistentVolumeClaims(site.Namespace).Get(ctx, site.Disk.Claim, metav1.GetOptions{})
	if site.Must(err); !slices.ContainsFunc(held.Finalizers, func(name string) bool { return strings.Contains(name, "harvesterhci.io/") }) {
		t.Errorf("the claim has only %v", held.Finalizers)
	}

	// A node dies while no controller runs. The next one's first scrape shows it, and it fails over.
	controller.Kill()
	flags := []string{"--token-namespace", site.TokenNamespace, "--evidence-namespace", site.EvidenceNamespace, "--longhorn-namespace", site.LonghornNamespace}
	dead := site.VM.RunsOn()
	site.Machine(dead).PowerOff()
	site.MarkUnknown(dead)
	i.expect(i.run(5, plugin, append(flags, "status", "--as", "viewer")...), "^CRITICAL .* FencingRequired +Node "+dead, "Holds up: VirtualMachine .*/vm1")
	if site.ServesPolicies() {
		i.expect(i.run(5, plugin, append(flags, "explain", "vm/vm1", "-n", site.Namespace)...), "^Admission policies in force: belay-migration-bar, ")
	}
	_, metrics = i.start()
	i.expect(metrics, `^belay_blockers\{belay_reason="FencingRequired",belay_severity="Critical"\} 1$`)
	i.run(0, plugin, append(flags, "fence", dead, "--attest", "--reason", "off", "--yes")...)
	site.Until("the VM to run elsewhere", func() bool { return site.VM.RunsOn() != "" && site.VM.RunsOn() != dead })
	if refused := i.logged(`(?i).*(forbidden|reading live).*`); len(refused) > 0 {
		t.Errorf("the chart's rights fall short: %q", refused)
	}

	check := slices.Concat(flags, []string{"check", "--controller-namespace", i.namespace})
	out := i.run(5, plugin, check...)
	i.expect(out, "^ok +Kubernetes: v1", "^failed +belay-controller: 0 replicas", "^ok +rights: .*failover-delete", "^ok +fencing file", "^warning +fencers: 2 Ready nodes", "^ok +Harvester's timer")
	if site.ServesPolicies() {
		i.expect(out, "^ok +policy belay-migration-gate: in force")
	}
	site.Must(site.Kube.RbacV1().ClusterRoleBindings().Delete(ctx, "belay-evacuation", metav1.DeleteOptions{}))
	site.Until("the lost right to be named", func() bool {
		return strings.Contains(i.run(5, plugin, check...), "may not create virtualmachineinstancemigrations.kubevirt.io")
	})
}
