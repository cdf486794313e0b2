package failover_test

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/leaselock"
	"github.com/belay-k8s/belay/internal/testbed"
)

// heldOnlyBy waits until the grace period is over and one guard is all that
// stands between the victim and its power-off.
func (r *rig) heldOnlyBy(reason belay.Reason) {
	r.t.Helper()
	r.token("is held only by "+string(reason), func(token cancellation.Token) bool {
		others := 0
		for _, blocker := range token.Blockers {
			if blocker.Reason != reason && blocker.Reason != failover.ReasonUnfencedRelease {
				others++
			}
		}
		return others == 0 && blockedBy(reason)(token)
	})
	r.expectNoReset()
}

func (r *rig) awaitPoweredOff(node string) {
	r.t.Helper()
	r.Until(node+" to be powered off", func() bool { return !r.Machine(node).Powered() })
}

// awaitHeartbeats lets time pass, by a healthy node's count.
func (r *rig) awaitHeartbeats(node string, n int) {
	r.t.Helper()
	seen := map[time.Time]bool{}
	r.Until(fmt.Sprint(n, " heartbeats"), func() bool {
		seen[must(r.store.Target(r.ctx, node))(r).Renewed] = true
		return len(seen) > n
	})
}

func TestHalfTheNodesLoseTheAPIServer(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := rigOn(t, testbed.CellOptions{Nodes: 4})
	other := r.Nodes[1]
	p := r.run(powerOff)
	r.awaitHeartbeats(other, 2)
	// Kubernetes gives up on the nodes one by one, so the other is still Ready.
	r.Machine(other).CutOff()
	r.cutOff(r.victim)
	r.heldOnlyBy(failover.ReasonTooFewHealthy)
	r.MarkUnknown(other)
	expectText(r, p.awaitEvent(other, failover.ReasonTooFewHealthy), "of 4 nodes")
	r.awaitHeartbeats(r.Nodes[3], 2*int(lookAfter/heartbeat))
	r.expectNoReset()

	r.Machine(other).Reconnect()
	r.awaitPoweredOff(r.victim)
	if resets := r.bmcs[other].Resets(); len(resets) > 0 {
		t.Errorf("the node that came back was sent %v", resets)
	}
}

func TestEachGuardHoldsAPowerOff(t *testing.T) {
	r := newRig(t)
	own := powerOff
	own.Self = r.victim
	p := r.run(own)
	r.cutOff(r.victim)
	r.heldOnlyBy(failover.ReasonOwnNode)
	p.stop()

	const maintenance = `{"metadata":{"annotations":{"harvesterhci.io/maintain-status":%s}}}`
	r.Must(r.patchNode(r.victim, fmt.Sprintf(maintenance, `"running"`)))
	r.run(powerOff)
	r.heldOnlyBy(failover.ReasonExcluded)

	medik8s := must(leaselock.New(belay.Host{Client: r.Dynamic}, lockNamespace, "node-"+r.victim, leaselock.Options{Holder: "node-healthcheck", Duration: time.Hour}))(r)
	must(medik8s.TryAcquire(r.ctx))(r)
	r.Must(r.patchNode(r.victim, fmt.Sprintf(maintenance, "null")))
	r.heldOnlyBy(failover.ReasonLocked)
	r.token("can still be cancelled", func(token cancellation.Token) bool { return token.State == cancellation.Active })

	r.Must(medik8s.Release(r.ctx))
	r.awaitPoweredOff(r.victim)
}

