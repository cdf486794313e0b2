package main

import (
	"archive/zip"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"sigs.k8s.io/yaml"

	authorizationv1 "k8s.io/api/authorization/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/volume/explain"
	"github.com/belay-k8s/belay/volume/longhorn"
)

var viewerRoles = []string{"explain", "evidence-reader", "token-reader"}

// collect writes a folder as rancher/support-bundle-kit does: a List for each resource that
// has objects, with every null and every empty string rewritten as "null".
func collect(t *testing.T, cell *testbed.Cell, namespaces ...string) string {
	dir := filepath.Join(t.TempDir(), "supportbundle_test")
	write := func(name string, text []byte) {
		cell.Must(os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		cell.Must(os.WriteFile(filepath.Join(dir, name), text, 0o600))
	}
	write("metadata.yaml", fmt.Appendf(nil, "bundleversion: 0.1.0\nbundlecreatedat: %q\n", time.Now().UTC().Format(time.RFC3339)))
	groups, err := cell.Kube.Discovery().ServerPreferredResources()
	cell.Must(err)
	wanted, null := regexp.MustCompile(`^(v1|(policy|storage|coordination|snapshot|kubevirt|longhorn|harvesterhci)[./].*)$`), regexp.MustCompile(`("[a-zA-Z]+":)null,`)
	for _, group := range groups {
		for _, resource := range group.APIResources {
			prefix, scopes := "/apis/", []string{""}
			if group.GroupVersion == "v1" {
				prefix = "/api/"
			}
			if resource.Namespaced {
				scopes = namespaces
			}
			if !wanted.MatchString(group.GroupVersion) || !slices.Contains(resource.Verbs, "list") || resource.Name == "componentstatuses" {
				continue
			}
			for _, namespace := range scopes {
				raw, err := cell.Kube.Discovery().RESTClient().Get().AbsPath(prefix+group.GroupVersion).SetHeader("Accept", "application/json").
					NamespaceIfScoped(namespace, resource.Namespaced).Resource(resource.Name).DoRaw(t.Context())
				cell.Must(err)
				var list struct{ Items []map[string]any }
				cell.Must(json.Unmarshal([]byte(strings.ReplaceAll(null.ReplaceAllString(string(raw), `$1"null",`), `""`, `"null"`)), &list))
				for _, item := range list.Items {
					item["apiVersion"], item["kind"] = group.GroupVersion, resource.Kind
				}
				text, err := yaml.Marshal(map[string]any{"apiVersion": "v1", "kind": "List", "items": list.Items})
				if cell.Must(err); len(list.Items) > 0 {
					write(filepath.Join("yamls", map[bool]string{false: "cluster", true: "namespaced"}[resource.Namespaced], namespace, group.GroupVersion, resource.Name+".yaml"), text)
				}
			}
		}
	}
	return dir
}

func zipped(t *testing.T, cell *testbed.Cell, dir string) string {
	file, err := os.Create(filepath.Join(t.TempDir(), "bundle.zip"))
	cell.Must(err)
	archive := zip.NewWriter(file)
	cell.Must(archive.AddFS(os.DirFS(filepath.Dir(dir))))
	cell.Must(archive.Close())
	cell.Must(file.Close())
	return file.Name()
}

// It is not parallel, so that the whole cluster stands still.
func TestABundleGivesTheFindingsOfTheLiveCluster(t *testing.T) {
	site := rig.NewSite(testbed.NewCell(t, testbed.CellOptions{}))
	ctx, live := site.Context(), newOperator(t, site.Cell, viewerRoles...)
	watch := live.start("status", "--watch", "--interval", "100ms", "--after", "1s")
	watch.awaitOutput(site.Cell, "Nothing that can be seen is stuck.")

	site.Migrate("move", "", kubevirt.TargetUnschedulable)
	_, err := site.Longhorn.AddSecondActiveEngine(ctx, site.Disk.Handle, site.Nodes[1])
	site.Must(err)
	site.Must(site.VM.Evict(ctx))
	for _, reason := range []belay.Reason{explain.ReasonUnschedulable, longhorn.ReasonTwoActiveEngines} {
		watch.awaitOutput(site.Cell, string(reason))
	}
	watch.interrupt()
	watch.exits(exitBlocked).prints(`^STUCK \(\d+s\)  PodUnschedulable  Pod `, "^  Holds up: VirtualMachineInstanceMigration .*/move", "^Hidden, as you may not read them: virtualmachinebackups")
	_, err = site.Kubectl("cordon", site.Nodes[0])
	site.Must(err)
	live.run(exitBlocked, "explain", "drain/"+site.Nodes[0]).prints("! PodUnschedulable: .*nowhere to go")

	var status explain.Status
	site.Until("the drain to show", func() bool {
		status = decoded[explain.Status](live.run(exitBlocked, "status", "-A", "--after", "1s", "-o", "json"))
		return len(status.Findings[0].HoldsUp) == 2
	})
	live.wroteNothing()
	dir := collect(t, site.Cell, site.Namespaces()...)
	offline := &operator{t: t, flags: append([]string{"--kubeconfig", "nowhere"}, live.flags[2:]...)}
	for _, path := range []string{dir, filepath.Dir(dir), zipped(t, site.Cell, dir)} {
		stored := decoded[explain.Status](offline.run(exitBlocked, "status", "-A", "--after", "1s", "-o", "json", "--bundle", path))
		if diff := cmp.Diff(ofCell(site.Cell, status.Findings), ofCell(site.Cell, stored.Findings)); diff != "" || len(stored.Findings) < 2 {
			t.Errorf("%s (-live +bundle):\n%s", path, diff)
		}
	}
	for _, what := range []string{"vm/vm1", "vmim/move", "pvc/root", "node/" + site.Nodes[0]} {
		from := func(o *operator, more ...string) []belay.Blocker {
			tree := decoded[explain.Tree](o.run(exitBlocked, append([]string{"explain", what, "-o", "json"}, more...)...))
			return tree.AllBlockers()
		}
		if diff := cmp.Diff(from(live), from(offline, "--bundle="+dir)); diff != "" {
			t.Errorf("explain %s (-live +bundle):\n%s", what, diff)
		}
	}

	site.Must(os.RemoveAll(filepath.Join(dir, "yamls/namespaced", site.Namespace)))
	offline.run(exitBlocked, "status", "-A", "--bundle", dir).prints("^As of 20", "LonghornTwoActiveEngines", "^Unknown, .*"+site.Namespace, "support-bundle-namespaces")
	offline.run(exitFailed, "explain", "vm/vm1", "--bundle", dir).prints("^error: .*left out.*support-bundle-namespaces")
	offline.run(exitFailed, "status", "--bundle", dir).prints("^error: .*left out.*support-bundle-namespaces")
}

// ofCell drops what earlier tests have left in the cluster.
func ofCell(cell *testbed.Cell, findings []explain.Finding) []explain.Finding {
	return slices.DeleteFunc(slices.Clone(findings), func(f explain.Finding) bool { return !strings.Contains(f.Object.String(), cell.Name+"-") })
}

func TestEveryFormatEscapesWhatCouldReorderOrHideText(t *testing.T) {
	const hostile = "a\x1b[2J\n\u009b\u202e\u2066\U000e0041 é"
	status := &explain.Status{
		Time: metav1.Now(), Hidden: []authorizationv1.ResourceAttributes{{Resource: hostile}},
		Findings: []explain.Finding{{Blocker: belay.Blocker{Reason: hostile, Message: hostile, Remedy: hostile}, HoldsUp: []belay.Ref{{Kind: "Pod", Name: hostile}}}},
	}
	for _, f := range []format{"", formatJSON, formatYAML} {
		var out strings.Builder
		s := newSession(genericiooptions.IOStreams{Out: &out})
		s.format = f
		if err := s.printStatus(status); err != nil || regexp.MustCompile(`[^\P{C}\n]`).MatchString(out.String()) {
			t.Errorf("format %q gave %v and %q", f, err, out.String())
		}
		var back explain.Status
		if f != "" && (yaml.Unmarshal([]byte(strings.ReplaceAll(out.String(), `\udb40\udc41`, `\U000e0041`)), &back) != nil || back.Findings[0].Message != hostile) {
			t.Errorf("format %q does not read back: %s", f, out.String())
		}
	}
}
