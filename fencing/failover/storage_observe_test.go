package failover

import (
	"context"
	"errors"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/scheme"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
)

func TestAFailedReadVerifiesNoStorageFence(t *testing.T) {
	api, lists := fake.NewSimpleDynamicClient(scheme.Scheme), 0
	// The first list is for the node's pods, and the second for where its workloads are.
	api.PrependReactor("list", "persistentvolumes", func(clienttesting.Action) (bool, runtime.Object, error) {
		lists++
		return lists > 1, nil, errors.New("the list failed")
	})
	client, err := kube.NewClient(belay.Host{Client: api})
	if err != nil {
		t.Fatal(err)
	}
	c := &Controller{client: client, memory: newMemory(client.Clock), policy: policyOf(Options{FenceLonghorn: true})}
	s := snapshot{
		name: "a", node: newNode("a", corev1.ConditionUnknown), outage: "o", silentFor: time.Hour,
		journal: journal{Node: "a", Outage: "o", Token: "t", Workloads: []workload{workloadOf(newPod("db", "Job"))}},
		storage: storage{fence: &storagefence.Fence{Node: "a", BootID: "boot", Workloads: []storagefence.Workload{{Outage: "o", Released: true}}}},
	}
	if c.observeStorage(context.Background(), &s); lists != 2 || s.storage.err == nil {
		t.Fatalf("%d lists gave the error %v", lists, s.storage.err)
	}
	for _, w := range decide(c.policy, s).writes {
		if w.journal.Verified || w.verb == settleToken {
			t.Errorf("it would %s", w.action())
		}
	}
}
