package failover_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
)

// A switch hides a node and its BMC. When it comes back, the BMC answers before the
// kubelet has renewed its Lease.
func TestASwitchThatComesBackGetsNoNodePoweredOff(t *testing.T) {
	r := newRig(t)
	r.bmcs[r.victim].SetFault(bmc.Unreachable)
	r.cutOff(r.victim)
	p := r.process(powerOff)
	r.Until("every guard to be content", func() bool {
		return slices.ContainsFunc(must(p.Step(r.ctx, r.victim))(r).Actions, func(a belay.Action) bool { return a.Verb == "lock" })
	})

	r.bmcs[r.victim].SetFault(bmc.None)
	must(p.Step(r.ctx, r.victim))(r)
	r.expectNoReset()
	if token := r.token("exists", func(cancellation.Token) bool { return true }); token.State != cancellation.Active {
		t.Errorf("the token is %s, so the power-off can no longer be called off", token.State)
	}
}

func TestACommittedTokenDoesNotOverrideTheAnnotation(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	patient := powerOff
	patient.UnreadyGrace = time.Hour
	p := r.run(patient)
	r.cutOff(r.victim)
	token := r.token("is open", func(cancellation.Token) bool { return true })
	p.stop()
	must(r.tokens.Commit(r.ctx, token.Subject.UID, "by whoever can edit tokens"))(r)
	const annotation = `{"metadata":{"annotations":{%q:%s}}}`
	r.Must(r.patchNode(r.victim, fmt.Sprintf(annotation, cancellation.AnnotationAbort, `"it is only the switch"`)))

	r.run(powerOff)
	r.heldOnlyBy(failover.ReasonCalledOff)
	r.Must(r.patchNode(r.victim, fmt.Sprintf(annotation, cancellation.AnnotationAbort, "null")))
	r.awaitPoweredOff(r.victim)
}

// stalling is a fencer whose power-off is still on its way when the node comes back.
type stalling struct {
	*switchboard
	limit time.Duration
	ended chan error
}

func (s *stalling) PowerOff(ctx context.Context, _ fencing.Target) error {
	deadline, _ := ctx.Deadline()
	s.limit = time.Until(deadline)
	if err := s.rig.revive(); err != nil {
		return err
	}
	<-ctx.Done()
	s.ended <- ctx.Err()
	return ctx.Err()
}

func TestACallHasItsStagesTimeAndEndsOnASignOfLife(t *testing.T) {
	r := newRig(t)
	slow := &stalling{switchboard: r.fencer("slow"), ended: make(chan error, 1)}
	r.run(config{Options: failover.Options{PowerOff: true, Fencers: []failover.Stage{{Fencer: slow, Timeout: time.Hour}}}})
	r.cutOff(r.victim)
	r.Until("the call to end", func() bool { return len(slow.ended) > 0 })
	if err := <-slow.ended; !errors.Is(err, context.Canceled) || slow.limit < 59*time.Minute {
		t.Errorf("the call had %s, and ended with: %v", slow.limit, err)
	}
}
