package bench_test

import (
	"context"
	"fmt"
	goruntime "runtime"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/kube"
)

// floor is a bare update of a bare Lease, which has a holder, a duration and two
// times, seen by a bare watch in another client.
type floor struct {
	// create returns a function that updates the new Lease, with no read.
	create func() (update func() error, err error)
	events <-chan watch.Event
}

func (x bench) floor() floor {
	x = newBench(x.B, x.typed) // Another namespace keeps the tokens out of its watch.
	ctx := x.Context()
	bare := func() *coordinationv1.Lease {
		now := metav1.NowMicro()
		return &coordinationv1.Lease{
			TypeMeta:   metav1.TypeMeta{APIVersion: "coordination.k8s.io/v1", Kind: "Lease"},
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("bare-", serial.Add(1))},
			Spec:       coordinationv1.LeaseSpec{HolderIdentity: ptr.To("one"), LeaseDurationSeconds: ptr.To[int32](3600), AcquireTime: &now, RenewTime: &now},
		}
	}
	var f floor
	var watcher watch.Interface
	var err error
	if x.typed {
		leases := kubernetes.NewForConfigOrDie(x.config(nil)).CoordinationV1().Leases(x.namespace)
		f.create = func() (func() error, error) {
			lease, err := leases.Create(ctx, bare(), metav1.CreateOptions{})
			return func() error {
				lease.Spec.HolderIdentity = ptr.To("two")
				_, err := leases.Update(ctx, lease, metav1.UpdateOptions{})
				return err
			}, err
		}
		watcher, err = kubernetes.NewForConfigOrDie(x.config(nil)).CoordinationV1().Leases(x.namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: "0"})
	} else {
		leases := dynamic.NewForConfigOrDie(x.config(nil)).Resource(kube.Leases.GVR).Namespace(x.namespace)
		f.create = func() (func() error, error) {
			content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(bare())
			if err != nil {
				return nil, err
			}
			lease, err := leases.Create(ctx, &unstructured.Unstructured{Object: content}, metav1.CreateOptions{})
			return func() error {
				lease.Object["spec"].(map[string]any)["holderIdentity"] = "two"
				_, err := leases.Update(ctx, lease, metav1.UpdateOptions{})
				return err
			}, err
		}
		watcher, err = dynamic.NewForConfigOrDie(x.config(nil)).Resource(kube.Leases.GVR).Namespace(x.namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: "0"})
	}
	x.must(err)
	f.events = watcher.ResultChan()
	return f
}

// await reads n events.
func (f floor) await(n int, want watch.EventType) error {
	for range n {
		if event := <-f.events; event.Type != want {
			return fmt.Errorf("the bare watch gave %q, want %s", event.Type, want)
		}
	}
	return nil
}

// leaderElectionLoss is how long client-go's leader, on the usual 15, 10 and 2
// seconds, takes to notice that its Lease was taken.
func (x bench) leaderElectionLoss() time.Duration {
	client := kubernetes.NewForConfigOrDie(x.config(nil)).CoordinationV1()
	leading := make(chan context.Context)
	go leaderelection.RunOrDie(x.Context(), leaderelection.LeaderElectionConfig{
		Lock: &resourcelock.LeaseLock{
			LeaseMeta: metav1.ObjectMeta{Namespace: x.namespace, Name: "leader"}, Client: client, LockConfig: resourcelock.ResourceLockConfig{Identity: "leader"},
		},
		LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: 2 * time.Second,
		Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: func(ctx context.Context) { leading <- ctx }, OnStoppedLeading: func() {}},
	})
	led, started := <-leading, time.Now()
	_, err := client.Leases(x.namespace).Patch(x.Context(), "leader", "application/merge-patch+json", []byte(`{"spec":{"holderIdentity":"thief"}}`), metav1.PatchOptions{})
	x.must(err)
	<-led.Done()
	return time.Since(started)
}

// listedBytes is the heap that the namespace's Leases take as unstructured objects.
func (x bench) listedBytes() float64 {
	leases, before := dynamic.NewForConfigOrDie(x.config(nil)).Resource(kube.Leases.GVR).Namespace(x.namespace), liveHeap()
	list, err := leases.List(x.Context(), metav1.ListOptions{})
	x.must(err)
	defer goruntime.KeepAlive(list)
	return liveHeap() - before
}
