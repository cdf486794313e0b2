package failover

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/scheme"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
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

func TestAFailedReadPowersOffNoEmptiedNode(t *testing.T) {
	for name, tc := range map[string]struct {
		// The resource can be read that many times.
		resource       string
		reads          int
		open, powerOff bool
	}{
		"the fence":                 {resource: "configmaps"},
		"the node's pods":           {resource: "pods"},
		"where the workloads are":   {resource: "persistentvolumes", reads: 1},
		"with a workload yet to go": {resource: "networkfences", open: true, powerOff: true},
	} {
		t.Run(name, func(t *testing.T) {
			ctx := context.Background()
			api := fake.NewSimpleDynamicClientWithCustomListKinds(scheme.Scheme, map[schema.GroupVersionResource]string{
				{Group: "csiaddons.openshift.io", Version: "v1alpha1", Resource: "networkfences"}: "NetworkFenceList",
			})
			client, err := kube.NewClient(belay.Host{Client: api})
			if err != nil {
				t.Fatal(err)
			}
			p, s := dueForPowerOff()
			p.FenceLonghorn, p.store.Namespace, s.token.State = true, "fencing", cancellation.Committed
			s.node.Spec.Taints, s.journal.Workloads = []corev1.Taint{storageTaint}, []workload{workloadOf(newPod("db", "Job"))}
			fence := storagefence.Fence{Node: "a", BootID: "boot", Workloads: []storagefence.Workload{
				{Outage: s.outage, Released: !tc.open, Volumes: []storagefence.Volume{{Class: "ceph"}}},
			}}
			if err := fence.Save(ctx, client, p.store.Namespace, nil); err != nil {
				t.Fatal(err)
			}
			api.PrependReactor("*", tc.resource, func(clienttesting.Action) (bool, runtime.Object, error) {
				tc.reads--
				return tc.reads < 0, nil, errLost
			})
			c := &Controller{client: client, memory: newMemory(client.Clock), policy: p}
			c.readFence(ctx, &s)
			if c.observeStorage(ctx, &s); !errors.Is(s.storage.err, errLost) {
				t.Fatalf("got the error %v", s.storage.err)
			}
			got := decide(p, s)
			if slices.Contains(got.verbs(), powerOff) != tc.powerOff || got.malformed() != nil || !slices.Contains(got.reasons(), ReasonStorageFencePending) {
				t.Errorf("got %q, blocked by %v", got.verbs(), got.reasons())
			}
		})
	}
}
