package medik8s

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
)

// snapshot is a node's remediations of one kind.
type snapshot struct {
	operator     operator
	node, outage string
	remediations []*remediation
	// lastHeard is the node's last sign of life by the API server's clock, or
	// zero if that is not known.
	lastHeard time.Time
}

func (s *snapshot) ref(r *remediation) belay.Ref { return s.operator.remediations.RefTo(r) }

// reading returns the furthest that any remediation has got.
func (s *snapshot) reading() (fencing.Reading, error) {
	best := fencing.Reading{Detail: "the node has no " + s.operator.remediations.Kind}
	var failures []error
	for _, r := range s.remediations {
		reading, err := s.judge(r)
		switch {
		case err != nil:
			failures = append(failures, err)
		case evidence.Stopped(reading.State):
			return reading, nil
		case best.State == fencing.Unknown:
			best = reading
		}
	}
	if best.State == fencing.Unknown && len(failures) > 0 {
		return fencing.Reading{}, errors.Join(failures...)
	}
	return best, nil
}

func (s *snapshot) judge(r *remediation) (fencing.Reading, error) {
	if why := s.obsolete(r); why != "" {
		return fencing.Reading{Detail: fmt.Sprintf("%s %s", s.ref(r), why)}, nil
	}
	if err := checkAgent(r.Spec, s.node); err != nil {
		return fencing.Reading{}, fmt.Errorf("%s is no evidence: %w", s.ref(r), err)
	}
	switch {
	case r.is(conditionDisabled, metav1.ConditionTrue) && r.Status.Phase == "":
		return fencing.Reading{}, fmt.Errorf("%s is disabled: its operator has no configuration", s.ref(r))
	case r.is(conditionSucceeded, metav1.ConditionFalse):
		return fencing.Reading{}, fmt.Errorf("%s has failed: %s; it is tried again only once it is deleted", s.ref(r), meta.FindStatusCondition(r.Status.Conditions, conditionSucceeded).Reason)
	}
	if reading, ok := s.operator.fenced(r, s.node); ok {
		reading.State, reading.Detail = cmp.Or(reading.State, fencing.Rebooted), fmt.Sprintf("%s %s", s.ref(r), reading.Detail)
		return reading, nil
	}
	detail := fmt.Sprintf("%s is under way", s.ref(r))
	if r.Status.LastError != "" {
		detail += fmt.Sprintf(", and reports %.200q", r.Status.LastError)
	}
	return fencing.Reading{State: fencing.Stopping, Detail: detail}, nil
}

// current reports whether any remediation is about the present silence.
func (s *snapshot) current() bool {
	return slices.ContainsFunc(s.remediations, func(r *remediation) bool { return s.obsolete(r) == "" })
}

// obsolete says why a remediation tells nothing of the present silence, or
// returns "". Times have whole seconds, so a tie is not "after".
func (s *snapshot) obsolete(r *remediation) string {
	switch {
	case r.DeletionTimestamp != nil:
		return "is being deleted"
	case r.timedOut():
		return "was called off"
	case r.ours() && r.Labels[labelOutage] == s.outage:
		return ""
	case !r.ours() && s.lastHeard.IsZero():
		return "cannot be dated: the node's Lease does not show when it was last written"
	case r.ours() || !r.CreationTimestamp.After(s.lastHeard):
		return "is older than the node's last sign of life"
	}
	return ""
}

// agentFenced: an agent's "reboot" and "off" both read the power back as off.
func agentFenced(r *remediation, node string) (fencing.Reading, bool) {
	reading := fencing.Reading{Strength: fencing.Observed, Detail: "has run its fence agent"}
	call, _ := parseAgentCall(r.Spec, node) // judge has seen it succeed
	if !call.reboots() {
		reading.State = fencing.Off // Unlike a reboot, another fencer can contradict that.
	}
	if parameter := call.unverified(); parameter != "" {
		reading.Strength = fencing.Assumed
		reading.Detail += ", but with " + parameter + " that does not show the power off"
	}
	return reading, r.is(conditionAgentSucceeded, metav1.ConditionTrue)
}

// watchdogFenced: the operator moves to these phases when its timer has run out.
func watchdogFenced(r *remediation, _ string) (fencing.Reading, bool) {
	over := r.Status.Phase == "Reboot-Completed" || r.Status.Phase == "Fencing-Completed"
	return fencing.Reading{Strength: fencing.Assumed, Detail: "has waited out the node's watchdog"}, over && r.Status.TimeAssumedRebooted != nil
}
