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

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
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
	r.Until("the policy to be released", func() bool { return !r.HoldsBar() })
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

// aloneUnderTheBar is for a test that deletes or edits the bar's objects, which all cells
// share. Such a test is not parallel.
func aloneUnderTheBar(t *testing.T) *rig {
	return emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).under(policy.Bar).withVM(kubevirt.VMOptions{})
}

func (r *rig) deleteBar() error {
	var failures []error
	for _, resource := range policy.Held {
		failures = append(failures, r.Dynamic.Resource(resource.GVR).Delete(r.ctx, policy.Bar.Name, metav1.DeleteOptions{}))
	}
	return errors.Join(failures...)
}

// The policy and its binding are deleted after belay's last probe, just before the target.
func TestThePolicyOutlastsItsDeletionUntilTheTargetHasStopped(t *testing.T) {
	r := aloneUnderTheBar(t)
	p := r.process(migration.Options{}, allRoles...)
	p.client.Before(func(w testbed.Write) error {
		if w.Is("delete", standin.Pods) {
			return r.deleteBar()
		}
		return nil
	})
	r.start(p)
	m := r.migrate(kubevirt.BeforePorts)
	stop := r.Hold(standin.PodStop, isTarget(m))
	r.cancel(m)
	r.Until("the target's deletion", func() bool { return m.TargetPod().DeletionTimestamp != nil })
	// The API server has seen those deletions once it enforces a policy that came after them.
	r.Enforce(policy.RoleAttest)
	m.Release()
	r.awaitRefusal(policy.Bar)
	stop()
	r.awaitUnbarredAbort(m, cancellation.CauseRequested)
	r.AwaitPolicies(policy.Off, policy.Bar)
}

func TestAControllerLetsADeletedPolicyGoAndAnUninstallUnpinsIt(t *testing.T) {
	r := aloneUnderTheBar(t)
	r.Must(r.Dynamic.Resource(policy.Held[1].GVR).Delete(r.ctx, policy.Bar.Name, metav1.DeleteOptions{}))
	r.start(r.process(migration.Options{}, allRoles...))
	r.AwaitGone(policy.Held[1].GVR, "", policy.Bar.Name)
	for _, namespace := range []string{r.Namespace, ""} {
		tokens := must(cancellation.NewManager(r.Host("tokens"), cancellation.Options{Namespace: r.TokenNamespace}))(r)
		r.Must(must(migration.New(r.Host("migration-compute", "teardown"), tokens, migration.Options{Namespace: namespace}))(r).RemoveMarks(r.ctx))
		left := must(r.Dynamic.Resource(policy.Held[0].GVR).Get(r.ctx, policy.Bar.Name, metav1.GetOptions{}))(r).GetFinalizers()
		if slices.Contains(left, policy.Pin) != (namespace != "") {
			t.Errorf("an uninstall from namespace %q leaves %v", namespace, left)
		}
	}
}

func TestWithoutTheBarAnEarlyAbortIsLeftToKubeVirt(t *testing.T) {
	testbed.Long(t)
	released := []string{"tokens", "evidence-reader", testbed.Released + "migration-owner", testbed.Released + "migration-compute", testbed.Released + "migration-storage"}
	remove := func(r *rig) { r.Must(r.deleteBar()) }
	// As docs/enforcement.md has it.
	unpin := func(r *rig) {
		must(r.Kubectl("patch", "validatingadmissionpolicy/belay-migration-bar", "validatingadmissionpolicybinding/belay-migration-bar",
			"--patch", `{"metadata":{"$deleteFromPrimitiveList/finalizers":["cancellation.harvesterhci.io/pin"]}}`))(r)
	}
	warn := func(r *rig) { r.OnlyWarn(policy.Bar) }
	linger := func(r *rig) {
		admin, other := r.Admin(), policy.Hold{Namespace: "elsewhere", Migration: "another"}
		r.Must(errors.Join(other.Take(r.ctx, admin, false), r.deleteBar()))
		r.t.Cleanup(func() {
			r.Must(other.Release(r.Context(), admin))
			r.Must(policy.Unpin(r.Context(), admin, false))
			r.AwaitPolicies(policy.Off, policy.Bar)
		})
	}
	for name, tc := range map[string]struct {
		grants        []string
		before, after func(*rig)
	}{
		"it is deleted once the VMI is barred":   {grants: grantsOf(allRoles), after: remove},
		"it is being deleted, and takes no hold": {grants: grantsOf(allRoles), before: linger},
		"it has no pin":                          {grants: grantsOf(allRoles), before: unpin},
		"it only warns":                          {grants: grantsOf(allRoles), before: warn},
		"it only warns once the VMI is barred":   {grants: grantsOf(allRoles), after: warn},
		"the released roles cannot bar":          {grants: released},
		"roles that can bar, and cannot hold":    {grants: append(slices.Clip(released), patchesVMs)},
	} {
		t.Run(name, func(t *testing.T) { leftToKubeVirt(aloneUnderTheBar(t), tc.grants, tc.before, tc.after) })
	}
}

func TestAnAbortDoesWithoutABindingThatLeavesItOut(t *testing.T) {
	testbed.Long(t)
	leftToKubeVirt(newRig(t).under(policy.Bar), grantsOf(allRoles), nil, func(r *rig) { r.Unbind(policy.Bar) })
}

// leftToKubeVirt does something to the policy before an abort, or after that has set the bar.
func leftToKubeVirt(r *rig, grants []string, before, after func(*rig)) {
	if before != nil {
		before(r)
	}
	client := r.Client(grants...)
	p := r.processAs(client, client.Host(), migration.Options{}, allRoles...)
	m := r.migrate(kubevirt.BeforePorts)
	r.annotate(kubevirt.VMIMs, m.Namespace, m.Name, cancellation.AnnotationAbort, "early")
	if after != nil {
		r.stepUntil(p, m, "the bar", func(belay.Progress) bool { return r.barred() })
		after(r)
	}
	r.stepUntil(p, m, "a wait for the target", blockedBy(migration.ReasonAwaitingTarget))
	r.stepUntil(p, m, "a wait for KubeVirt", blockedBy(migration.ReasonMigrationFinalizer))
	if r.expectTouched(kubevirt.VMIMs, kubevirt.VMIs, policy.Held[0].GVR, policy.Held[1].GVR); r.barred() != (after != nil) {
		r.t.Errorf("barred: %t", r.barred())
	}
	r.start(p)
	r.vm.Hold(kubevirt.Transfer)
	m.Release()
	r.awaitUnbarredAbort(m, cancellation.CauseAnnotation)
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

// With the attacher stopped this reason lasts. The one before it does not.
func isAttachment(b belay.Blocker) bool { return b.Reason == volume.ReasonDetaching }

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
	testbed.Long(t)
	r := newRig(t)
	client := r.Client(append(grantsOf(allRoles), patchesVMs)...)
	p := r.start(r.processAs(client, client.Host(), migration.Options{AnnotateVMs: true}, allRoles...))
	webhook := r.processAs(client, r.Host("tokens"), migration.Options{})
	r.Must(webhook.MayMigrate(r.ctx, r.vmKey()))

	m, awaited := r.unverified()
	if err := webhook.MayMigrate(r.ctx, r.vmKey()); !apierrors.IsConflict(err) || !strings.Contains(err.Error(), m.Name) {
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
