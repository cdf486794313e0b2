package manifests_test

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// tool returns a way to run a real program, or skips the test.
func tool(t *testing.T, name string) func(args ...string) (string, error) {
	if _, err := exec.LookPath(name); err != nil {
		t.Skipf("Skipping: %s is not on the PATH", name)
	}
	return func(args ...string) (string, error) {
		command := exec.CommandContext(t.Context(), name, args...)
		command.Env = append(os.Environ(), "HOME="+t.TempDir(), "KUBECONFIG="+os.DevNull)
		out, err := command.CombinedOutput()
		return string(out), err
	}
}

func objectsIn(t *testing.T, text string) map[string]*unstructured.Unstructured {
	objects := map[string]*unstructured.Unstructured{}
	for decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(text)); ; {
		obj := &unstructured.Unstructured{}
		if err := decoder.Decode(&obj.Object); errors.Is(err, io.EOF) {
			return objects
		} else if err != nil {
			t.Fatalf("%v in\n%s", err, text)
		}
		if obj.Object != nil {
			objects[obj.GetKind()+" "+obj.GetNamespace()+"/"+obj.GetName()] = obj
		}
	}
}

func TestTheChartHasAValueForEachComponentAndRefusesSlips(t *testing.T) {
	helm, values := tool(t, "helm"), read(t, "values.yaml")
	components, _ := os.ReadDir("components")
	for _, component := range components {
		if !strings.Contains(values, "\n  "+component.Name()+": ") {
			t.Errorf("values.yaml lacks the component %s", component.Name())
		}
	}
	for set, want := range map[string]string{
		"image.repository=":                    "Set image.repository",
		"components.teardwn=true":              "teardwn is no component",
		"components.heartbeat=true":            "needs components.failover",
		"component.teardown=true":              "component",
		"namespaces.evidence=harvester-system": "must differ",
		"namespaces.tokens=Not_A_Name":         "tokens",
		"fencing=powerOff: true":               "needs components.failover",
	} {
		if out, err := helm("template", ".", "--set", "image.repository=r", "--set", set); err == nil || !strings.Contains(out, want) {
			t.Errorf("%s: got %v and %.300s", set, err, out)
		}
	}
}

func TestTheAddonsValuesRenderThePackagedChart(t *testing.T) {
	helm, dir := tool(t, "helm"), t.TempDir()
	spec, _, _ := unstructured.NestedMap(objectsIn(t, read(t, "addon.yaml"))["Addon belay-system/belay"].Object, "spec")
	if err := os.WriteFile(dir+"/values.yaml", []byte(spec["valuesContent"].(string)), 0o600); err != nil {
		t.Fatal(err)
	}
	if out, err := helm("package", ".", "--destination", dir); err != nil {
		t.Fatal(out)
	}
	out, err := helm("template", filepath.Join(dir, spec["chart"].(string)+"-"+spec["version"].(string)+".tgz"), "--values", dir+"/values.yaml",
		"--namespace", "belay-system", "--set", "monitoring.enabled=true,monitoring.dashboardNamespace=grafana")
	if err != nil {
		t.Fatal(out)
	}
	const alerts = "PrometheusRule belay-system/belay"
	rendered := objectsIn(t, out)
	if diff := cmp.Diff(objectsIn(t, read(t, "monitoring/alerts.yaml"))[alerts].Object["spec"], rendered[alerts].Object["spec"]); diff != "" {
		t.Errorf("the chart changes the alerts:\n%s", diff)
	}
	if dashboard, _, _ := unstructured.NestedString(rendered["ConfigMap grafana/belay-dashboard"].Object, "data", "belay.json"); dashboard != read(t, "monitoring/dashboard.json") {
		t.Errorf("the chart's dashboard is %s", dashboard)
	}
}

func TestPromtoolPassesEachAlertAndEachPanel(t *testing.T) {
	promtool, dir := tool(t, "promtool"), t.TempDir()
	source, tests := read(t, "monitoring/alerts.yaml"), read(t, "testdata/alerts_test.yaml")
	runbook := strings.Split(read(t, "../../docs/runbook.md"), "\n")
	for _, alert := range regexp.MustCompile(`- alert: (\w+)`).FindAllStringSubmatch(source, -1) {
		if name := alert[1]; !strings.Contains(tests, "alertname: "+name+"\n") || !slices.Contains(runbook, "### "+name) || !strings.Contains(source, "runbook.md#"+strings.ToLower(name)+"\n") {
			t.Errorf("%s lacks a test, a heading in the runbook or a link to it", name)
		}
	}
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(read(t, "monitoring/dashboard.json")), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatalf("the dashboard has %d panels: %v", len(dashboard.Panels), err)
	}
	panels := "groups:\n- name: panels\n  rules:\n"
	for _, panel := range dashboard.Panels {
		panels += "  - {record: panel, expr: '" + panel.Targets[0].Expr + "'}\n"
	}
	rules, _ := json.Marshal(objectsIn(t, source)["PrometheusRule belay-system/belay"].Object["spec"])
	for name, text := range map[string]string{"rules.yaml": string(rules), "tests.yaml": tests, "panels.yaml": panels} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, args := range [][]string{{"test", "rules", dir + "/tests.yaml"}, {"check", "rules", dir + "/panels.yaml"}} {
		if out, err := promtool(args...); err != nil {
			t.Errorf("promtool %v: %s", args, out)
		}
	}
}
