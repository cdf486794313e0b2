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
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/retry"
)

const (
	// minCall is the least time that a call to a fencer gets, however short its stage.
	minCall = 5 * time.Second
	// maxChecks is how many living nodes have their sources read at once. The other
	// workers stay free for a node that dies while the BMCs hang.
	maxChecks = workers / 2
)

func (s Stage) callTimeout() time.Duration { return max(s.Timeout, minCall) }

// readPower puts the readings that are due in the snapshot.
func (a *executor) readPower() error {
	fencers := a.memory.toRead(a.policy, a.snapshot)
	if len(fencers) == 0 {
		return nil
	}
	if a.alive(a.policy) {
		select {
		case a.checks <- struct{}{}:
			defer func() { <-a.checks }()
		default:
			return nil
		}
	}
	began := a.client.Clock.Now()
	var readings []reading
	if err := a.callFencers(func(ctx context.Context) { readings = a.look(ctx, fencers) }, a.checkStillUnfenced); err != nil {
		return err
	}
	a.readings = readings
	a.memory.sawReadings(a.policy, &a.snapshot, began)
	if !slices.ContainsFunc(a.readings, reading.stopped) {
		return nil
	}
	// A renewal that came before a slow reading must not be held against its source.
	ctx, cancel := kube.Fresh(a.step)
	defer cancel()
	after, err := a.store.Target(ctx, a.name)
	if err != nil {
		return err
	}
	if after == nil || after.Node.Status.NodeInfo.BootID != a.beliefs.BootID {
		return kube.ErrChanged
	}
	a.renewed = after.Renewed
	return nil
}

// checkStillUnfenced keeps a source that hangs from holding up an attestation.
func (a *executor) checkStillUnfenced(ctx context.Context) error {
	if a.phase(a.policy) != phaseFence {
		return nil
	}
	if evidence, _ := a.unvetoed.Evidence(ctx, a.name); evidence != nil {
		return kube.ErrChanged
	}
	return nil
}

// look reads the fencers at once, and gives each its whole time to dissent. The
// exception is the first off of an outage, which decides nothing: the others are
// heard with the second, so a BMC that has lost its power is waited for only once.
func (a *executor) look(ctx context.Context, fencers []int) []reading {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	at := a.phase(a.policy)
	if at == phaseRelease {
		ctx, cancel = kube.Fresh(ctx)
		defer cancel()
	}
	first := at == phaseFence && !a.memory.sawStop(a.snapshot)
	readings := make([]reading, len(a.policy.Fencers))
	var asked sync.WaitGroup
	for i, stage := range a.policy.Fencers {
		r := &readings[i]
		if !slices.Contains(fencers, i) {
			r.err = fencing.ErrNotManaged
			continue
		}
		asked.Add(1)
		go func() {
			defer asked.Done()
			ctx, done := context.WithTimeout(ctx, stage.callTimeout())
			defer done()
			if r.Reading, r.err = stage.Fencer.Status(ctx, *a.target); r.err == nil {
				r.err = a.target.CheckUUID(r.SystemUUID)
			}
			if _, doubted := a.policy.doubt(a.snapshot, i, *r); first && !doubted && r.stopped() && r.Strength == fencing.Observed {
				cancel()
			}
		}()
	}
	asked.Wait()
	return readings
}

// callFencers makes a call that may take minutes. Meanwhile it renews the node's
// locks, and ends the call if check fails, whose error it then returns.
func (a *executor) callFencers(call func(context.Context), check func(context.Context) error) (err error) {
	ctx, end := context.WithCancel(a.step)
	began, watched := a.client.Clock.Now(), make(chan struct{})
	go func() {
		defer close(watched)
		defer end()
		for err == nil && retry.Sleep(ctx, a.client.Clock, min(a.policy.LookAfter/12, time.Second)) {
			if locked := a.memory.recall(a.name).locked; !locked.IsZero() && a.client.Clock.Since(locked) >= lockRenewal {
				a.keepLocks(ctx)
			}
			fresh, cancel := kube.Fresh(ctx)
			if failed := check(fresh); ctx.Err() == nil {
				err = failed
			}
			cancel()
		}
	}()
	call(ctx)
	end()
	<-watched
	a.memory.waited(a.name, a.client.Clock.Since(began))
	return err
}

// switchPower turns a fencer's failure into a blocker, so that it holds up no
// other fencer. A power-off ends as soon as it is no longer allowed.
func (a *executor) switchPower(w write) (bool, error) {
	stage := a.policy.Fencers[w.fencer]
	fencer, call := stage.Fencer, stage.Fencer.PowerOff
	if w.verb == powerOn {
		call = fencer.PowerOn
	}
	var err error
	ended := a.callFencers(func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, stage.callTimeout())
		defer cancel()
		err = call(ctx, *a.target)
	}, func(ctx context.Context) error { return a.recheck(ctx, w.verb) })
	if ended != nil && err != nil {
		return false, ended
	}
	// A fencer that no longer manages the node has nothing to undo.
	if err != nil && (w.verb == powerOff || !errors.Is(err, fencing.ErrNotManaged)) {
		reason := ReasonFencerFailed
		if errors.Is(err, evidence.ErrWrongMachine) {
			reason = ReasonWrongMachine
		}
		a.progress.Blockers = append(a.progress.Blockers, belay.Blocker{
			Reason: reason, Object: a.ref(), Message: fmt.Sprintf("Fencer %s cannot %s the machine: %v.", fencer.Name(), w.verb, err),
			Remedy: remedy.Of(err, "Check the power source, the path to it, and the fencer's configuration."),
		})
		return false, nil
	}
	if w.verb == powerOff {
		return true, nil
	}
	ctx, cancel := kube.Fresh(a.step)
	defer cancel()
	j := a.journal
	j.Asked = slices.DeleteFunc(slices.Clone(j.Asked), func(name string) bool { return name == fencer.Name() })
	return true, a.note(ctx, j)
}
