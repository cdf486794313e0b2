package kubevirt

import (
	"sync"
	"time"
)

// Delays of the recorded handlers and launchers, each from the step before.
const (
	bootDelay          = 650 * time.Millisecond
	portsDelay         = 1200 * time.Millisecond
	transferStartDelay = 1250 * time.Millisecond
	domainDetectDelay  = 450 * time.Millisecond
	transferDuration   = 3300 * time.Millisecond
	completionDelay    = 100 * time.Millisecond
	abortRelayDelay    = 450 * time.Millisecond
	abortDuration      = 850 * time.Millisecond
	targetLabelDelay   = 400 * time.Millisecond
	targetExitDelay    = 1300 * time.Millisecond
	sourceExitDelay    = 1100 * time.Millisecond
	recoveryRecheck    = 2 * time.Second
	slotRetryDelay     = 5 * time.Second
)

// Upstream's timeouts.
const (
	launcherTimeout      = 280 * time.Second
	emptySourceTimeout   = 45 * time.Second
	unschedulableTimeout = 300 * time.Second
	pendingTimeout       = 900 * time.Second
	heartbeatTimeout     = 5 * time.Minute
	nodeRecheck          = time.Minute
	firstBackoff         = 20 * time.Second
)

// soonest is the shortest wait that a reconcile has met.
type soonest time.Duration

// over reports whether a wait has ended, and otherwise remembers it.
func (s *soonest) over(remaining time.Duration) bool {
	if remaining > 0 && (*s == 0 || remaining < time.Duration(*s)) {
		*s = soonest(remaining)
	}
	return remaining <= 0
}

// clock measures timeouts: real time, plus what has been skipped.
type clock struct {
	mu      sync.Mutex
	skipped time.Duration
	starts  map[string]time.Time
}

// remaining returns what is left of a timeout that began with the first call
// under this name.
func (c *clock) remaining(name string, timeout time.Duration) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now().Add(c.skipped)
	if c.starts == nil {
		c.starts = map[string]time.Time{}
	}
	if _, ok := c.starts[name]; !ok {
		c.starts[name] = now
	}
	return timeout - now.Sub(c.starts[name])
}

func (c *clock) reset(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.starts, name)
}

// Skip lets time pass for the timeouts that have begun: a target's wait for its
// domain (280 s), the exit of a source whose guest has left (45 s), pending
// target pods, the transfer's limits, the back-off of evacuations, and the
// heartbeats of handlers that are down. Live handlers beat.
func (k *KubeVirt) Skip(d time.Duration) {
	k.clock.mu.Lock()
	k.clock.skipped += d
	k.clock.mu.Unlock()
	for _, node := range k.world.Nodes {
		if !k.handlerUp(node) {
			k.script.edit(func(s *script) { s.unheard[node] += d })
		}
	}
	k.wakeAll()
	k.heartbeats.AddAll()
	k.nodeController.AddAll()
}
