package failover_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
)

// liar reads the victim as off for as many times as it has lies left.
type liar struct {
	*switchboard
	left atomic.Int64
}

const always = 1 << 30

func (l *liar) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	if target.Node.Name == l.rig.victim && l.left.Add(-1) >= 0 {
		return fencing.Reading{State: fencing.Off, Strength: fencing.Observed}, nil
	}
	return l.switchboard.Status(ctx, target)
}

// slowBMC takes as long over a reading of the victim as real ones can.
type slowBMC struct {
	fencing.Fencer
	victim string
}

func (s slowBMC) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	if target.Node.Name == s.victim {
		select {
		case <-ctx.Done():
		case <-time.After(3 * time.Second):
		}
	}
	return s.Fencer.Status(ctx, target)
}

func reading(fencers ...fencing.Fencer) config {
	return config{Options: failover.Options{Fencers: stages(fencers...)}}
}

func TestASourceThatAlwaysSaysOffReleasesNothing(t *testing.T) {
	r := newRig(t).withStatefulSet()
	pdu := &liar{switchboard: r.fencer("pdu")}
	pdu.left.Store(always)
	p := r.run(reading(pdu))
	p.awaitBlocker(failover.ReasonSourceUnverified)
	p.stop()

	r.cutOff(r.victim)
	p = r.run(reading(pdu))
	p.awaitBlocker(belay.ReasonFencingRequired)
	r.expectNothingReleased()

	r.Machine(r.victim).PowerOff()
	r.attest()
	r.awaitMoved()
}

func TestASourceThatSaysOffOnceIsDistrustedUntilItIsCleared(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	pdu := &liar{switchboard: r.fencer("pdu")}
	r.earnBelief(reading(pdu))
	r.cutOff(r.victim)
	pdu.left.Store(1)
	p := r.run(reading(pdu))
	p.awaitBlocker(belay.ReasonFencingRequired)
	p.stop()

	r.Must(r.revive())
	p = r.run(reading(pdu))
	expectText(r, p.awaitBlocker(failover.ReasonSourceDistrusted), "--clear-distrust")
	p.stop()

	// This time it is right.
	r.Machine(r.victim).PowerOff()
	r.MarkUnknown(r.victim)
	p = r.run(reading(pdu))
	p.awaitBlocker(belay.ReasonFencingRequired)
	expectText(r, p.awaitBlocker(failover.ReasonSourceDistrusted), "attest")
	p.stop()
	r.expectNothingReleased()

	r.Must(r.revive())
	r.awaitBackInService()
	r.Must(r.PowerSources(r.Host("failover")).ClearDistrust(r.ctx, r.victim))
	r.earnBelief(reading(pdu))
	r.Machine(r.victim).PowerOff()
	r.run(reading(pdu))
	r.awaitMoved()
}

func TestASlowBMCContradictsAFastSource(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	pdu := &liar{switchboard: r.fencer("pdu")}
	r.earnBelief(reading(pdu))
	both := reading(pdu, slowBMC{must(r.redfish(r.Host("fencer-power")))(r), r.victim})
	r.cutOff(r.victim)
	pdu.left.Store(always)
	p := r.run(both)
	p.awaitBlocker(failover.ReasonReadingsConflict)
	p.stop()

	// Its dissent stands, though nobody can hear it again.
	r.bmcs[r.victim].SetFault(bmc.Unreachable)
	p = r.run(both)
	p.awaitBlocker(failover.ReasonFencerFailed)
	p.awaitBlocker(failover.ReasonSourceUnverified)
	r.expectNothingReleased()
}
