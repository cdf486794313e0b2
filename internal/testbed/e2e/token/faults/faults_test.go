package faults_test

import (
	"context"
	"errors"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/leaselock"
	"github.com/belay-k8s/belay/internal/testbed/faultproxy"
)

// untimed keeps a watch's timeout from covering for the recovery under test.
var untimed = cancellation.Options{WatchTimeout: time.Hour}

// The cancel's event is swallowed first, so that only a recovery can deliver it.
func TestCancelSurvivesABrokenWatch(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*faultproxy.Proxy){
		"cut":     (*faultproxy.Proxy).CutWatches,
		"closed":  (*faultproxy.Proxy).CloseWatches,
		"expired": (*faultproxy.Proxy).ExpireWatches,
		"cut, then throttled": func(p *faultproxy.Proxy) {
			p.Throttle(2)
			p.CutWatches()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, untimed)
			joined := r.open(cancellation.Spec{})
			r.proxy.StallWatches()
			r.cancel()
			r.await("an event to be swallowed", func() bool { return r.proxy.Counts().Dropped > 0 })
			if joined.Err() != nil {
				t.Fatal("the cancel got past the stall")
			}
			fault(r.proxy)
			r.wantEnd(joined, cancellation.CauseRequested)
		})
	}
}

func TestCancelSurvivesASilentlyStalledWatch(t *testing.T) {
	t.Parallel()
	r := newRig(t, cancellation.Options{WatchTimeout: 2 * time.Second})
	// The watch may be between two requests, and then there is none to stall.
	for stalled := false; !stalled; {
		joined := r.open(cancellation.Spec{})
		before := r.proxy.Counts()
		r.proxy.StallWatches()
		r.cancel()
		r.wantEnd(joined, cancellation.CauseRequested)
		stalled = r.proxy.Counts().Dropped > before.Dropped
		r.destroy()
	}
}

func TestStalledWatchDoesNotLapseARenewedToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, cancellation.Options{WatchTimeout: time.Hour, Patience: patience})
	joined := r.open(cancellation.Spec{Window: 2 * time.Second, HealthTested: true})
	r.proxy.StallWatches()
	_, err := r.owner.Update(r.Context(), uid, cancellation.Change{Renew: true, Window: time.Hour})
	r.must(err)
	r.await("the participant to read the renewal", func() bool { return joined.Token().Window == time.Hour })
	if joined.Err() != nil {
		t.Fatalf("the context ended: %v", context.Cause(joined))
	}
}

func TestCancelSurvivesAnAPIServerRestart(t *testing.T) {
	r := newRig(t, untimed)
	joined := r.open(cancellation.Spec{})
	plane.StopAPIServer()
	r.await("the participant to admit that it does not know", func() bool { return r.participant.Check(uid) == cancellation.Unknown })
	// The participant is kept away until the cancel is history.
	r.proxy.Partition()
	r.must(plane.StartAPIServer(r.Context()))
	r.await("the owner to cancel", func() bool {
		_, err := r.owner.Cancel(r.Context(), uid, cancellation.CauseRequested, "")
		return err == nil
	})
	r.proxy.Heal()
	r.wantEnd(joined, cancellation.CauseRequested)
}

func TestThrottledCancelWaitsAsTold(t *testing.T) {
	t.Parallel()
	r := newRig(t, untimed)
	joined := r.open(cancellation.Spec{})
	r.proxy.Throttle(2)
	started := time.Now()
	r.must(joined.Cancel(""))
	if took := time.Since(started); took < 2*time.Second {
		t.Errorf("two 429s that each ask for a second were retried within %s", took)
	}
	r.wantEnd(joined, cancellation.CauseRequested)
}

