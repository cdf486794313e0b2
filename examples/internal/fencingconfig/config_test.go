package fencingconfig

import (
	"encoding/binary"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing/failover"
)

func sample(t *testing.T) string {
	text, err := os.ReadFile("testdata/fencing.yaml")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// build makes no request, so its client needs no server.
func build(text string) (failover.Options, error) {
	config, err := parse([]byte(text))
	if err != nil {
		return failover.Options{}, err
	}
	host := belay.Host{Client: dynamic.NewForConfigOrDie(&rest.Config{})}
	if _, _, err := config.Store(host, "belay-fencing"); err != nil {
		return failover.Options{}, err
	}
	return config.Failover(host, "belay-fencing")
}

func TestEveryKeyReachesItsOption(t *testing.T) {
	got, err := build(sample(t) + "nodeSelector: a=b\nlookAfter: 15s\nleaveIsolatedRunning: true\nlockNamespace: locks\ndeleteGoneNodes: true\ndeleteAttachments: true\n")
	if err != nil {
		t.Fatal(err)
	}
	var stages []string
	for _, stage := range got.Fencers {
		stages = append(stages, stage.Fencer.Name()+" "+stage.Timeout.String())
	}
	if diff := cmp.Diff([]string{"redfish 1m0s", "pdus 30s", "seeder 2m0s", "self-node-remediation 6m0s"}, stages); diff != "" {
		t.Error(diff)
	}
	want := failover.Options{
		Fencers: got.Fencers, PowerOff: true, PowerOn: true, UnreadyGrace: 45 * time.Second, MinHealthyPercent: 60, NodeSelector: "a=b",
		LookAfter: 15 * time.Second, LeaveIsolatedRunning: true, LockNamespace: "locks", DeleteGoneNodes: true, DeleteAttachments: true,
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestTheFileAsPeopleSaveIt(t *testing.T) {
	plain := sample(t)
	want, err := parse([]byte(plain))
	if err != nil {
		t.Fatal(err)
	}
	if plug := want.Fencers[1].Agent["node-1"][0].Parameters["plug"]; plug != "010" {
		t.Errorf("outlet 010 became %q", plug)
	}
	crlf := strings.ReplaceAll(plain, "\n", "\r\n")
	wide, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+crlf)))
	for name, text := range map[string]string{
		"CRLF":             crlf,
		"BOM":              "\ufeff" + plain,
		"BOM and comment":  "\ufeff# Rack “A”\r\n" + crlf,
		"UTF-16":           string(wide),
		"comments":         strings.ReplaceAll(plain, "\n", " # note\n\n"),
		"document markers": "---\n" + plain + "---\n",
		"no last newline":  strings.TrimSpace(plain),
		"yes for true":     strings.ReplaceAll(plain, "true", "yes"),
		"percent sign":     strings.Replace(plain, ": 60", ": 60%", 1),
		"leading zero":     strings.Replace(plain, ": 60", ": 060", 1),
		"anchors":          strings.Replace(strings.Replace(plain, "secret: pdu", "secret: &s pdu", 1), "secret: pdu", "secret: *s", 1),
		"as printed":       want.String(),
	} {
		if got, err := parse([]byte(text)); err != nil || !cmp.Equal(want, got) {
			t.Errorf("%s: %v\n%s", name, err, cmp.Diff(want, got))
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	const bmc = "fencers:\n- redfish:\n    "
	for text, want := range map[string]string{
		"":                                     "is empty",
		"# nothing\n":                          "is empty",
		"poweroff: true":                       `line 1: unknown key "poweroff"`,
		"powerOff: true\npowerOff: false":      "already defined at line 1",
		`powerOff: "true"`:                     "line 1: want true or false, without quotes",
		"powerOff: true\n---\npowerOn: true":   `line 2: "---" starts a second document`,
		"heartbeat:\n":                         "line 1: the value is missing",
		"heartbeat: {window: 10s}":             "directory is required",
		"heartbeat:\n\tdirectory: /x":          "line 2: it is indented with a tab",
		"heartbeat:\n\u00a0 directory: /x":     "line 2: it has a no-break",
		"heartbeat:\n  directory: /x\u200b":    "line 2: it has a no-break",
		"heartbeat:\n  directory: “/x”":        "line 2: it has curly quotes",
		"{}\n# caf\xe9 noir":                   "line 2: it is not UTF-8",
		"unreadyGrace: 30":                     "line 1: want a positive duration",
		"unreadyGrace: 0s":                     "line 1: want a positive duration",
		"minHealthyPercent: 0":                 "from 1 to 99",
		"minHealthyPercent: 66.6":              "from 1 to 99",
		"fencers:\n  seeder: {}":               "line 2: want a list",
		"fencers:\n- seeder:\n":                "line 2: the value is missing",
		"fencers:\n- timeout: 1s":              "fencer 1: it needs exactly one",
		"fencers:\n- redfish: {}":              "fencer 1: it lists no node",
		"fencers:\n- {name: x, seeder: {}}":    "only an agent fencer takes a name",
		"fencers:\n- kubevirt: {namespace: x}": "kubeconfig is required",
		bmc + "Node-1: {endpoint: 'https://a.example', secret: s}":      `node "Node-1" is not a Kubernetes name`,
		bmc + "n: {endpoint: 'https://a.example', secret: Hunter2}":     "the secret of n is not a Kubernetes name",
		"fencers:\n- seeder: {namespace: harvester-system.}":            "namespace is not a Kubernetes name",
		"```yaml\npowerOff: true\n```":                                  "line 1: it is a Markdown code fence",
		bmc + "n: {endpoint: 'https://a.example', password: hunter2}":   `line 3: unknown key "password"`,
		bmc + "n: {endpoint: 'https://u:hunter2@a.example', secret: s}": "node n: the endpoint must be",
		bmc + "n: hunter2": "line 3: want keys with values",
		"fencers:\n- agent: {n: [{agent: a, parameters: {password: hunter2}}]}": "belongs in the device's Secret",
	} {
		if _, err := build(text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "unter2") {
			t.Errorf("%q: got %v, want %q and no password", text, err, want)
		}
	}
}
