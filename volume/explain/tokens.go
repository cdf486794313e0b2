package explain

import (
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// tokens returns the unsettled tokens, and a cause for each Lease that cannot be understood.
func (s *snapshot) tokens() (open []cancellation.Token, invalid []cause, known bool) {
	if s.opts.Tokens == nil {
		return nil, nil, false
	}
	tokens, err := s.opts.Tokens.List(kube.Live(s.ctx))
	if kube.IsInvalid(err) {
		for _, each := range engine.Split(err) {
			blocker, _ := kube.BlockerFor(each)
			invalid = append(invalid, causesOf(fault, blocker)...)
		}
		err = nil
	}
	if apierrors.IsForbidden(err) {
		s.hide(access{Resource: kube.Leases.GVR.GroupResource().String(), Namespace: kube.ObjectOf(err).Namespace})
	}
	return slices.DeleteFunc(tokens, cancellation.Token.Settled), invalid, s.known(err)
}

// refusals keep a workflow from working, or need a person, whatever the cluster shows.
var refusals = []belay.Reason{
	belay.ReasonForbidden, belay.ReasonWebhookDenied, belay.ReasonWebhookUnavailable, belay.ReasonInvalidInput, belay.ReasonStepTimedOut,
	"StorageFailing", "StorageAbortRefused", "StaleClaims", ReasonManualRecovery,
}

// tokenCauses says why a token has no outcome. If its subject has been explained from the
// cluster itself, most of the token's blockers are only symptoms of that.
func (s *snapshot) tokenCauses(t cancellation.Token, explained bool) (causes []cause) {
	// The cluster does not show what the abort of a described operation waits for.
	_, operation := leases.SplitUID(t.Subject.UID)
	explained = explained && (operation == "" || t.State != cancellation.Cancelled)
	failover := t.Subject.Kind == kube.Nodes.Kind && operation == ""
	since := latest(t.Opened, t.Cause.At, t.Commit.At)
	for _, b := range t.Blockers {
		switch {
		case slices.Contains(refusals, b.Reason), failover && b.Reason != "NodeSilent" && b.Reason != belay.ReasonFencingRequired && b.Reason != "PowerOffPending" && !isWait(b):
			causes = append(causes, causesOf(fault, b)...)
		case !explained && (t.State == cancellation.Cancelled || operation != "" || !watched(t.Subject)):
			causes = append(causes, causesOf(waiting, b)...)
		}
	}
	if len(causes) > 0 || explained {
		return dated(since, causes)
	}
	const remedy = "Start the controller that owns it. For an operation of belay's own, `kubectl belay abort` finishes it too."
	switch {
	case t.State == cancellation.Cancelled:
		return dated(since, stalled(t.Lease, fmt.Sprintf("%s was cancelled, and no process has reported an outcome or a blocker.", t.Subject.Ref()), remedy))
	case t.State == cancellation.Active && !t.HealthTested:
		return dated(earliest(t.Renewed.Add(t.Window), t.Deadline), stalled(t.Lease, fmt.Sprintf("The token of %s has run out, and no process has recorded that.", t.Subject.Ref()), remedy))
	}
	return nil
}

// watched reports whether a status judges such subjects by their own objects.
func watched(subject cancellation.Subject) bool {
	return slices.Contains([]string{kubevirt.Migrations.Kind, kubevirt.VMs.Kind, "Drain", "VirtualMachineBackup", "VirtualMachineRestore"}, subject.Kind)
}
