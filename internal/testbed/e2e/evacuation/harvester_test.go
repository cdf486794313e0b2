package evacuation_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestOnlyARequestAbortsAnUpgradesEvacuation(t *testing.T) {
	r := newRig(t, kubevirt.Options{})
	vm := r.vms(kubevirt.VMOptions{})[0]
	r.kv.Hold(kubevirt.Transfer)
	r.patchNode(fmt.Sprintf(`{"spec":{"taints":[{"key":%q,"value":"draining","effect":"NoSchedule"}]}}`, kubevirt.DrainTaint))
	m := r.next(vm)
	r.awaitToken(m.UID, "exists", func(cancellation.Token) bool { return true })
	must(r.user.Step(r.ctx, r.node))(r)

	drain := r.drain()
	must(r.user.tokens.Update(r.ctx, drain, cancellation.Change{Timeout: time.Millisecond}))(r)
	r.Until("the drain's deadline", func() bool {
		return must(r.user.tokens.Resolve(r.ctx, drain))(r).Cause.Kind == cancellation.CauseDeadline
	})
	progress := must(r.user.Step(r.ctx, r.node))(r)
	r.expectBlocker(progress.Blockers, evacuation.ReasonWillReturn, r.node)
	for _, b := range progress.Blockers {
		if b.Reason == evacuation.ReasonWillReturn && (!strings.Contains(b.Message, "upgrading") || strings.Contains(b.Remedy, "kubectl")) {
			t.Errorf("the advice is: %s", b)
		}
	}
	r.expectSpared(m)

	must(r.user.Abort(r.ctx, r.node, evacuation.AbortOptions{}))(r)
	r.awaitOutcome(m.UID, cancellation.Aborted)
}
