package evacuation_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

var hold = evacuation.AbortOptions{Reason: "not today", Hold: true}

func (r *rig) expectReport(report evacuation.Report, m *kubevirt.Migration, returns bool, triggers ...string) {
	r.t.Helper()
	if len(report.Evacuations) != 1 {
		r.t.Fatalf("the report has %v, want one evacuation", report.Evacuations)
	}
	e := report.Evacuations[0]
	var kinds []string
	for _, trigger := range e.Triggers {
		kinds = append(kinds, trigger.Kind)
	}
	if e.Migration.Name != m.Name || e.StartedBy != "KubeVirt" || e.Returns != returns || !slices.Equal(kinds, triggers) {
		r.t.Errorf("the report says %q; want %s, by KubeVirt, for %v, returns=%t", e, m.Name, triggers, returns)
	}
}

// expectSpared gives the cancelled drain every chance to reach a replacement.
func (r *rig) expectSpared(m *kubevirt.Migration) {
	r.t.Helper()
	r.awaitToken(m.UID, "exists", func(cancellation.Token) bool { return true })
	must(r.user.Step(r.ctx, r.node))(r)
	if token := must(r.user.tokens.Resolve(r.ctx, m.UID))(r); token.State != cancellation.Active || token.Parent != "" {
		r.t.Fatalf("the replacement's token is %s, with parent %q", token.State, token.Parent)
	}
}

func TestOneCancelAbortsAllOfADrain(t *testing.T) {
	r := newRig(t, kubevirt.Options{Migrations: kubevirt.Configuration{ParallelPerNode: 1}})
	vms := r.vms(r.withDisk("root"), kubevirt.VMOptions{EvictionStrategy: "None"})
	r.run(evacuation.Options{})
	release := r.kv.Hold(kubevirt.Transfer)

	known := map[*kubevirt.VM][]*kubevirt.Migration{}
	for _, cancel := range []func(cancellation.Token){
		func(cancellation.Token) {
			must(r.user.Abort(r.ctx, r.node, evacuation.AbortOptions{Reason: "wrong node"}))(r)
		},
		func(drain cancellation.Token) {
			r.Must(r.Kube.CoordinationV1().Leases(drain.Lease.Namespace).Delete(r.ctx, drain.Lease.Name, metav1.DeleteOptions{}))
		},
	} {
		must(r.user.Start(r.ctx, r.node))(r)
		drain := must(r.user.tokens.Get(r.ctx, r.drain()))(r)
		var children []*kubevirt.Migration
		for _, vm := range vms {
			m := r.next(vm, known[vm]...)
			r.awaitAdopted(m, drain.Subject.UID)
			known[vm], children = append(known[vm], m), append(children, m)
		}
		r.Until("one transfer to run, and one to queue", func() bool {
			return slices.ContainsFunc(children, func(m *kubevirt.Migration) bool { return m.Phase() == kubevirt.Running })
		})

		cancel(drain)
		for _, m := range children {
			if token := r.awaitOutcome(m.UID, cancellation.Aborted); token.Cause.Kind != cancellation.CauseParent {
				t.Errorf("%s was %v", m.Name, token.Cause)
			}
		}
		r.Await("the drain to end as Aborted", func(e testbed.Entry) bool {
			return e.Is(standin.Leases, drain.Lease.Name) && e.Object.GetAnnotations()["cancellation.harvesterhci.io/outcome"] == string(cancellation.Aborted)
		})
		for _, vm := range vms {
			r.expect(vm, r.node, len(known[vm]))
		}
	}

	// Neither cancelled drain holds up the next, nor does an abort of one VM stop it.
	must(r.user.Start(r.ctx, r.node))(r)
	spared := r.next(vms[0], known[vms[0]]...)
	must(r.user.AbortVM(r.ctx, keyOf(vms[0]), evacuation.AbortOptions{}))(r)
	r.awaitOutcome(spared.UID, cancellation.Aborted)
	release()
	r.Must(vms[1].AwaitRunning(r.ctx, r.refuge))
	r.awaitBlocker(r.drain(), evacuation.ReasonAttemptEnded, vms[0].Name)
	r.expect(vms[0], r.node, 3)
}

