package harvester

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestUpgrading(t *testing.T) {
	for taint, want := range map[corev1.Taint]bool{
		{Key: "kubevirt.io/drain", Value: "draining", Effect: "NoSchedule"}:       true,
		{Key: "kubevirt.io/drain", Effect: "NoSchedule"}:                          false,
		{Key: "kubevirt.io/drain", Value: "draining", Effect: "PreferNoSchedule"}: false,
		{Key: "example.com/drain", Value: "draining", Effect: "NoSchedule"}:       false,
	} {
		node := &corev1.Node{Spec: corev1.NodeSpec{Taints: []corev1.Taint{{Key: corev1.TaintNodeUnschedulable}, taint}}}
		if got := Upgrading(node); got != want {
			t.Errorf("%s: got %t", taint.ToString(), got)
		}
	}
	if Upgrading(nil) {
		t.Error("a node that has gone is being upgraded")
	}
}
