package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/remedy"
	"github.com/belay-k8s/belay/internal/kube"
)

const (
	// A call to a fencer gets its stage's time limit, within these bounds. A
	// fence agent waits 20 s for the power to go.
	minCall, maxCall = 5 * time.Second, 25 * time.Second
	// dissentWait is how long the other fencers have to contradict one that reads
	// the machine as stopped. A BMC that has lost its power never answers.
	dissentWait = 2 * time.Second
)

func (s Stage) callTimeout() time.Duration { return min(max(s.Timeout, minCall), maxCall) }

// look reads all fencers at once.
func (c *Controller) look(ctx context.Context, target fencing.Target) []reading {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	readings := make([]reading, len(c.policy.Fencers))
	var asked sync.WaitGroup
	for i, stage := range c.policy.Fencers {
		asked.Add(1)
		go func() {
			defer asked.Done()
			ctx, done := context.WithTimeout(ctx, stage.callTimeout())
			defer done()
			r := &readings[i]
			if r.Reading, r.err = stage.Fencer.Status(ctx, target); r.err == nil {
				r.err = target.CheckUUID(r.SystemUUID)
			}
			if r.err == nil && r.State.Stopped() && (r.Strength == fencing.Observed || c.policy.store.AllowAssumed) {
				time.AfterFunc(dissentWait, cancel)
			}
		}()
	}
	asked.Wait()
	return readings
}

// switchPower turns a fencer's failure into a blocker, so that it holds up no
// other fencer.
func (a *acting) switchPower(w write) (bool, error) {
	fencer := a.policy.Fencers[w.fencer].Fencer
	call := fencer.PowerOff
	if w.verb == powerOn {
		call = fencer.PowerOn
	}
	ctx, cancel := context.WithTimeout(a.step, a.policy.Fencers[w.fencer].callTimeout())
	defer cancel()
	// A fencer that no longer manages the node has nothing to undo.
	if err := call(ctx, *a.target); err != nil && (w.verb == powerOff || !errors.Is(err, fencing.ErrNotManaged)) {
		reason := ReasonFencerFailed
		if errors.Is(err, fencing.ErrWrongMachine) {
			reason = ReasonWrongMachine
		}
		a.addBlockers(belay.Blocker{
			Reason: reason, Object: a.ref(), Message: fmt.Sprintf("Fencer %s cannot %s the machine: %v.", fencer.Name(), w.verb, err),
			Remedy: remedy.Of(err, "Check the power source, the path to it, and the fencer's configuration."),
		})
		return false, nil
	}
	if w.verb == powerOff {
		return true, nil
	}
	ctx, cancel = kube.Fresh(a.step)
	defer cancel()
	j := a.journal
	j.Asked = slices.DeleteFunc(slices.Clone(j.Asked), func(name string) bool { return name == fencer.Name() })
	return true, a.note(ctx, j)
}
