package migration_test

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func (r *rig) under(policies ...policy.Policy) *rig {
	if !r.ServesPolicies() {
		r.t.Skip("admission policies need Kubernetes 1.30")
	}
	r.Enforce(policies...)
	return r
}

func (r *rig) live(resource schema.GroupVersionResource) metav1.Object {
	return must(r.Dynamic.Resource(resource).Namespace(r.Namespace).Get(r.ctx, r.vm.Name, metav1.GetOptions{}))(r)
}

func (r *rig) barred() bool { return r.live(kubevirt.VMIs).GetLabels()[policy.LabelBarred] != "" }

func (r *rig) awaitUnbarredAbort(m *kubevirt.Migration, cause cancellation.CauseKind) {
	r.t.Helper()
	if r.awaitAborted(m, cause); r.barred() {
		r.t.Error("the bar outlasted the token")
	}
}

// awaitRefusal waits for a stand-in to be refused by the policy.
func (r *rig) awaitRefusal(by policy.Policy) {
	r.t.Helper()
	r.Until("a refusal by "+by.Name, func() bool { return strings.Contains(r.Journal.String(), "ValidatingAdmissionPolicy '"+by.Name+"'") })
}

// The target is slow to stop, and its handler tries for the ports meanwhile.
func TestABarredTargetIsStoppedAtOnce(t *testing.T) {
	r := newRig(t).under(policy.Bar, policy.Gate, policy.RoleTokens)
	r.runApart(migration.Options{})
	m := r.migrate(kubevirt.BeforePorts)
	stop := r.Hold(standin.PodStop, isTarget(m))
	r.cancel(m)
	r.Until("the target's deletion", func() bool { return m.TargetPod().DeletionTimestamp != nil })
	m.Release()
	r.awaitRefusal(policy.Bar)
	stop()
	r.awaitUnbarredAbort(m, cancellation.CauseRequested)
	if state := m.State(); state.TargetPorts != nil {
		t.Errorf("the ports were published: %+v", state)
	}
}

func TestWithoutTheBarAnEarlyAbortIsLeftToKubeVirt(t *testing.T) {
	t.Parallel()
	released := []string{"tokens", "evidence-reader", testbed.Released + "migration-owner", testbed.Released + "migration-compute", testbed.Released + "migration-storage"}
	const midAbort = "it is deleted once the VMI is barred"
	for name, tc := range map[string]struct {
		grants        []string
		before, after func(*testbed.Cell, policy.Policy)
	}{
		midAbort:                               {grants: grantsOf(allRoles), after: (*testbed.Cell).Unbind},
		"it only warns":                        {grants: grantsOf(allRoles), before: (*testbed.Cell).OnlyWarn},
		"it only warns once the VMI is barred": {grants: grantsOf(allRoles), after: (*testbed.Cell).OnlyWarn},
		"the released roles cannot bar":        {grants: released},
	} {
		t.Run(name, func(t *testing.T) {
			longUnless(t, name == midAbort)
			r := newRig(t).under(policy.Bar)
			if tc.before != nil {
				tc.before(r.Cell, policy.Bar)
			}
			client := r.Client(tc.grants...)
			p := r.processAs(client, client.Host(), migration.Options{}, allRoles...)
			m := r.migrate(kubevirt.BeforePorts)
			r.annotate(kubevirt.VMIMs, m.Namespace, m.Name, cancellation.AnnotationAbort, "early")
			if tc.after != nil {
				r.stepUntil(p, m, "the bar", func(belay.Progress) bool { return r.barred() })
				tc.after(r.Cell, policy.Bar)
			}
			r.stepUntil(p, m, "a wait for the target", blockedBy(migration.ReasonAwaitingTarget))
			r.stepUntil(p, m, "a wait for KubeVirt", blockedBy(migration.ReasonMigrationFinalizer))
			if r.expectTouched(kubevirt.VMIMs, kubevirt.VMIs); r.barred() != (tc.after != nil) {
				t.Errorf("barred: %t", r.barred())
			}
			r.start(p)
			r.vm.Hold(kubevirt.Transfer)
			m.Release()
			r.awaitUnbarredAbort(m, cancellation.CauseAnnotation)
		})
	}
}

