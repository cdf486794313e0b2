package migration_test

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func expectError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want an error with %q", err, part)
		}
	}
}

// expectBlocker takes the results of a step, and fails unless a blocker has all the parts.
func expectBlocker(t *testing.T, reason belay.Reason, parts ...string) func(belay.Progress, error) {
	return func(progress belay.Progress, err error) {
		t.Helper()
		if err != nil || !slices.ContainsFunc(progress.Blockers, func(b belay.Blocker) bool {
			return b.Reason == reason && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(b.Condition().Message, part) })
		}) {
			t.Errorf("got %+v and %v, want the blocker %s with %q", progress, err, reason, parts)
		}
	}
}

func TestAMalformedTimeoutIsNamedAndIgnored(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	r.annotate(kubevirt.VMIs, r.Namespace, r.vm.Name, annotations.AbortTimeout, "5 minutes")
	r.run(migration.Options{})
	m := r.migrate(kubevirt.Transfer)
	if blocker := r.awaitBlocker(m, belay.ReasonInvalidInput); blocker.Object.Name != r.vm.Name || !strings.Contains(blocker.Message, "5 minutes") {
		t.Errorf("the blocker is %v", blocker)
	}
	m.Release()
	r.awaitOutcome(m, cancellation.Migrated)
	r.expectTouched()
}

func TestAMalformedSettingSetsNoDeadline(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	const name = "node-down-pod-deletion-timeout"
	settings := longhorn.Volumes.GroupVersion().WithResource("settings")
	setting := &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "longhorn.io/v1beta2", "kind": "Setting", "metadata": map[string]any{"name": name}, "value": "10m",
	}}
	must(r.Dynamic.Resource(settings).Namespace(r.LonghornNamespace).Create(r.ctx, setting, metav1.CreateOptions{}))(r)
	m := r.migrate(kubevirt.Transfer)
	p := r.process(migration.Options{Strict: true}, migration.Owner)

	must(p.Step(r.ctx, keyOf(m)))(r)
	if blocker := r.awaitBlocker(m, belay.ReasonInvalidInput); blocker.Object.Name != name || !strings.Contains(blocker.Message, `"10m"`) {
		t.Errorf("the blocker is %v", blocker)
	}
	if token := r.token(m); token.Window != 300*time.Second || !token.Deadline.IsZero() {
		t.Errorf("the window is %v and the deadline %v", token.Window, token.Deadline)
	}

	r.patch(settings, r.LonghornNamespace, name, `{"value":"200"}`)
	must(p.Step(r.ctx, keyOf(m)))(r)
	if token := r.token(m); token.Window != 200*time.Second || token.Deadline.Sub(token.Opened) != token.Window || len(token.Blockers) > 0 {
		t.Errorf("after the correction: %+v", token)
	}
}

func TestAMalformedLeaseHoldsUpNoOtherMigration(t *testing.T) {
	r := newRig(t)
	other := must(r.kv.CreateVM(r.ctx, kubevirt.VMOptions{Name: "other"}))(r)
	broken := must(other.Migrate(r.ctx, kubevirt.MigrateOptions{To: r.third, HoldAt: kubevirt.Transfer}))(r)
	owner := r.run(migration.Options{Workers: 1})
	lease := r.token(broken).Lease
	r.annotate(standin.Leases, lease.Namespace, lease.Name, "cancellation.harvesterhci.io/state", "Canceled?")
	expectBlocker(t, belay.ReasonInvalidInput, "Canceled?", "edit lease "+lease.Name)(owner.Step(r.ctx, keyOf(broken)))

	m := r.migrate(kubevirt.Transfer)
	r.cancel(m)
	r.awaitAborted(m, cancellation.CauseRequested)
	if broken.Phase() != kubevirt.Running || broken.Object().DeletionTimestamp != nil {
		t.Errorf("the other migration was disturbed: %+v", broken.Object())
	}
}

