package crash

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed"
)

var errDead = errors.New("the process has been killed")

// process is one controller. From its death on, none of its requests is sent.
type process struct {
	run  func(context.Context)
	ctx  context.Context
	kill context.CancelFunc
	done sync.WaitGroup
}

func newProcess(t *testing.T, s Scenario, trap *trap, staleCaches bool) *process {
	p := &process{}
	p.ctx, p.kill = context.WithCancel(s.Cell.Context())
	t.Cleanup(p.stop)

	client := s.Cell.Client(s.Roles...)
	hook := func(after bool) func(testbed.Write) error {
		return func(w testbed.Write) error {
			if p.ctx.Err() == nil && trap.springs(w, after) {
				s.Cell.Journal.Notef("killed %s: %s", trap.at, w)
				p.kill()
			}
			return p.alive()
		}
	}
	client.Before(hook(false))
	if s.BeforeWrite != nil {
		client.Before(s.BeforeWrite)
	}
	client.After(hook(true))
	client.Intercept(func(*http.Request) error { return p.alive() })

	host := client.Host()
	if staleCaches {
		host.Caches = laggingCaches(s.Cell, s.Cached...)
	}
	p.run = func(ctx context.Context) {
		if err := s.Controller(ctx, host); err != nil && ctx.Err() == nil {
			t.Errorf("the controller ended: %v", err)
		}
	}
	return p
}

func (p *process) alive() error {
	if p.ctx.Err() != nil {
		return errDead
	}
	return nil
}

// start runs the controller once the signal has come, or at once if it is nil.
func (p *process) start(signal <-chan struct{}) {
	p.done.Go(func() {
		if signal != nil {
			select {
			case <-signal:
			case <-p.ctx.Done():
				return
			}
		}
		p.run(p.ctx)
	})
}

func (p *process) stop() {
	p.kill()
	p.done.Wait()
}