// The quorum guard counts the whole cluster, so no other test labels a node so.
func TestOneControlPlaneNodeAtATimeAndNeverBelowQuorum(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := rigOn(t, testbed.CellOptions{Nodes: 5})
	second := r.Nodes[1]
	promote := func(nodes ...string) {
		for _, node := range nodes {
			r.Must(r.patchNode(node, `{"metadata":{"labels":{"node-role.kubernetes.io/control-plane":"true"}}}`))
		}
	}
	promote(r.Nodes[:3]...)
	p := r.run(powerOff)
	r.cutOff(r.victim, second)
	r.heldOnlyBy(failover.ReasonQuorum)

	promote(r.Nodes[3:]...)
	r.Until("a power-off", func() bool { return !r.Machine(r.victim).Powered() || !r.Machine(second).Powered() })
	if r.Machine(r.victim).Powered() {
		r.victim, second = second, r.victim
	}
	expectText(r, p.awaitEvent(second, failover.ReasonLocked), r.victim)
	if !r.Machine(second).Powered() {
		t.Fatal("two control-plane nodes are off")
	}
	// Until its power-off is confirmed, a node that boots is powered off again.
	p.awaitEvent(r.victim, "NodeFenced")
	r.Must(r.revive())
	r.awaitPoweredOff(second)
}

func TestCallingOff(t *testing.T) {
	r := newRig(t).withStatefulSet()
	p := r.process(powerOff)
	// Each request comes at the last moment: as the lock is taken, after the step
	// has found every guard content.
	requests := make(chan func() error, 1)
	p.client.Before(func(w testbed.Write) error {
		if w.Namespace != lockNamespace || w.Verb == "delete" || len(requests) == 0 {
			return nil
		}
		return (<-requests)()
	})
	p.start()
	calledOff := func(request func() error, cause cancellation.CauseKind) {
		t.Helper()
		requests <- request
		r.cutOff(r.victim)
		r.token("is called off by "+string(cause), func(token cancellation.Token) bool {
			return token.Cause.Kind == cause && token.Outcome == cancellation.Aborted
		})
		expectText(r, p.awaitBlocker(failover.ReasonCalledOff), "switch")
		r.expectNoReset()
		r.Must(r.revive())
		r.awaitBackInService()
	}

	calledOff(func() error {
		tokens, err := r.tokens.List(r.ctx)
		if err == nil {
			_, err = r.tokens.Cancel(r.ctx, tokens[0].Subject.UID, cancellation.CauseRequested, "it is only the switch")
		}
		return err
	}, cancellation.CauseRequested)
	annotate := func(value string) error {
		return r.patchNode(r.victim, fmt.Sprintf(`{"metadata":{"annotations":{%q:%s}}}`, cancellation.AnnotationAbort, value))
	}
	calledOff(func() error { return annotate(`"the switch again"`) }, cancellation.CauseAnnotation)
	r.expectNothingReleased()

	// A later outage has a token of its own, and once that is committed it is too late.
	r.Must(annotate("null"))
	r.cutOff(r.victim)
	token := r.token("is committed", func(token cancellation.Token) bool { return token.State == cancellation.Committed })
	var late *cancellation.CommittedError
	if _, err := r.tokens.Cancel(r.ctx, token.Subject.UID, cancellation.CauseRequested, "wait"); !errors.As(err, &late) {
		t.Errorf("a cancel after the commit gave %v", err)
	}
	r.awaitMoved()
}

func TestAHealthyClusterCostsNoRequests(t *testing.T) {
	r := newRig(t)
	p := r.process(config{Options: failover.Options{PowerOff: true, LookAfter: time.Hour}})
	var nodeReads atomic.Int64
	p.client.Intercept(func(request *http.Request) error {
		if strings.Contains(request.URL.Path, "/nodes/") {
			nodeReads.Add(1)
		}
		return nil
	})
	p.start()
	r.Until("a step for each node", func() bool { return nodeReads.Load() >= int64(len(r.Nodes)) })
	r.Must(r.patchNode(r.victim, `{"metadata":{"labels":{"rack":"4"}}}`))
	r.awaitHeartbeats(r.victim, 3)
	if reads := nodeReads.Load(); reads != int64(len(r.Nodes)) || len(r.Writes()) > 0 {
		t.Errorf("%d nodes were read %d times, with the writes %v", len(r.Nodes), reads, r.Writes())
	}
}