// A copy of a target pod carries its labels into another namespace.
func TestAPodElsewhereCannotCancelAMigration(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	p := r.process(migration.Options{}, allRoles...)
	must(p.Step(r.ctx, keyOf(m)))(r)

	copied := r.NewPod("copy", "")
	copied.Namespace, copied.Spec.SchedulerName = r.TokenNamespace, "none"
	copied.Labels = map[string]string{"kubevirt.io/migrationJobUID": string(m.UID)}
	copied.Annotations = map[string]string{"kubevirt.io/migrationJobName": m.Name}
	must(r.Kube.CoreV1().Pods(copied.Namespace).Create(r.ctx, copied, metav1.CreateOptions{}))(r)
	progress := must(p.Step(r.ctx, types.NamespacedName{Namespace: copied.Namespace, Name: m.Name}))(r)
	if token := r.token(m); !progress.Done || token.State != cancellation.Active || len(token.Blockers) > 0 {
		t.Errorf("the step gave %+v, and left the token %+v", progress, token)
	}
}

func TestMissingRBACIsNamed(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)

	client := r.Client("tokens")
	expectBlocker(t, belay.ReasonForbidden, m.Name, "forbidden")(r.processAs(client, client.Host(), migration.Options{}, allRoles...).Step(r.ctx, keyOf(m)))

	client.Grant("migration-owner")
	r.start(r.processAs(client, client.Host(), migration.Options{}, allRoles...))
	r.cancel(m)
	if blocker := r.awaitBlocker(m, belay.ReasonForbidden); blocker.Object.Name != m.Name || !strings.Contains(blocker.Message, "delete") {
		t.Errorf("the blocker is %v", blocker)
	}
	r.start(r.process(migration.Options{}, migration.Compute))
	r.awaitAborted(m, cancellation.CauseRequested)
}

func TestAStepThatTimesOutIsNamed(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	m := r.migrate(kubevirt.Queued)
	p := r.process(migration.Options{}, migration.Owner)
	must(p.Step(r.ctx, keyOf(m)))(r)
	p.client.Intercept(func(request *http.Request) error {
		if strings.Contains(request.URL.Path, "/nodes/") {
			return context.DeadlineExceeded
		}
		return nil
	})
	expectBlocker(t, belay.ReasonStepTimedOut, r.source, "deadline exceeded")(p.Step(r.ctx, keyOf(m)))
	r.awaitBlocker(m, belay.ReasonStepTimedOut)
}

func TestAMissingNamespaceIsNamed(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.Queued)
	host := r.Host("cluster-admin")
	tokens := must(cancellation.NewManager(host, cancellation.Options{Namespace: "no-such-namespace"}))(r)
	_, err := must(migration.New(host, tokens, migration.Options{}))(r).Abort(r.ctx, keyOf(m), "")
	expectError(t, err, "no-such-namespace", "not found")
	r.expectTouched()
}

// Whoever can write a Lease must not be able to aim belay at a healthy VM.
func TestForgedFactsAimAtNothing(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	p := r.process(migration.Options{}, allRoles...)
	vmi := string(r.vm.VMI().UID)
	for i, facts := range []map[string]string{
		{"vm": r.vm.Name, "vmi-uid": vmi, "source-node": r.target, "target-node": r.source},
		{"vm": r.vm.Name, "vmi-uid": vmi, "source-node": r.source, "target-node": r.target},
		{"vm": r.vm.Name, "vmi-uid": vmi, "source-node": r.target, "target-node": r.source, "switched": "true"},
		{"vm": r.vm.Name, "vmi-uid": "another", "source-node": r.source, "target-node": r.target},
		{"vm": "absent", "vmi-uid": vmi, "source-node": r.source, "target-node": r.target},
		{"vm": "absent", "vmi-uid": "another", "source-node": r.source, "target-node": r.target},
		{"vm": "../nodes", "vmi-uid": "a,b!=c", "source-node": "%zz"},
	} {
		facts["claims"] = "root,../x"
		// The name is that of the live migration, and the UID is not.
		subject := cancellation.Subject{Kind: "VirtualMachineInstanceMigration", Namespace: m.Namespace, Name: m.Name, UID: types.UID(fmt.Sprint("forged-", i))}
		must(r.tokens.Open(r.ctx, cancellation.Spec{Subject: subject, Facts: facts}))(r)
		must(r.tokens.Cancel(r.ctx, subject.UID, cancellation.CauseRequested, "forged"))(r)
	}
	expectBlocker(t, belay.ReasonInvalidInput, "forged-4", "name different VMIs")(p.Step(r.ctx, keyOf(m)))
	r.expectTouched()
	m.Release()
	r.Must(r.vm.AwaitRunning(r.ctx, r.target))
}