// The ports are held back, so only the bar can end it.
func TestCrashPointsOfAnEarlyAbort(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	crash.Test(t, func(t *testing.T) crash.Scenario {
		r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).under(policy.Bar, policy.Gate).withVM(kubevirt.VMOptions{})
		m := r.migrate(kubevirt.BeforePorts)
		r.annotate(kubevirt.VMIMs, m.Namespace, m.Name, cancellation.AnnotationAbort, "crash test")
		return crash.Scenario{
			Cell: r.Cell, Roles: append(grantsOf(allRoles), patchesVMs), BeforeWrite: r.checkOutcome,
			Cached: []schema.GroupVersionResource{kubevirt.VMIMs, kubevirt.VMIs, kubevirt.VMs, standin.Pods, standin.Nodes},
			Controller: func(ctx context.Context, host belay.Host) error {
				tokens, controller, err := r.build(host, migration.Options{AnnotateVMs: true})
				if err != nil {
					return err
				}
				return crash.RunAll(ctx, tokens.Run, controller.Run)
			},
			Play: func() {
				r.awaitUnbarredAbort(m, cancellation.CauseAnnotation)
				r.Must(r.process(migration.Options{}, migration.Owner).MayMigrate(r.ctx, r.vmKey()))
				if status := r.status(); status.Outcome != cancellation.Aborted {
					t.Errorf("the VM shows %+v", status)
				}
			},
		}
	})
}

// patchesVMs is a role that has the right which Options.AnnotateVMs takes.
const patchesVMs = "teardown"

func (r *rig) vmKey() types.NamespacedName {
	return types.NamespacedName{Namespace: r.Namespace, Name: r.vm.Name}
}

// shownStatus is what a dashboard reads from the VM's annotation.
type shownStatus struct {
	Migration, Reason string
	UID               types.UID
	State             cancellation.State
	Cause             cancellation.CauseKind
	WaitingFor        []belay.Reason
	Outcome           cancellation.Outcome
	Settled           *time.Time
}

func (r *rig) status() (status shownStatus) {
	if text := r.live(kubevirt.VMs).GetAnnotations()["cancellation.harvesterhci.io/last-migration"]; text != "" {
		r.Must(json.Unmarshal([]byte(text), &status))
	}
	return status
}

// unverified aborts a migration, which KubeVirt is done with while its disk stays on the target.
func (r *rig) unverified() (m *kubevirt.Migration, awaited belay.Reason) {
	m = r.migrate(kubevirt.Transfer)
	r.Attacher.SetStopped(true)
	r.cancel(m)
	r.Must(m.AwaitGone(r.ctx))
	token := r.awaitToken(m, "waits for the attachment", func(token cancellation.Token) bool {
		return owner.Stopped(token, string(migration.Compute)) && slices.ContainsFunc(token.Blockers, isAttachment)
	})
	m.Release()
	return m, token.Blockers[slices.IndexFunc(token.Blockers, isAttachment)].Reason
}

func isAttachment(b belay.Blocker) bool { return b.Object.Kind == "VolumeAttachment" }

func TestTheGateHoldsAnEvacuationUntilTheLastMigrationIsVerified(t *testing.T) {
	r := newRig(t).under(policy.Gate)
	r.run(migration.Options{})
	m, _ := r.unverified()
	r.Eventually("a refusal that names what is awaited", func() error {
		blockers := r.token(m).Blockers
		if _, err := r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{}); err == nil {
			t.Fatal("the VM migrates again")
		} else if !strings.Contains(err.Error(), m.Name) || !strings.Contains(err.Error(), "It awaits: "+string(blockers[0].Reason)) {
			return err
		}
		return nil
	})
	r.Must(r.vm.Evict(r.ctx))
	r.awaitRefusal(policy.Gate)

	r.vm.Hold(kubevirt.Queued)
	r.Attacher.SetStopped(false)
	r.awaitOutcome(m, cancellation.Aborted)
	if next := must(r.vm.AwaitMigration(r.ctx, m))(r); next.Object().Annotations[kubevirt.AnnotationEvacuation] != r.source {
		t.Errorf("the next migration is no evacuation: %+v", next.Object())
	}
}

func TestAHostCanAskAndShowWithNoPolicy(t *testing.T) {
	r := newRig(t)
	client := r.Client(append(grantsOf(allRoles), patchesVMs)...)
	p := r.start(r.processAs(client, client.Host(), migration.Options{AnnotateVMs: true}, allRoles...))
	webhook := r.processAs(client, r.Host("tokens"), migration.Options{})
	r.Must(webhook.MayMigrate(r.ctx, r.vmKey()))

	m, awaited := r.unverified()
	if err := webhook.MayMigrate(r.ctx, r.vmKey()); !errors.Is(err, migration.ErrUnverified) || !strings.Contains(err.Error(), m.Name) {
		t.Errorf("got %v", err)
	}
	r.Until("the VM to show the wait", func() bool { return slices.Contains(r.status().WaitingFor, awaited) })

	r.Attacher.SetStopped(false)
	r.Until("the VM to show the end", func() bool { return r.status().Settled != nil })
	r.Must(webhook.MayMigrate(r.ctx, r.vmKey()))
	if status := r.status(); status.Migration != m.Name || status.Outcome != cancellation.Aborted || status.Reason != "changed my mind" || status.WaitingFor != nil {
		t.Errorf("the VM shows %+v", status)
	}
	p.stop()
	if r.Must(p.RemoveMarks(r.ctx)); r.status().UID != "" {
		t.Error("the status outlasted the uninstall")
	}
}
