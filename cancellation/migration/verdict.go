package migration

import (
	"cmp"
	"fmt"
	"time"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/deadline"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// judge puts the point of no return before any request, so that a request that
// comes too late is refused instead of recorded.
func judge(s *snapshot, request annotations.Request) owner.Verdict {
	switch at := s.locate(); {
	case at == guest.Switching && s.state().PostCopy():
		return owner.Commit("the migration is in post-copy: the guest already runs on the target, and stopping it would kill the guest")
	case at == guest.Switching, at == guest.OnTarget:
		return owner.Commit("the guest has switched to the target")
	case request.Abort:
		return owner.Cancel(cancellation.CauseAnnotation, request.Reason)
	case at == guest.Ended:
		return owner.Cancel(cancellation.CauseFailed, fmt.Sprintf("%s has ended", s.vmiRef()))
	case s.migration == nil, s.migration.DeletionTimestamp != nil, s.state() != nil && s.state().AbortRequested:
		// The VMI is read after the migration, so it may be the first to show the deletion.
		return owner.Cancel(cancellation.CauseSubjectDeleted, "the migration was deleted")
	case s.over(), s.state() != nil && s.state().Failed:
		return owner.Cancel(cancellation.CauseFailed, failure(s))
	}
	return owner.Verdict{}
}

// failure says why KubeVirt gave up, and which of its limits expired if one did.
func failure(s *snapshot) string {
	state := s.lastState()
	if state == nil {
		return "KubeVirt failed the migration before the handoff"
	}
	reason := "KubeVirt failed the migration"
	if limit := expiredLimit(state, s.vmi); limit != "" {
		reason += " " + limit
	}
	if state.FailureReason != "" {
		reason += ": " + state.FailureReason
	}
	return reason
}

// expiredLimit recognises KubeVirt's timeouts as an abort that nobody asked for.
// Before 1.3 it gives no reason, so the time that the transfer took must tell.
func expiredLimit(state *kubevirt.MigrationState, vmi *kubevirt.VMI) string {
	if state.AbortStatus != "Succeeded" || state.AbortRequested || state.Start == nil || state.End == nil {
		return ""
	}
	config := cmp.Or(state.Configuration, &kubevirt.MigrationConfiguration{})
	took := state.End.Sub(state.Start.Time) + time.Second // Both are rounded down.
	completion := deadline.Calculate(deadline.Inputs{GuestBytes: vmi.MigrationBytes(), VMIRate: config.CompletionTimeoutPerGiB}).Migration
	switch {
	case completion.Source == "VirtualMachineInstance" && took >= completion.Timeout:
		return fmt.Sprintf("at its completion timeout of %d s [%s]", completion.Timeout/time.Second, completion.Detail)
	case state.FailureReason != "":
		// From 1.9 a stall detector can give up at any time, so the time tells no more.
		return "for lack of progress"
	case config.ProgressTimeout != nil && *config.ProgressTimeout > 0 && int64(took/time.Second) >= *config.ProgressTimeout:
		return fmt.Sprintf("at its progress timeout of %d s", *config.ProgressTimeout)
	}
	return "at its completion or its progress timeout"
}
