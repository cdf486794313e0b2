package volume_test

import (
	"errors"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

func removes(obj finalizer.Object, name string) []finalizer.Removal {
	return []finalizer.Removal{{Object: obj, Finalizer: name}}
}

func (f *fixture) tokens() *cancellation.Manager {
	tokens, err := cancellation.NewManager(f.client.Host(), cancellation.Options{Namespace: f.TokenNamespace})
	f.Must(err)
	return tokens
}

func TestAPlanRemovesAnyNamesInOrder(t *testing.T) {
	const first, second = "kubevirt.io/vmi-finalizer", "longhorn.io/engine-controller"
	f := newFixture(t, noNodes)
	vmi, claim := f.createVMI("vm1", nil, first), f.claim(f.Namespace, "root", second)
	plan := f.plan(
		finalizer.Stage{Name: "storage", After: []string{"compute"}, Guard: passes, Remove: removes(claim, second)},
		finalizer.Stage{Name: "compute", Guard: passes, Remove: removes(vmi, first)},
	)
	step := func() (belay.Progress, error) {
		return f.editor(f.client.Host(), finalizer.Options{Allow: []string{first, second}, Grace: brief}).Step(f.ctx, plan)
	}

	f.remove(claim)
	if blocker := f.untilBlocked(finalizer.ReasonNotDeleting, step); blocker.Object != (belay.Ref{Kind: vmi.Kind, Namespace: vmi.Namespace, Name: vmi.Name}) {
		t.Errorf("blocked by %v", blocker)
	}
	f.remove(vmi)
	f.untilDone("the plan", step)
	if f.gone(vmis, "vm1") > f.gone(standin.Claims, "root") {
		t.Error("the claim went before the VMI")
	}
	if len(f.overrides(vmi)) != 1 || len(f.overrides(claim)) != 1 {
		t.Errorf("Events: %q and %q", f.overrides(vmi), f.overrides(claim))
	}
}

func TestAHoldKeepsAnObjectUntilItsStage(t *testing.T) {
	f := newFixture(t, noNodes)
	vmi, claim := f.createVMI("vm1", nil, mine), f.claim(f.Namespace, "root")
	editor, hold := f.editor(f.client.Host(), finalizer.Options{Own: []string{mine}}), finalizer.Hold("test")
	plan := f.plan(
		finalizer.Stage{Name: "compute", Await: []finalizer.Object{vmi}},
		finalizer.Stage{Name: "storage", Remove: removes(claim, hold), Await: []finalizer.Object{claim}},
	)
	step := func() (belay.Progress, error) { return editor.Step(f.ctx, plan) }
	f.untilDone("the holds", func() (belay.Progress, error) { return editor.Hold(f.ctx, plan) })

	f.remove(claim, vmi)
	f.Until("Kubernetes to let the claim go", func() bool { return !f.has(claim, "kubernetes.io/pvc-protection") })
	f.untilBlocked(finalizer.ReasonFinalizerPending, step)
	if !f.has(claim, hold) {
		t.Error("the hold went before the VMI")
	}
	f.untilDone("the VMI's finalizer", func() (belay.Progress, error) { return editor.Remove(f.ctx, vmi, mine) })
	f.untilDone("the plan", step)
	f.gone(standin.Claims, "root")
	if _, err := editor.Hold(f.ctx, plan); !errors.Is(err, finalizer.ErrTooLate) {
		t.Errorf("holding what has gone: %v", err)
	}
}

// bind opens a token with an earlier participant, and returns the plan's step.
func (f *fixture) bind(tokens *cancellation.Manager, subject finalizer.Object, timeout time.Duration, plan *finalizer.Plan) step {
	_, err := tokens.Open(f.ctx, cancellation.Spec{
		Subject:      cancellation.Subject{Kind: subject.Kind, Namespace: subject.Namespace, Name: subject.Name, UID: subject.UID},
		Timeout:      timeout,
		Participants: []cancellation.Participant{earlier},
	})
	f.Must(err)
	editor := f.editor(f.client.Host(), finalizer.Options{Own: []string{mine}, Allow: []string{theirs}, Grace: brief})
	binding := finalizer.Binding{Tokens: tokens, Subject: subject.UID, Participant: cancellation.Participant{Name: "plan", Stage: 2}}
	return func() (belay.Progress, error) { return editor.StepBound(f.ctx, plan, binding) }
}

var (
	earlier        = cancellation.Participant{Name: "compute", Stage: 1}
	earlierStopped = cancellation.Change{Report: &cancellation.Report{Participant: earlier, Stopped: true}}
)

func TestABoundPlanWaitsForItsTurnAndReports(t *testing.T) {
	f := newFixture(t, noNodes)
	obj, tokens := f.createVMI("vm1", nil, theirs), f.tokens()
	step := f.bind(tokens, obj, time.Hour, f.plan(finalizer.Stage{Name: "compute", Guard: passes, Remove: removes(obj, theirs)}))

	f.untilBlocked(finalizer.ReasonTokenActive, step)
	_, err := tokens.Cancel(f.ctx, obj.UID, cancellation.CauseRequested, "the test says so")
	f.Must(err)
	late := f.untilBlocked(cancellation.ReasonParticipantLate, step)
	if token, err := tokens.Get(f.ctx, obj.UID); err != nil || len(token.Blockers) != 1 || token.Blockers[0] != late {
		t.Errorf("before its turn: %+v, %v", token, err)
	}
	_, err = tokens.Update(f.ctx, obj.UID, earlierStopped)
	f.Must(err)
	blocker := f.untilBlocked(finalizer.ReasonNotDeleting, step)
	if token, err := tokens.Get(f.ctx, obj.UID); err != nil || owner.Stopped(token, "plan") || len(token.Blockers) != 1 || token.Blockers[0] != blocker {
		t.Errorf("while blocked: %+v, %v", token, err)
	}

	f.remove(obj)
	f.untilDone("the plan", step)
	if token, err := tokens.Get(f.ctx, obj.UID); err != nil || !owner.Stopped(token, "plan") || len(token.Blockers) > 0 {
		t.Errorf("when done: %+v, %v", token, err)
	}
}

func TestADeadlineStopsOverridesButStrandsNothing(t *testing.T) {
	f := newFixture(t, noNodes)
	obj, tokens := f.createVMI("vm1", nil, mine, theirs), f.tokens()
	f.remove(obj)
	step := f.bind(tokens, obj, time.Second, f.plan(
		finalizer.Stage{Name: "own", Remove: removes(obj, mine)},
		finalizer.Stage{Name: "other", Guard: passes, Remove: removes(obj, theirs)},
	))
	f.untilBlocked(cancellation.ReasonParticipantLate, step)
	_, err := tokens.Update(f.ctx, obj.UID, earlierStopped)
	f.Must(err)

	f.untilBlocked(finalizer.ReasonDeadlinePassed, step)
	if f.has(obj, mine) || !f.has(obj, theirs) {
		t.Errorf("finalizers: %v", f.get(vmis, f.Namespace, "vm1").GetFinalizers())
	}
}
