package redfish

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	"k8s.io/utils/clock"
)

// refusalWait is how long an account that a BMC has refused is not tried again. An
// iDRAC can block a caller for ten minutes after three failed logins.
const refusalWait = 5 * time.Minute

// loginGuard keeps one Secret's account from being locked out of one BMC. A
// restart forgets what it knows, at the price of one more failed login.
type loginGuard struct {
	clock clock.PassiveClock
	// trial is held by the one call that tries an account which is not known to work.
	trial chan struct{}

	mu      sync.Mutex
	account [sha256.Size]byte
	last    loginResult
}

// loginResult is what the BMC last said of an account.
type loginResult struct {
	accepted, useSession bool
	refusedAt            time.Time
	refusal              error
}

func newLoginGuard(clock clock.PassiveClock) *loginGuard {
	return &loginGuard{clock: clock, trial: make(chan struct{}, 1)}
}

// run calls use, unless the BMC has lately refused the client's account.
func (g *loginGuard) run(ctx context.Context, c *client, use func() error) error {
	account := sha256.Sum256([]byte(c.username + "\x00" + c.password))
	if !g.recall(account).accepted {
		select {
		case g.trial <- struct{}{}:
			defer func() { <-g.trial }()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	last := g.recall(account)
	if last.refusal != nil && g.clock.Since(last.refusedAt) < refusalWait {
		return last.refusal
	}
	c.useSession = last.useSession
	err := use()
	switch {
	case c.refused:
		err = fmt.Errorf("%w; the account is tried again once its Secret changes, or %s later", err, refusalWait)
		g.record(account, loginResult{refusedAt: g.clock.Now(), refusal: err})
	case c.accepted || c.useSession != last.useSession:
		g.record(account, loginResult{accepted: c.accepted, useSession: c.useSession})
	}
	return err
}

func (g *loginGuard) recall(account [sha256.Size]byte) loginResult {
	g.mu.Lock()
	defer g.mu.Unlock()
	if account != g.account {
		return loginResult{}
	}
	return g.last
}

func (g *loginGuard) record(account [sha256.Size]byte, result loginResult) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.account, g.last = account, result
}