func TestEveryWriteSurvivesALostReply(t *testing.T) {
	t.Parallel()
	r := newRig(t, untimed)
	ctx, m := r.Context(), r.participant
	open := func(uid types.UID) (cancellation.Token, error) {
		return m.Open(ctx, cancellation.Spec{Subject: cancellation.Subject{Kind: "Job", Name: "job", UID: uid}})
	}
	for i, step := range []struct {
		write func() (cancellation.Token, error)
		want  cancellation.State
	}{
		{func() (cancellation.Token, error) { return open("a") }, cancellation.Active},
		{func() (cancellation.Token, error) { return m.Renew(ctx, "a") }, cancellation.Active},
		{func() (cancellation.Token, error) { return m.Cancel(ctx, "a", cancellation.CauseRequested, "") }, cancellation.Cancelled},
		{func() (cancellation.Token, error) { return m.Settle(ctx, "a", cancellation.Aborted, "") }, cancellation.Cancelled},
		{func() (cancellation.Token, error) { return open("b") }, cancellation.Active},
		{func() (cancellation.Token, error) { return m.Commit(ctx, "b", "") }, cancellation.Committed},
	} {
		r.proxy.LoseReplies(1)
		token, err := step.write()
		if lost := r.proxy.Counts().LostReplies; err != nil || token.State != step.want || lost != i+1 {
			t.Fatalf("write %d gave %s and %v, with %d replies lost", i, token.State, err, lost)
		}
	}
}

func (r *rig) destroy() {
	name := "harvester-cancellation-" + string(uid)
	r.must(r.owner.DropFinalizers(r.Context()))
	r.must(r.leases.Delete(r.Context(), name, metav1.DeleteOptions{}))
}

func TestLeaseRecreatedBehindTheWatch(t *testing.T) {
	t.Parallel()
	for name, notice := range map[string]func(*rig){
		"noticed by a list": func(r *rig) { r.proxy.ExpireWatches() },
		"noticed by a write": func(r *rig) {
			_, err := r.participant.Renew(r.Context(), uid)
			r.must(err)
			r.proxy.CutWatches()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, untimed)
			old := r.open(cancellation.Spec{})
			r.proxy.StallWatches()
			r.cancel()
			r.destroy()
			_, err := r.owner.Open(r.Context(), cancellation.Spec{Subject: old.Token().Subject})
			r.must(err)
			notice(r)
			r.wantEnd(old, "VerdictUnknown")

			fresh := r.open(cancellation.Spec{})
			_, err = r.owner.Cancel(r.Context(), uid, cancellation.CauseAnnotation, "")
			r.must(err)
			r.wantEnd(fresh, cancellation.CauseAnnotation)
		})
	}
}

func TestWriteFromAStaleCacheResurrectsNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, untimed)
	joined := r.open(cancellation.Spec{})
	r.proxy.StallWatches()
	r.destroy()
	_, renewErr := r.participant.Renew(r.Context(), uid)
	_, getErr := r.owner.Get(r.Context(), uid)
	if !errors.Is(renewErr, cancellation.ErrNotFound) || !errors.Is(getErr, cancellation.ErrNotFound) {
		t.Fatalf("Renew gave %v, and then Get %v", renewErr, getErr)
	}
	r.wantEnd(joined, "VerdictUnknown")
}

func TestCutOffParticipantEndsOnlyItsOwnContext(t *testing.T) {
	t.Parallel()
	r := newRig(t, untimed)
	joined := r.open(cancellation.Spec{Window: 2 * time.Second, HealthTested: true})
	r.proxy.Partition()
	r.wantEnd(joined, "OutOfTouch")
	r.proxy.Heal()
	if token, err := r.participant.Resolve(r.Context(), uid); err != nil || token.State != cancellation.Active {
		t.Fatalf("the token is %s: %v", token.State, err)
	}
}

func TestCutOffHolderGivesUpBeforeAnotherTakesTheLock(t *testing.T) {
	t.Parallel()
	r := newRig(t, untimed)
	direct := plane.Config()
	direct.Impersonate.UserName = "belay"
	opts := leaselock.Options{Duration: 4 * time.Second}
	first, err := leaselock.New(r.host("first", r.proxy.Config()), r.namespace, "lock", opts)
	r.must(err)
	second, err := leaselock.New(r.host("second", direct), r.namespace, "lock", opts)
	r.must(err)
	err = first.Run(r.Context(), func(held context.Context, grant leaselock.Grant) error {
		r.proxy.Partition()
		var next leaselock.Grant
		r.await("the lock to change hands", func() bool {
			var err error
			next, err = second.TryAcquire(r.Context())
			return err == nil
		})
		if held.Err() == nil || next.Epoch <= grant.Epoch {
			t.Errorf("epoch %d follows %d, whose context has %v", next.Epoch, grant.Epoch, held.Err())
		}
		return nil
	})
	if !errors.Is(err, leaselock.ErrLost) {
		t.Errorf("Run gave %v", err)
	}
}
