package evacuation_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestDryRunsAndBadInput(t *testing.T) {
	r := newRig(t, kubevirt.Options{})
	vm := r.vms(kubevirt.VMOptions{})[0]
	client := r.Client(roles...)
	dry, wet := must(r.build(client.Host(), evacuation.Options{DryRun: true}))(r), must(r.build(client.Host(), evacuation.Options{}))(r)
	plans := func(progress belay.Progress, want ...string) {
		t.Helper()
		var verbs []string
		for _, action := range progress.Actions {
			verbs = append(verbs, action.Verb)
		}
		if fmt.Sprint(verbs) != fmt.Sprint(want) {
			t.Errorf("the actions are %v, want %q", progress.Actions, want)
		}
	}
	fails := func(want string) func(any, error) {
		return func(_ any, err error) {
			t.Helper()
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want an error with %q", err, want)
			}
		}
	}

	plans(must(dry.Start(r.ctx, r.node))(r), "open a token for", "create")
	plans(must(dry.Move(r.ctx, keyOf(vm), r.node, evacuation.MoveOptions{}))(r), "create")
	fails("is not the name of a node")(wet.Step(r.ctx, "a/b"))
	fails("there is no Node nowhere")(wet.Start(r.ctx, "nowhere"))
	fails("there is no Node nowhere")(wet.Explain(r.ctx, "nowhere"))
	fails("not in a namespace that this controller covers")(wet.Move(r.ctx, types.NamespacedName{Namespace: "other", Name: "vm1"}, r.node, evacuation.MoveOptions{}))
	if _, err := wet.AbortVM(r.ctx, keyOf(vm), hold); !errors.Is(err, cancellation.ErrNothingToAbort) {
		t.Errorf("an abort of a VM at rest: %v", err)
	}

	powerless := must(r.build(r.Host("tokens", "migration-owner"), evacuation.Options{}))(r)
	if progress := must(powerless.Step(r.ctx, r.node))(r); progress.Done || len(progress.Blockers) != 1 || progress.Blockers[0].Reason != belay.ReasonForbidden {
		t.Errorf("without the role: %+v", progress)
	}

	vm.Hold(kubevirt.Queued)
	r.Must(vm.Evict(r.ctx))
	m := r.next(vm)
	r.awaitToken(m.UID, "exists", func(cancellation.Token) bool { return true })
	report := must(wet.Explain(r.ctx, r.node))(r)
	r.expectReport(report, m, true, "Eviction")
	plans(report.Progress, "open a token for", "adopt")
	plans(must(dry.Abort(r.ctx, r.node, hold))(r).Progress, "open a token for", "clear the eviction mark of", "cancel", "abort")
	if writes := client.Writes(); len(writes) > 0 {
		t.Errorf("it wrote %v", writes)
	}
}