// The cache says that no ports are published, long after the transfer began.
func TestAStaleCacheJustifiesNoWrite(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.BeforePorts)
	stale := cache.NewStore(cache.MetaNamespaceKeyFunc)
	r.Must(stale.Add(must(r.Dynamic.Resource(kubevirt.VMIs).Namespace(r.Namespace).Get(r.ctx, r.vm.Name, metav1.GetOptions{}))(r)))
	release := r.vm.Hold(kubevirt.BeforeReport)
	m.Release()
	r.Must(m.Await(r.ctx, kubevirt.BeforeReport))

	client := r.Client("tokens", "migration-owner", "migration-compute", "migration-storage", "evidence-reader")
	host := client.Host()
	host.Caches = map[schema.GroupResource]belay.Cache{kubevirt.VMIs.GroupResource(): stale}
	p := r.processAs(client, host, migration.Options{}, allRoles...)
	must(p.Abort(r.ctx, keyOf(m), "late"))(r)
	r.stepUntil(p, m, "the wait for the source", blockedBy(migration.ReasonAwaitingSource))
	release()
	r.stepUntil(p, m, "the token to settle", done)
	r.awaitOutcome(m, cancellation.Migrated)
	r.expectTouched(kubevirt.VMIMs)
}

func TestOnCachesAMigrationIsDeletedAfterOneLiveReadOfItsVMI(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	must(r.process(migration.Options{}, migration.Owner).Abort(r.ctx, keyOf(m), "now"))(r)
	client := r.Client("tokens", "migration-compute", "evidence-reader")
	host := client.Host()
	host.Caches = map[schema.GroupResource]belay.Cache{}
	fill := func() {
		for _, resource := range []schema.GroupVersionResource{kubevirt.VMIs, kubevirt.VMIMs, standin.Pods, standin.Nodes} {
			store := cache.NewStore(cache.MetaNamespaceKeyFunc)
			for _, object := range must(r.Dynamic.Resource(resource).List(r.ctx, metav1.ListOptions{}))(r).Items {
				r.Must(store.Add(&object))
			}
			host.Caches[resource.GroupResource()] = store
		}
	}

	fill()
	r.setVolumesChange(corev1.ConditionTrue)
	must(r.processAs(client, host, migration.Options{}, migration.Compute).Step(r.ctx, keyOf(m)))(r)
	r.expectTouched()

	r.setVolumesChange(corev1.ConditionFalse)
	var requests []string
	var changed bool
	version := func() string {
		return must(r.Dynamic.Resource(kubevirt.VMIs).Namespace(r.Namespace).Get(r.ctx, r.vm.Name, metav1.GetOptions{}))(r).GetResourceVersion()
	}
	cached := version()
	client.Intercept(func(request *http.Request) error {
		if !strings.Contains(request.URL.Path, "/leases") && len(requests) < 2 {
			requests, changed = append(requests, request.Method+" "+path.Base(request.URL.Path)), version() != cached
		}
		return nil
	})
	fill()
	must(r.processAs(client, host, migration.Options{}, migration.Compute).Step(r.ctx, keyOf(m)))(r)
	// KubeVirt may write the VMI at any time, which rightly costs a live pass.
	if want := []string{"GET " + r.vm.Name, "DELETE " + m.Name}; !slices.Equal(requests, want) && !changed {
		t.Errorf("the first requests were %q, want %q", requests, want)
	}
}

// The guest switches between the snapshot and the write that it would justify.
func TestTheVMIIsReadAgainBeforeAWrite(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.BeforePorts)
	r.vm.Hold(kubevirt.BeforeReport)
	must(r.process(migration.Options{}, migration.Owner).Abort(r.ctx, keyOf(m), "now"))(r)

	p := r.process(migration.Options{}, migration.Compute)
	var raced atomic.Bool
	p.client.Intercept(func(request *http.Request) error {
		// The nodes are read after the VMI.
		if !strings.Contains(request.URL.Path, "/nodes/") || raced.Swap(true) {
			return nil
		}
		r.vm.Hold(kubevirt.Unattended) // The migration object stays as it was read.
		m.Release()
		r.Until("the ports", func() bool { return len(m.State().TargetPorts) > 0 })
		return nil
	})
	must(p.Step(r.ctx, keyOf(m)))(r)
	if !raced.Load() {
		t.Fatal("the step read no node")
	}
	r.expectTouched()
}
