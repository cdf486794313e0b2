package kubevirt_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestOnlyAHotplugPodIsRestarted(t *testing.T) {
	f := start(t, kubevirt.Options{})
	pods := f.create(kubevirt.VMOptions{Hotplug: f.claims("usb")}).Pods()
	for _, pod := range pods {
		if policy := pod.Spec.RestartPolicy; (policy == corev1.RestartPolicyAlways) != strings.HasPrefix(pod.Name, "hp-volume-") {
			t.Errorf("%s has the restart policy %s", pod.Name, policy)
		}
	}
	if len(pods) != 2 {
		t.Errorf("the VM has %d pods", len(pods))
	}
}
