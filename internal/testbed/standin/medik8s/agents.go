package medik8s

import (
	"context"
	"errors"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

const (
	processing     = "Processing"
	succeeded      = "Succeeded"
	agentSucceeded = "FenceAgentActionSucceeded"

	// agentTime is how long a fence agent runs.
	agentTime = 5 * time.Second
)

type agents struct {
	operator
	machines func(node string) Machine
	// outcomes has an entry for each remediation whose agent has run.
	outcomes sync.Map
}

// StartFenceAgents runs the FenceAgentsRemediation operator. Its agent fails for
// a node whose machine is nil, as with a dead BMC.
func StartFenceAgents(w *standin.World, machines func(node string) Machine) error {
	a := &agents{operator: newOperator(w, FenceAgents), machines: machines}
	return a.run(a.reconcile)
}

func (a *agents) reconcile(ctx context.Context, r *remediation) (time.Duration, error) {
	switch {
	case r.deleting():
		return 0, a.finalize(ctx, r)
	case r.timedOut():
		r.set(metav1.ConditionFalse, "RemediationInterruptedByNHC", processing, agentSucceeded, succeeded)
		return 0, nil
	case !a.holds(r) || len(r.status.Conditions) == 0:
		r.set(metav1.ConditionTrue, "RemediationStarted", processing)
		r.set(metav1.ConditionUnknown, "RemediationStarted", agentSucceeded, succeeded)
		return 0, a.setFinalizer(ctx, r, true)
	}
	if err := a.setTaint(ctx, r.node(), a.ownTaint(), true); err != nil {
		return 0, err
	}
	switch {
	case r.is(processing) && !r.is(agentSucceeded):
		if left := a.world.Remaining("agent "+string(r.GetUID()), agentTime); left > 0 {
			return left, nil
		}
		if a.runAgent(r) {
			r.set(metav1.ConditionTrue, "FenceAgentSucceeded", agentSucceeded)
		} else {
			r.set(metav1.ConditionFalse, "FenceAgentFailed", processing, agentSucceeded, succeeded)
		}
	case r.is(agentSucceeded) && !r.is(succeeded):
		if err := a.removeWorkloads(ctx, r); err != nil {
			return 0, err
		}
		r.set(metav1.ConditionFalse, "RemediationFinishedSuccessfully", processing)
		r.set(metav1.ConditionTrue, "RemediationFinishedSuccessfully", succeeded)
	}
	return 0, nil
}

// runAgent acts once for each remediation, however often its status is written.
func (a *agents) runAgent(r *remediation) bool {
	if outcome, ran := a.outcomes.Load(r.GetUID()); ran {
		return outcome.(bool)
	}
	machine := a.machines(r.node())
	a.outcomes.Store(r.GetUID(), machine != nil)
	if machine == nil {
		return false
	}
	machine.PowerOff()
	if r.spec("sharedparameters", "--action") != "off" {
		machine.PowerOn()
	}
	return true
}

func (a *agents) removeWorkloads(ctx context.Context, r *remediation) error {
	if r.spec("remediationStrategy") == "OutOfServiceTaint" {
		return a.setTaint(ctx, r.node(), outOfService, true)
	}
	return a.deletePods(ctx, r.node())
}

func (a *agents) finalize(ctx context.Context, r *remediation) error {
	err := a.setTaint(ctx, r.node(), a.ownTaint(), false)
	if r.spec("remediationStrategy") == "OutOfServiceTaint" {
		err = errors.Join(err, a.setTaint(ctx, r.node(), outOfService, false))
	}
	if err != nil {
		return err
	}
	return a.setFinalizer(ctx, r, false)
}