// Field case F4: no node fits the target, and the mark outlasts every remedy.
func TestAnEvacuationThatComesBack(t *testing.T) {
	r := newRig(t, kubevirt.Options{})
	r.Must(r.kv.ServeSubresources(r.ctx))
	vm := r.vms(kubevirt.VMOptions{})[0]
	r.run(evacuation.Options{})
	vm.Hold(kubevirt.TargetUnschedulable)
	r.cordon(true)
	r.Must(vm.Evict(r.ctx))
	first := r.next(vm)
	r.Must(first.Await(r.ctx, kubevirt.TargetUnschedulable))
	r.cordon(false)

	report := must(r.user.Abort(r.ctx, r.node, evacuation.AbortOptions{}))(r)
	r.expectReport(report, first, true, "Eviction")
	r.expectBlocker(report.Blockers, evacuation.ReasonWillReturn, vm.Name)
	drain := report.Token.Subject.UID
	r.awaitOutcome(first.UID, cancellation.Aborted)

	second := r.next(vm, first)
	r.expectSpared(second)
	r.awaitBlocker(drain, evacuation.ReasonWillReturn, vm.Name)
	if _, err := r.user.Start(r.ctx, r.node); !errors.As(err, new(cancellation.Cause)) {
		t.Errorf("Start during a cancelled drain: %v", err)
	}

	r.expectReport(must(r.user.Abort(r.ctx, r.node, hold))(r), second, false, "Eviction")
	r.awaitOutcome(second.UID, cancellation.Aborted)
	r.kv.Skip(0)
	r.awaitOutcome(drain, cancellation.Aborted)
	if mark := vm.VMI().Status.EvacuationNodeName; mark != "" {
		t.Errorf("the VMI is still marked %q", mark)
	}
	if _, err := r.user.Abort(r.ctx, r.node, hold); !errors.Is(err, cancellation.ErrNothingToAbort) {
		t.Errorf("a third abort: %v", err)
	}
	r.expect(vm, r.node, 2)
}

func TestAHoldNamesWhatMustBeUndone(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, kubevirt.Options{})
	r.Must(r.kv.ServeSubresources(r.ctx))
	vm := r.vms(r.withDisk("root"))[0]
	r.run(evacuation.Options{})
	vm.Hold(kubevirt.Transfer)
	r.taint(true)
	endMaintenance := r.maintain()
	requestDrain := func(value string) {
		r.patchNode(fmt.Sprintf(`{"metadata":{"annotations":{"harvesterhci.io/drain-requested":%s}}}`, value))
	}
	requestDrain(`"true"`)
	r.Must(vm.Evict(r.ctx))
	first := r.next(vm)
	r.Must(first.Await(r.ctx, kubevirt.Transfer))

	report := must(r.user.Abort(r.ctx, r.node, hold))(r)
	r.expectReport(report, first, true, "Eviction", "DrainTaint", "NodeMaintenance", "MaintenanceMode")
	toUndo := slices.DeleteFunc(report.Blockers, func(b belay.Blocker) bool { return b.Reason != evacuation.ReasonWillReturn })
	if len(toUndo) != 4 {
		t.Errorf("want a blocker for each trigger; got %v", toUndo)
	}
	second := r.next(vm, first)
	r.Must(second.Await(r.ctx, kubevirt.Transfer))
	r.expectSpared(second)

	r.taint(false)
	endMaintenance()
	requestDrain("null")
	r.expectReport(must(r.user.AbortVM(r.ctx, keyOf(vm), hold))(r), second, false, "Eviction")
	r.awaitOutcome(second.UID, cancellation.Aborted)
	r.kv.Skip(0)
	r.awaitOutcome(report.Token.Subject.UID, cancellation.Aborted)
	r.expect(vm, r.node, 2)
}

func TestAHoldBeforeKubeVirtHadOne(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, kubevirt.Options{Release: kubevirt.V1_1})
	r.Must(r.kv.ServeSubresources(r.ctx))
	vm := r.vms(kubevirt.VMOptions{})[0]
	release := vm.Hold(kubevirt.Queued)
	r.Must(vm.Evict(r.ctx))
	first := r.next(vm)

	// No evacuation controller runs yet, so the abort opens the drain's token itself.
	report := must(r.user.Abort(r.ctx, r.node, hold))(r)
	r.expectReport(report, first, true, "Eviction")
	r.expectBlocker(report.Blockers, evacuation.ReasonHoldUnavailable, vm.Name)
	second := r.next(vm, first)
	r.run(evacuation.Options{})
	r.expectSpared(second)

	release()
	r.awaitOutcome(second.UID, cancellation.Migrated)
	if token := r.awaitOutcome(report.Token.Subject.UID, cancellation.Completed); token.State != cancellation.Cancelled || token.Note == "" {
		t.Errorf("the drain is %s, with note %q", token.State, token.Note)
	}
	r.expect(vm, r.refuge, 2)
}
