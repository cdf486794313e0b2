package lease_test

import (
	"context"
	"fmt"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/testsupport/tokencontract"
	"github.com/belay-k8s/belay/lease"
)

func ExampleLock_Run() {
	var t tokencontract.ExampleT
	defer t.End()
	// In a cluster, give the host a Client instead.
	host, leases, ctx := belay.Host{}, cancellationtest.New(&t).Leases, context.Background()
	compact := func(_ context.Context, epoch int64) error {
		fmt.Println("compacting in epoch", epoch)
		return nil
	}

	lock, err := lease.NewLock(host, "exports", "compactor", lease.LockOptions{Leases: leases})
	if err != nil {
		panic(err)
	}
	err = lock.Run(ctx, func(ctx context.Context, grant lease.Grant) error {
		return compact(ctx, grant.Epoch) // ctx ends if the lock is lost.
	})
	fmt.Println(err)
	// Output:
	// compacting in epoch 1
	// <nil>
}

func ExampleLock_TryAcquire() {
	var t tokencontract.ExampleT
	defer t.End()
	cluster := cancellationtest.New(&t)

	for _, holder := range []string{"first", "second"} {
		lock, err := lease.NewLock(belay.Host{Clock: cluster.Clock}, "exports", "compactor", lease.LockOptions{Holder: holder, Leases: cluster.Leases})
		if err != nil {
			panic(err)
		}
		_, err = lock.TryAcquire(context.Background())
		fmt.Println(holder, err)
	}
	// Output:
	// first <nil>
	// second Lease exports/compactor is held by "first" until 2030-01-01T00:00:16Z
}

func ExampleStore_Edit() {
	var t tokencontract.ExampleT
	defer t.End()
	store, err := lease.NewStore(belay.Host{}, "exports", lease.StoreOptions{Leases: cancellationtest.New(&t).Leases})
	if err != nil {
		panic(err)
	}

	for _, node := range []string{"node-1", "node-2"} {
		stored, err := store.Edit(context.Background(), "export", nil, func(_ context.Context, current *coordinationv1.Lease) (*coordinationv1.Lease, error) {
			if current != nil {
				return nil, nil // The first choice stands.
			}
			return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"node": node}}}, nil
		})
		if err != nil {
			panic(err)
		}
		fmt.Println(stored.Labels["node"])
	}
	// Output:
	// node-1
	// node-1
}
