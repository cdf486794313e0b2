package lease_test

import (
	"context"
	"fmt"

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
