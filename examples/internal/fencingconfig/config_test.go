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
	config, err := Parse([]byte(text))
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
	got, err := build(sample(t) + "powerOn: false\nnodeSelector: a=b\nlookAfter: 15s\nleaveIsolatedRunning: true\nlockNamespace: locks\ndeleteGoneNodes: true\ndeleteAttachments: true\n" +
		"storage: {longhorn: true, networkFenceClasses: [ceph]}\n")
	if err != nil {
		t.Fatal(err)
	}
	var stages []string
	for _, stage := range got.Fencers {
		stages = append(stages, stage.Fencer.Name()+" "+stage.Timeout.String())
	}
	if diff := cmp.Diff([]string{"redfish 1m0s", "pdus 30s", "seeder 2m0s", "fence-agents-remediation 6m0s"}, stages); diff != "" {
		t.Error(diff)
	}
	want := failover.Options{
		Fencers: got.Fencers, PowerOff: true, LeaveOff: true, UnreadyGrace: 45 * time.Second, MinHealthyPercent: 60, NodeSelector: "a=b",
		LookAfter: 15 * time.Second, LeaveIsolatedRunning: true, LockNamespace: "locks", DeleteGoneNodes: true, DeleteAttachments: true,
		FenceLonghorn: true, NetworkFenceClasses: []string{"ceph"},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestDummyIsAdmittedOnRequest(t *testing.T) {
	if _, err := build("fencers:\n- allowDummyForTests: true\n  agent: {n: [{agent: fence_dummy}]}"); err != nil {
		t.Error(err)
	}
}

func TestTheFileAsPeopleSaveIt(t *testing.T) {
	plain := sample(t)
	want, err := Parse([]byte(plain))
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
		if got, err := Parse([]byte(text)); err != nil || !cmp.Equal(want, got) {
			t.Errorf("%s: %v\n%s", name, err, cmp.Diff(want, got))
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	const bmc = "fencers:\n- redfish:\n    "
	for text, want := range map[string]string{
		"":                                     "is empty",
		"# nothing\n":                          "is empty",
		"poweroff: true":                       "line 1: field poweroff not found",
		"powerOff: true\npowerOff: false":      "already defined at line 1",
		`powerOff: "true"`:                     "line 1: cannot unmarshal !!str `true` into bool",
		"powerOff: true\n---\npowerOn: true":   `line 2: "---" starts a second document`,
		"storage:\n  longhorn:\n":              "line 2: the value is missing",
		"storage: {networkFenceClasses: ceph}": "line 1: cannot unmarshal !!str `ceph` into []string",
		"fencers:\n- medik8s: {kind: StorageBasedRemediation, namespace: x}": "its success is no evidence",
		"heartbeat:\n":                                                         "line 1: the value is missing",
		"heartbeat: {window: 10s}":                                             "directory is required",
		"heartbeat:\n\tdirectory: /x":                                          "line 2: found character that cannot start any token",
		"{}\n# caf\xe9 noir":                                                   "UTF-8",
		"unreadyGrace: 30":                                                     "line 1: want a positive duration",
		"unreadyGrace: 0s":                                                     "line 1: want a positive duration",
		"minHealthyPercent: 0":                                                 "from 1 to 99",
		"minHealthyPercent: 66.6":                                              "from 1 to 99",
		"fencers:\n  seeder: {}":                                               "line 2: cannot unmarshal !!map into []",
		"fencers:\n- seeder:\n":                                                "line 2: the value is missing",
		"fencers:\n- timeout: 1s":                                              "fencer 1: it needs exactly one",
		"fencers:\n- redfish: {}":                                              "fencer 1: it lists no node",
		"fencers:\n- {name: x, seeder: {}}":                                    "only an agent fencer takes a name",
		"fencers:\n- kubevirt: {namespace: x}":                                 "kubeconfig is required",
		bmc + "Node-1: {endpoint: 'https://a.example', secret: s}":             `node "Node-1" is not a Kubernetes name`,
		bmc + "n: {endpoint: 'https://a.example', secret: Hunter2}":            "the secret of n is not a Kubernetes name",
		"fencers:\n- seeder: {namespace: harvester-system.}":                   "namespace is not a Kubernetes name",
		"```yaml\npowerOff: true\n```":                                         "found character that cannot start any token",
		bmc + "n: {endpoint: 'https://a.example', password: hunter2}":          "line 3: field password not found",
		bmc + "n: {endpoint: 'https://u:hunter2@a.example', secret: s}":        "node n: the endpoint must be",
		bmc + "n: {endpoint: 'https://a.example', secret: s, uuid: x}":         "identifies a machine",
		bmc + "n: {endpoint: 'https://a.example', secret: s, fingerprint: ab}": "must be a SHA-256",
		bmc + "n: {endpoint: 'https://a.example', secret: s, serverName: b, insecureSkipVerify: true}": "set only one",
		"fencers:\n- agent: {n: [{agent: fence_dummy}]}":                                               "set allowDummyForTests",
		"fencers:\n- agent: {n: [{agent: a, parameters: {ssl_insecure: false}}]}":                      "turns verification off",
		"fencers:\n- agent: {n: [{agent: a, parameters: {password: hunter2}}]}":                        "belongs in the device's Secret",
	} {
		if _, err := build(text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "unter2") {
			t.Errorf("%q: got %v, want %q and no password", text, err, want)
		}
	}
}
