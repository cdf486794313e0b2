package cancellation

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/retry"
)

// priorityLimiter lets a few requests be under way at once. A client's rate limit serves them in
// turn, so without it a renewal or a cancel would wait behind those of every Do and Own.
type priorityLimiter chan struct{}

// persist makes the request in its turn, and repeats it while it fails for a passing reason.
func (l priorityLimiter) persist(ctx context.Context, client *kube.Client, request func() error) error {
	for pauses := retry.NewBackoff(client.Clock); ; {
		select {
		case l <- struct{}{}:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		err := request()
		<-l
		if _, slow := engine.TimedOut(err); ctx.Err() != nil || !slow && !retry.Transient(err) {
			return err
		}
		client.Logger(ctx).Error(err, "Request failed; trying again")
		if !retry.Sleep(ctx, client.Clock, pauses.Next(err)) {
			return errors.Join(context.Cause(ctx), err)
		}
	}
}

// persist is write for a call that blocks anyway, and so can outlast an outage.
func (m *Manager) persist(ctx context.Context, uid types.UID, e edit) (token Token, err error) {
	err = m.routine.persist(ctx, m.client, func() error {
		token, err = m.write(ctx, uid, e)
		return err
	})
	return token, err
}
