package failover_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/pulse"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// The launcher is Terminating on a node that runs on, and its disk would take a
// second attachment.
func TestF12ACutOffNodeIsPoweredOffBeforeItIsReleased(t *testing.T) {
	r := newRig(t).withVM(kubevirt.V1_7)
	launcher := r.vm.Launcher().Name
	r.cutOff(r.victim)
	r.Must(r.Kube.CoreV1().Pods(r.Namespace).Delete(r.ctx, launcher, metav1.DeleteOptions{}))

	p := r.run(readOnly)
	p.awaitBlocker(belay.ReasonFencingRequired)
	p.stop()
	r.expectNo("write", func(testbed.Write) bool { return true })
	r.expectNoReset()

	p = r.process(powerOff)
	p.client.Before(func(w testbed.Write) error {
		if (isForce(w) || r.isEvidence(w)) && r.Machine(r.victim).Powered() {
			t.Errorf("the node has power at: %v", w)
		}
		return nil
	})
	p.start()
	r.awaitPoweredOff(r.victim)
	r.awaitMoved()
	if token := r.token("is settled", cancellation.Token.Settled); token.State != cancellation.Committed || token.Outcome != cancellation.Completed {
		t.Errorf("the token is %s and %s", token.State, token.Outcome)
	}
	if resets := r.bmcs[r.victim].Resets(); !slices.Equal(resets, []string{"ForceOff"}) {
		t.Errorf("the BMC was sent %v", resets)
	}

	// It stays off, and locked against other tools, until someone starts it.
	must(r.Kube.CoordinationV1().Leases(lockNamespace).Get(r.ctx, "node-"+r.victim, metav1.GetOptions{}))(r)
	r.Must(r.revive())
	r.awaitBackInService()
	r.AwaitGone(standin.Leases, lockNamespace, "node-"+r.victim)
}

func TestABadBMCReleasesNothing(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for name, tc := range map[string]struct {
		fault  bmc.Fault
		reason belay.Reason
		says   string
	}{
		"unreachable":          {bmc.Unreachable, failover.ReasonFencerFailed, "redfish"},
		"stuck in PoweringOff": {bmc.StuckPoweringOff, failover.ReasonFencersExhausted, "time limit"},
		"for another machine":  {bmc.None, failover.ReasonWrongMachine, "11111111-"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t).withStatefulSet()
			r.bmcs[r.victim].SetFault(tc.fault)
			if tc.fault == bmc.None {
				other := &bmc.Bare{}
				other.PowerOff()
				r.bmcs[r.victim] = bmc.Start(other, bmc.Options{UUID: "11111111-2222-3333-4444-555555555555"})
				r.OnClose(r.bmcs[r.victim].Close)
			}
			c := powerOff
			c.Fencers = []failover.Stage{{Fencer: must(r.redfish(r.Host("fencer-power")))(r), Timeout: heartbeat}}
			p := r.run(c)
			r.cutOff(r.victim)

			expectText(r, p.awaitBlocker(tc.reason), tc.says)
			switch tc.fault {
			case bmc.None:
				p.awaitBlocker(belay.ReasonFencingRequired)
				r.expectNoReset()
			case bmc.StuckPoweringOff:
				r.token("says what the BMC reads", func(token cancellation.Token) bool {
					return slices.ContainsFunc(token.Blockers, func(b belay.Blocker) bool { return strings.Contains(b.Message, "PoweringOff") })
				})
			default:
				r.token("is past every fencer's turn", blockedBy(failover.ReasonFencersExhausted))
			}
			r.expectNothingReleased()

			r.Machine(r.victim).PowerOff()
			r.attest()
			r.awaitMoved()
		})
	}
}

// unhurried gets its request through, however short its turn.
type unhurried struct{ fencing.Fencer }

func (u unhurried) PowerOff(ctx context.Context, target fencing.Target) error {
	return u.Fencer.PowerOff(context.WithoutCancel(ctx), target)
}

