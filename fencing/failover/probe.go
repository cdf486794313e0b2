package failover

import (
	"context"
	"time"

	admission "github.com/belay-k8s/belay/internal/policy"
)

// guardsProbe is the last answer to whether the taint guard and the launcher guard are in force.
type guardsProbe struct {
	at      time.Time
	inForce bool
}

// guarded probes about once a minute, however many nodes are late.
func (c *Controller) guarded(ctx context.Context) bool {
	last := c.probed.Load()
	if last == nil || c.client.Clock.Since(last.at) > time.Minute {
		last = &guardsProbe{at: c.client.Clock.Now(), inForce: admission.Guarded(ctx, c.client, c.policy.store.Namespace)}
		c.probed.Store(last)
	}
	return last.inForce
}
