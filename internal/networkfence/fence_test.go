package networkfence

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/storagefence"
)

var volume = storagefence.Volume{ID: "own", Class: "ceph", CIDRs: []string{"192.0.2.1/32"}}

func succeeded(node string) *fence {
	f := &fence{ObjectMeta: metav1.ObjectMeta{Name: volume.ID, Generation: 1, Annotations: map[string]string{annotationNode: node}}}
	f.Spec.Class, f.Spec.State, f.Spec.CIDRs, f.Status.Result, f.Status.Message = volume.Class, fenced, volume.CIDRs, "Succeeded", fencedMessage
	return f
}

func TestOnlyAnUnchangedFenceIsProof(t *testing.T) {
	if step := (Fencer{}).raise("a", volume, succeeded("a")); step.Stage != storagefence.Proven {
		t.Errorf("got %+v", step)
	}
	for name, change := range map[string]func(*fence){
		"edited":          func(f *fence) { f.Generation = 3 },
		"another class":   func(f *fence) { f.Spec.Class = "other" },
		"other addresses": func(f *fence) { f.Spec.CIDRs = []string{"192.0.2.2/32"} },
		"failed":          func(f *fence) { f.Status.Result = "Failed" },
		"unfenced":        func(f *fence) { f.Status.Message = unfencedMessage },
	} {
		f := succeeded("a")
		change(f)
		if step := (Fencer{}).raise("a", volume, f); step.Stage != storagefence.Begun || step.Blocker == nil {
			t.Errorf("%s: got %+v", name, step)
		}
	}
}

func TestUnfencingUndoesNobodyElsesFence(t *testing.T) {
	own, other := succeeded("a"), succeeded("")
	other.Name, other.Spec.CIDRs = "other", []string{"192.0.2.0/24"}
	if step := (Fencer{}).lift("a", volume, own, []*fence{own, other}); step.Write != nil || step.Blocker.Object.Name != "other" {
		t.Errorf("got %+v", step)
	}
	// The message of the fencing is still there.
	own.Spec.State = unfenced
	if step := (Fencer{}).lift("a", volume, own, nil); step.Stage != storagefence.Begun || step.Write != nil {
		t.Errorf("got %+v", step)
	}
}

func TestAddressesThatAreNotTheNodesAlone(t *testing.T) {
	node := func(name, address string) *corev1.Node {
		return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Address: address}}}}
	}
	s := survey{nodes: []*corev1.Node{node("a", "192.0.2.1"), node("b", "192.0.2.2")}, clients: map[string]addresses{"b": {"ceph": {"198.51.100.2/32"}}}}
	for cidr, want := range map[string]string{"192.0.2.1/32": "", "192.0.2.0/24": "node b", "198.51.100.0/24": "node b", "192.0.2.1": "not a CIDR"} {
		if got := s.shared("a", []string{cidr}); !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("%s: got %q, want %q", cidr, got, want)
		}
	}
}

func TestTheLastBootsAddressesAreNotThisBoots(t *testing.T) {
	var stored *corev1.ConfigMap
	for i, step := range []struct{ boot, start, state, cidr, want string }{
		{"1", "monday", "Connected", "old", "old"},
		{"2", "monday", "Connected", "old", ""},
		{"2", "monday", "Connected", "old", ""},
		{"2", "friday", "Retrying", "old", ""},
		{"2", "friday", "Connected", "new", "new"},
		{"2", "sunday", "Retrying", "newer", "new newer"},
		{"3", "", "Connected", "new", "new"},
	} {
		s := &sidecar{}
		if err := json.Unmarshal(fmt.Appendf(nil, `{"metadata":{"annotations":{"sidecar.csiaddons.openshift.io/lastUpdatedAt":%q}},"spec":{"driver":{"nodeID":"a"}},`+
			`"status":{"state":%q,"networkFenceClientStatus":[{"networkFenceClassName":"ceph","ClientDetails":[{"cidrs":[%q]}]}]}}`, step.start, step.state, step.cidr), s); err != nil {
			t.Fatal(err)
		}
		known := recordOf(stored, step.boot)
		known.learn("a", []*sidecar{s})
		text, err := json.Marshal(known)
		if got := strings.Join(known.Addresses["ceph"], " "); err != nil || got != step.want {
			t.Errorf("step %d: got %q, %v; want %q", i, got, err, step.want)
		}
		stored = &corev1.ConfigMap{Data: map[string]string{"bootID": step.boot, "addresses": string(text)}}
	}
}
