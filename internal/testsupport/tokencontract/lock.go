package tokencontract

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/leaselock"
)

const lockName = "node-one"

func (s *scene) lock(holder string) *leaselock.Lock {
	return must(leaselock.New(s.Host, s.Namespace, lockName, leaselock.Options{Holder: holder, Duration: time.Hour, Leases: s.Client}))
}

func (s *scene) expireLock() {
	s.editLease(lockName, func(l *coordinationv1.Lease) { l.Spec.RenewTime.Time = l.Spec.RenewTime.Add(-2 * time.Hour) })
}

var lockCases = map[string]func(*scene){
	"a lock excludes, and its epoch grows across expiry and deletion": func(s *scene) {
		a, b := s.lock("a"), s.lock("b")
		first := must(a.TryAcquire(s.ctx))
		s.want(must(s.lock("a").TryAcquire(s.ctx)).Epoch == first.Epoch, "renewing changed the epoch")
		s.must(b.Release(s.ctx))
		_, err := b.TryAcquire(s.ctx)
		var held *leaselock.HeldError
		s.want(errors.As(err, &held) && held.Holder == "a" && held.Until.After(first.Expires), "got %v", err)

		s.expireLock()
		second := must(b.TryAcquire(s.ctx))
		s.expireLock()
		third := must(b.TryAcquire(s.ctx))
		s.must(b.Release(s.ctx))
		s.want(s.lease(lockName) == nil, "releasing left the Lease")
		fourth := must(a.TryAcquire(s.ctx))
		s.want(0 < first.Epoch && first.Epoch < second.Epoch && second.Epoch < third.Epoch && third.Epoch < fourth.Epoch, "epochs %v", []leaselock.Grant{first, second, third, fourth})
	},

	"a lock keeps the rules of medik8s": func(s *scene) {
		now := s.now(s.cli("cli", defaults))
		must(s.Leases.Create(s.ctx, &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Name: lockName},
			Spec:       coordinationv1.LeaseSpec{HolderIdentity: ptr.To("node-maintenance"), LeaseDurationSeconds: ptr.To[int32](3600), RenewTime: &metav1.MicroTime{Time: now}},
		}, metav1.CreateOptions{}))
		_, err := s.lock("a").TryAcquire(s.ctx)
		s.wantError(err, lockName, `held by "node-maintenance"`)
		s.expireLock()
		must(s.lock("a").TryAcquire(s.ctx))
		got := s.lease(lockName).Spec
		s.want(*got.HolderIdentity == "a" && *got.LeaseDurationSeconds == 3600 && got.RenewTime.After(now.Add(-time.Minute)), "the spec is %v", got)
	},

	"holders take turns": func(s *scene) {
		var inside, last atomic.Int64
		var holders sync.WaitGroup
		shared := s.lock("")
		for _, lock := range []*leaselock.Lock{shared, shared, s.lock(""), s.lock("")} {
			holders.Add(1)
			go func() {
				defer holders.Done()
				err := lock.Run(s.ctx, func(ctx context.Context, grant leaselock.Grant) error {
					s.want(inside.Add(1) == 1, "two hold the lock")
					defer inside.Add(-1)
					s.want(last.Swap(grant.Epoch) < grant.Epoch, "the epoch %d did not grow", grant.Epoch)
					_, err := s.Leases.Get(ctx, lockName, metav1.GetOptions{})
					return err
				})
				s.want(err == nil, "Run: %v", err)
			}()
		}
		holders.Wait()
	},

	"a lock's context ends when it is taken, and the taker keeps it": func(s *scene) {
		err := s.lock("a").Run(s.ctx, func(ctx context.Context, _ leaselock.Grant) error {
			s.editLease(lockName, func(l *coordinationv1.Lease) { l.Spec.HolderIdentity = ptr.To("thief") })
			s.await("the context to end", func() bool { return ctx.Err() != nil })
			s.want(errors.Is(context.Cause(ctx), leaselock.ErrLost) && errors.Is(context.Cause(ctx), context.Canceled), "cause %v", context.Cause(ctx))
			return nil
		})
		s.wantError(err, `taken by "thief"`)
		s.want(s.lease(lockName) != nil, "the loser released the taker's lock")
	},
}
