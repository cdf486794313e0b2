package harvester

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestEveryTargetThatIsReadIsAlsoRemoved(t *testing.T) {
	for _, key := range []string{"targetVolume", "TargetVolume"} {
		vm := &metav1.ObjectMeta{Annotations: map[string]string{AnnotationClaims: `[{"metadata":{"name":"root"},"` + key + `":"copy"}]`}}
		left, err := WithoutTargets(vm)
		if TargetVolumes(vm)["root"] != "copy" || err != nil || left != `[{"metadata":{"name":"root"}}]` {
			t.Errorf("%s: read %v, and left %s, %v", key, TargetVolumes(vm), left, err)
		}
	}
}
