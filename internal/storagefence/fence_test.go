package storagefence

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Every later release must read this.
const firstFormat = `{"node":"a","bootID":"boot","workloads":[{"outage":"o","pods":["uid"],"volumes":[` +
	`{"pv":"root","driver":"driver.longhorn.io","handle":"h","id":"i","proven":true,"survivors":[{"name":"r","uuid":"u","instanceManager":"m","healthyAt":"t"}]},` +
	`{"pv":"data","driver":"rbd.csi.ceph.com","handle":"g","id":"j","class":"ceph","cidrs":["192.0.2.1/32"]}]}]}`

func stored(version, text string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "storage-fence.a"}, Data: map[string]string{"version": version, "fence": text}}
}

func TestAFenceLastsUntilANewBoot(t *testing.T) {
	fence, err := Decode(stored("1", firstFormat))
	if err != nil || !slices.Equal(fence.Covered(), []string{"root"}) || fence.Workloads[0].Volumes[0].Survivors[0] != (Replica{"r", "u", "m", "t"}) {
		t.Fatalf("got %+v, %v", fence, err)
	}
	for boot, ended := range map[string]bool{"boot": false, "": false, "next": true} {
		if fence.Ended(nil) || fence.Ended(&corev1.Node{Status: corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{BootID: boot}}}) != ended {
			t.Errorf("in boot %q, want ended to be %t", boot, ended)
		}
	}
}

func TestUnreadableFences(t *testing.T) {
	for want, object := range map[string]*corev1.ConfigMap{
		`version is "2"`: stored("2", firstFormat),
		"JSON":           stored("1", firstFormat[:20]),
		"another node":   stored("1", `{"node":"b","bootID":"boot"}`),
		"no boot":        stored("1", `{"node":"a"}`),
	} {
		if fence, err := Decode(object); fence != nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAnotherMachineEndsNoFence(t *testing.T) {
	node := func(boot, uuid, id string) *corev1.Node {
		return &corev1.Node{Status: corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{BootID: boot, SystemUUID: uuid, MachineID: id}}}
	}
	for name, tc := range map[string]struct {
		fenced, now *corev1.Node
		ended       bool
	}{
		"reinstalled":          {node("1", "ab", "x"), node("2", "AB", "y"), true},
		"replaced":             {node("1", "ab", "x"), node("2", "cd", "x"), false},
		"it does not say":      {node("1", "ab", "x"), node("2", "", ""), false},
		"no UUID, rebooted":    {node("1", "", "x"), node("2", "", "x"), true},
		"no UUID, and another": {node("1", "", "x"), node("2", "", "y"), false},
	} {
		if fence := New(tc.fenced); fence.Ended(tc.now) != tc.ended {
			t.Errorf("%s: want ended to be %t", name, tc.ended)
		}
	}
}
