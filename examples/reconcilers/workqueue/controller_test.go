package workqueue

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"
)

func TestAPodQueuesNoImpossibleName(t *testing.T) {
	for name, want := range map[string]int{"move-1": 1, "": 0, "a/b": 0, "..": 0, "100%": 0} {
		c := &Controller{queue: workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]())}
		c.enqueueMigrationOf(&metav1.ObjectMeta{Namespace: "shop", Annotations: map[string]string{"kubevirt.io/migrationJobName": name}})
		if got := c.queue.Len(); got != want {
			t.Errorf("%q queued %d keys, want %d", name, got, want)
		}
		c.queue.ShutDown()
	}
}
