package sim

import (
	"errors"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay/internal/policy"
)

// Policy is what becomes of the admission policy that enforces the bar. One that only
// warns is the same as none.
type Policy uint8

// The fates of the policy.
const (
	NoPolicy Policy = iota
	PolicyStays
	PolicyComesAndGoes
	// PolicyOutOfReach stays, and the program has no right to hold it.
	PolicyOutOfReach
	// PolicyUnpinned comes and goes, and its binding starts with no finalizer.
	PolicyUnpinned
	policies
)

// withPolicy adds the policy's events. The moment between a handoff and the ports is
// short, so half of the schedules that have a policy begin with an abort there.
func (s Schedule) withPolicy(fate Policy, draw func(int) int, event func(Kind) Event) Schedule {
	if s.Setup.Policy = fate; fate == NoPolicy {
		return s
	}
	if draw(2) == 0 {
		opening := []Event{event(HandOff), event(Abort)}
		for range 3 {
			opening = append(opening, event([]Kind{Step, StepStalling, StepSlowly, StepWritingLate, StepLosingReply, StepDying, Move}[draw(7)]))
		}
		s.Events = slices.Insert(s.Events, 1, opening...)
	}
	if fate == PolicyComesAndGoes || fate == PolicyUnpinned {
		for range 4 {
			s.Events = slices.Insert(s.Events, 1+draw(min(len(s.Events), 10)), event(TogglePolicy))
		}
		sweep := event(Sweep)
		sweep.B %= 5
		s.Events = slices.Insert(s.Events, 1+draw(min(len(s.Events), 10)), sweep)
	}
	return s
}

func (w *world) handOff() {
	for moves := range 100 {
		if w.handedOff() != nil || !w.move(w.choice+moves) {
			return
		}
	}
}

// bars reports whether the API server refuses the migration's ports.
func (w *world) bars(m *migration) bool { return w.enforcing() && w.vmi.barred == string(m.uid) }

func (e endpoint) patchBar(name string, patch metav1.ObjectMeta, dryRun bool) (patched *unstructured.Unstructured, err error) {
	w := e.p.w
	admit := func(version *string) (*object, error) {
		if w.stopped[virtAPI] {
			return nil, apierrors.NewInternalError(errors.New(`failed calling webhook "virtualmachineinstances-mutator.kubevirt.io"`))
		}
		return e.admit(name, &patch.UID, version)
	}
	if dryRun {
		e.p.probed = false
		if err := e.p.request(); err != nil {
			return nil, err
		}
		o, err := admit(nil)
		if err != nil {
			return nil, err
		}
		if e.p.probed = w.enforcing(); e.p.probed {
			return nil, fmt.Errorf("ValidatingAdmissionPolicy '%s' with binding '%[1]s' denied request: %s", policy.Bar.Name, policy.Answer)
		}
		return o.unstructured(), nil
	}
	err = e.p.destructiveWrite(func() error {
		o, err := admit(&patch.ResourceVersion)
		if err != nil {
			return err
		}
		if w.vmi.barred = patch.Labels[policy.LabelBarred]; w.vmi.barred != "" {
			w.saw("set a bar")
		} else {
			w.saw("lifted a bar")
		}
		w.wrote(o, "its bar is %q", w.vmi.barred)
		patched = w.lookUp(vmis, name).unstructured()
		return nil
	})
	return patched, err
}

// checkBar is for a graceful deletion. That of a target which KubeVirt could still send the
// guest to takes a bar, and a policy that is held and was found in force.
func (p *process) checkBar(target *pod) {
	w, m := p.w, target.migration
	switch {
	case w.Policy == NoPolicy || m == nil || w.handedOff() != m || !target.running || w.vmi.state.Failed || final(w.vmi.phase):
	case !p.probed || !w.bars(m) || !w.held(m) || w.vmi.state.TargetPorts != nil:
		w.violate("belay deleted %s, which no bar keeps from getting the guest", target.name)
	default:
		w.saw("stopped a barred target")
	}
}

// checkBarLifted wants no bar to outlast its token's work.
func (w *world) checkBarLifted() {
	for _, m := range w.migrations {
		if token := w.tokens.of(m); w.vmi != nil && w.vmi.barred == string(m.uid) && !w.forged && (token == nil || token.Annotations[keyOutcome] != "") {
			w.violate("the bar of %s was never lifted", m.name)
		}
	}
}
