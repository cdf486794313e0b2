package controllerruntime

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAPodQueuesNoImpossibleName(t *testing.T) {
	for name, want := range map[string]int{"move-1": 1, "": 0, "a/b": 0, "..": 0, "100%": 0} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Annotations: map[string]string{"kubevirt.io/migrationJobName": name}}}
		if got := migrationOfPod(t.Context(), pod); len(got) != want {
			t.Errorf("%q queued %v, want %d keys", name, got, want)
		}
	}
}