func TestEscalationPassesAStuckBMC(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	r.bmcs[r.victim].SetFault(bmc.StuckPoweringOff)
	c := recycle
	c.Fencers = []failover.Stage{{Fencer: unhurried{must(r.redfish(r.Host("fencer-power")))(r)}, Timeout: heartbeat}, {Fencer: r.fencer("pdu")}}
	p := r.run(c)
	r.cutOff(r.victim)

	expectText(r, p.awaitEvent(r.victim, "NodeFenced"), "pdu reads Off")
	if resets := r.bmcs[r.victim].Resets(); len(resets) == 0 || resets[0] != "ForceOff" {
		t.Errorf("the BMC was sent %v", resets)
	}
	r.bmcs[r.victim].SetFault(bmc.None)
	p.awaitEvent(r.victim, "BackInService")
}

// A BMC that hangs gets its time to dissent, and no more.
func TestAHangingBMCHoldsUpNoOtherFencer(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	c := reading(must(r.redfish(r.Host("fencer-power")))(r), r.fencer("pdu"))
	c.Fencers[0].Timeout = heartbeat
	r.earnBelief(c)
	r.bmcs[r.victim].SetFault(bmc.Hanging)
	r.Machine(r.victim).PowerOff()
	r.run(c)
	r.awaitMoved()
}

// Self Node Remediation calls a node fenced once its watchdog has had time to fire.
func TestF15AssumedEvidenceCountsOnlyOnRequest(t *testing.T) {
	r := newRig(t).withStatefulSet()
	watchdog := r.fencer("watchdog")
	watchdog.strength, watchdog.stopped, watchdog.lies = fencing.Assumed, fencing.Rebooted, true
	c := config{Options: failover.Options{Fencers: stages(watchdog), PowerOff: true}}
	r.cutOff(r.victim)
	target := must(r.store.Target(r.ctx, r.victim))(r)
	must((*evidence.Store)(r.store).Record(r.ctx, evidence.Target(*target), evidence.Record{State: evidence.Rebooted, Strength: evidence.Assumed, Method: "another controller"}))(r)

	p := r.run(c)
	p.awaitBlocker(failover.ReasonAssumedNotAllowed)
	p.awaitBlocker(belay.ReasonFencingRequired)
	p.stop()
	r.expectNothingReleased()

	r.Machine(r.victim).PowerOff()
	c.store.AllowAssumed = true
	r.run(c)
	r.awaitMoved()
}

// diskBeat is a second heartbeat that lasts as long as the machine has power.
func (r *rig) diskBeat(_ context.Context, node *corev1.Node) (pulse.State, error) {
	if r.Machine(node.Name).Powered() {
		return pulse.Alive, nil
	}
	return pulse.Silent, nil
}

func TestASecondHeartbeatOverrulesAWrongAttestation(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	r.cutOff(r.victim)
	r.attest()
	c := config{Options: failover.Options{PowerOff: true, LeaveIsolatedRunning: true}, store: fencing.StoreOptions{Heartbeat: pulse.Func(r.diskBeat)}}
	r.run(c)

	r.token("is held by the heartbeat alone", func(token cancellation.Token) bool {
		return len(token.Blockers) == 1 && blockedBy(failover.ReasonHeartbeatAlive)(token)
	})
	if evidence := r.evidence(); evidence != nil {
		t.Errorf("other controllers would still act on: %v", evidence)
	}
	r.expectNothingReleased()
	r.expectNoReset()

	r.Machine(r.victim).PowerOff()
	r.awaitMoved()
}

// Under the taint, Kubernetes itself forces pods and volumes off an unready node.
func TestTheTaintGoesWithRevokedEvidence(t *testing.T) {
	r := newRig(t).withStatefulSet()
	r.cutOff(r.victim)
	p := r.process(readOnly)
	var revoked atomic.Bool
	p.client.After(func(w testbed.Write) error {
		if !isTaint(w) || !w.OK() || revoked.Swap(true) {
			return nil
		}
		return r.store.Revoke(r.ctx, r.victim)
	})
	r.attest()
	p.start()

	expectText(r, p.awaitEvent(r.victim, "BackInService"), "void")
	r.expectNo("write to a pod", func(w testbed.Write) bool { return w.Resource == standin.Pods })
	if r.outOfService() {
		t.Error("the taint is still there")
	}
}

func TestEvidenceThatProvesWrongIsReported(t *testing.T) {
	r := newRig(t)
	r.cutOff(r.victim)
	r.attest()
	r.Must(r.revive())
	expectText(r, r.run(readOnly).awaitEvent(r.victim, "EvidenceWasWrong"), "attestation")
}
