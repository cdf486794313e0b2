package evidence

import (
	"errors"
	"reflect"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var lastRenewal = time.Date(2026, 3, 1, 12, 0, 7, 250_000_000, time.UTC)

func silentNode() *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "node-1", UID: "uid-1"},
		Status: corev1.NodeStatus{
			NodeInfo: corev1.NodeSystemInfo{BootID: "boot-1", SystemUUID: "00112233-4455-6677-8899-aabbccddeeff"},
			Conditions: []corev1.NodeCondition{{
				Type: corev1.NodeReady, Status: corev1.ConditionUnknown,
				LastHeartbeatTime: metav1.Date(2026, 3, 1, 11, 58, 0, 0, time.UTC),
			}},
		},
	}
}

// Other releases and other tools read this form. A change to it needs a new version.
const goldenV1 = `{"node":"node-1","nodeUID":"uid-1","bootID":"boot-1",` +
	`"leaseRenewTime":"2026-03-01T12:00:07.250000Z","readyHeartbeatTime":"2026-03-01T11:58:00.000000Z",` +
	`"state":"Off","strength":"Observed","method":"redfish","by":"belay","detail":"PowerState is Off"}`

func TestStoredForm(t *testing.T) {
	r := Record{
		Node: "node-1", liveness: livenessOf(silentNode(), lastRenewal.In(time.FixedZone("east", 3600))),
		State: Off, Strength: Observed, Method: "redfish", By: "belay", Detail: "PowerState is Off",
	}
	got, err := r.encode(DefaultNamespace)
	if err != nil {
		t.Fatal(err)
	}
	immutable := true
	want := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: "belay-fencing", Name: "node-1", Labels: map[string]string{"fencing.harvesterhci.io/evidence": "true"}},
		Immutable:  &immutable,
		Data:       map[string]string{"version": "1", "evidence": goldenV1},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("stored as\n%v\nwant\n%v", got, want)
	}
	if back, err := decodeRecord(want); err != nil || back != r {
		t.Errorf("read back %+v, %v; want %+v", back, err, r)
	}
}

func TestUnreadableRecords(t *testing.T) {
	for name, data := range map[string]map[string]string{
		"empty":          nil,
		"later version":  {"version": "2", "evidence": goldenV1},
		"torn":           {"version": "1", "evidence": goldenV1[:40]},
		"another node's": {"version": "1", "evidence": `{"node":"node-2","state":"Off","strength":"Observed","method":"m"}`},
		"not stopped":    {"version": "1", "evidence": `{"node":"node-1","state":"Stopping","strength":"Observed","method":"m"}`},
		"no strength":    {"version": "1", "evidence": `{"node":"node-1","state":"Off","method":"m"}`},
		"no method":      {"version": "1", "evidence": `{"node":"node-1","state":"Off","strength":"Observed"}`},
	} {
		if _, err := decodeRecord(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}, Data: data}); !errors.Is(err, ErrUnreadable) {
			t.Errorf("%s: got %v, want ErrUnreadable", name, err)
		}
	}
}

func TestSignsOfLife(t *testing.T) {
	before := Target{Node: silentNode(), Renewed: lastRenewal}
	r := Record{liveness: livenessOf(before.Node, before.Renewed), State: Off}
	for _, tc := range []struct {
		name   string
		change func(*Target)
		holds  bool
	}{
		{"nothing", func(*Target) {}, true},
		{"tainted by a controller", func(n *Target) { n.Node.Spec.Taints = []corev1.Taint{{Key: "k"}} }, true},
		{"condition rewritten by a controller", func(n *Target) { n.Node.Status.Conditions[0].LastTransitionTime = metav1.Now() }, true},
		{"Lease renewed", func(n *Target) { n.Renewed = n.Renewed.Add(time.Microsecond) }, false},
		{"Lease renewed by a slow clock", func(n *Target) { n.Renewed = n.Renewed.Add(-time.Hour) }, false},
		{"Lease deleted", func(n *Target) { n.Renewed = time.Time{} }, false},
		{"status posted", func(n *Target) { n.Node.Status.Conditions[0].LastHeartbeatTime = metav1.Now() }, false},
		{"rebooted", func(n *Target) { n.Node.Status.NodeInfo.BootID = "boot-2" }, false},
		{"registered anew", func(n *Target) { n.Node.UID = "uid-2" }, false},
	} {
		now := Target{Node: silentNode(), Renewed: lastRenewal}
		tc.change(&now)
		if got := r.holds(livenessOf(now.Node, now.Renewed)); got != tc.holds {
			t.Errorf("%s: holds = %t", tc.name, got)
		}
		if same := Outage(now.Node, now.Renewed) == Outage(before.Node, before.Renewed); same != tc.holds {
			t.Errorf("%s: the same outage = %t", tc.name, same)
		}
	}
}

func TestDeletedNode(t *testing.T) {
	existing, deleted := livenessOf(silentNode(), lastRenewal), livenessOf(nil, time.Time{})
	for _, tc := range []struct {
		name   string
		record Record
		now    liveness
		holds  bool
	}{
		{"off before the deletion, which may hide a return", Record{liveness: existing, State: Off}, deleted, false},
		{"gone", Record{liveness: existing, State: Gone}, deleted, true},
		{"gone, Lease not yet collected", Record{liveness: existing, State: Gone}, livenessOf(nil, lastRenewal), true},
		{"attested after the deletion", Record{liveness: deleted, State: Off}, deleted, true},
		{"a kubelet still renews", Record{liveness: deleted, State: Off}, livenessOf(nil, lastRenewal), false},
		{"registered again", Record{liveness: deleted, State: Off}, existing, false},
	} {
		if got := tc.record.holds(tc.now); got != tc.holds {
			t.Errorf("%s: holds = %t", tc.name, got)
		}
	}
}
