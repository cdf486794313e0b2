package migration_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// shortWindow is the least that leaves a loaded machine time to prepare a target.
// Tests that use it start belay once the transfer runs.
var shortWindow = migration.Options{NodeDownTimeout: 2 * time.Second}

func TestEachWayToCancel(t *testing.T) {
	t.Parallel()
	for cause, cancel := range map[cancellation.CauseKind]func(*rig, *kubevirt.Migration){
		cancellation.CauseRequested: (*rig).cancel,
		cancellation.CauseAnnotation: func(r *rig, m *kubevirt.Migration) {
			r.annotate(kubevirt.VMIMs, m.Namespace, m.Name, cancellation.AnnotationAbort, "wrong node")
		},
		cancellation.CauseSubjectDeleted: func(r *rig, m *kubevirt.Migration) { r.Must(m.Delete(r.ctx)) },
		cancellation.CauseDeadline: func(r *rig, m *kubevirt.Migration) {
			r.annotate(kubevirt.VMIs, m.Namespace, r.vm.Name, annotations.AbortTimeout, "1")
		},
	} {
		t.Run(string(cause), func(t *testing.T) {
			r := newRig(t)
			r.runApart(migration.Options{})
			m := r.migrate(kubevirt.Transfer)
			r.token(m)
			cancel(r, m)
			r.awaitAborted(m, cause)
		})
	}
}

func TestDeletingTheLeaseCancels(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	r.run(migration.Options{})
	m := r.migrate(kubevirt.Transfer)
	lease := r.token(m).Lease
	r.Must(r.Kube.CoordinationV1().Leases(lease.Namespace).Delete(r.ctx, lease.Name, metav1.DeleteOptions{}))

	// The Lease goes with the write that settles it.
	r.AwaitGone(standin.Leases, lease.Namespace, lease.Name)
	r.Must(r.servedOnlyOn(r.source))
	r.Until("the write that settles", func() bool {
		for _, w := range r.Writes() {
			if body := string(w.Body); w.OK() && strings.Contains(body, `outcome":"Aborted"`) && strings.Contains(body, string("LeaseDeleted")) {
				return true
			}
		}
		return false
	})
}

func TestAStuckTargetLapses(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	m := r.migrate(kubevirt.BeforePorts)
	r.run(shortWindow)
	r.awaitBlocker(m, migration.ReasonAwaitingTarget)
	r.kv.Skip(281 * time.Second)
	if token := r.awaitAborted(m, cancellation.CauseLapsed); !strings.Contains(token.Cause.Reason, "not prepared within one window") {
		t.Errorf("the reason is %q", token.Cause.Reason)
	}
}

func TestALostNodeLapses(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	r.run(shortWindow)
	r.token(m)
	r.Machine(r.source).CutOff()
	r.MarkUnknown(r.source)
	r.awaitBlocker(m, migration.ReasonSourceSilent)
	r.Machine(r.source).Reconnect()
	if token := r.awaitAborted(m, cancellation.CauseLapsed); !strings.Contains(token.Cause.Reason, r.source+" is not Ready") {
		t.Errorf("the reason is %q", token.Cause.Reason)
	}
}

func (r *rig) awaitWindows(m *kubevirt.Migration, windows int) cancellation.Token {
	r.t.Helper()
	return r.awaitToken(m, fmt.Sprintf("is renewed past %d windows", windows), func(token cancellation.Token) bool {
		return token.State == cancellation.Active && token.Renewed.Sub(token.Opened) > time.Duration(windows)*token.Window
	})
}

func TestBackdateCancelsAnOldToken(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	r.run(shortWindow)
	token := r.awaitWindows(m, 3)
	backdated := time.Now().Add(-token.Window).UTC().Format(metav1.RFC3339Micro)
	r.patch(standin.Leases, token.Lease.Namespace, token.Lease.Name, fmt.Sprintf(`{"spec":{"acquireTime":%q}}`, backdated))
	r.awaitAborted(m, "Backdated")
}

func TestAHealthyMigrationOutlastsItsWindowAndItsOwner(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	owner := r.runApart(shortWindow)
	r.awaitWindows(m, 2)

	owner.stop()
	r.awaitToken(m, "has gone two windows unrenewed", func(token cancellation.Token) bool {
		return token.State == cancellation.Active && must(r.tokens.Now(r.ctx))(r).Sub(token.Renewed) > 2*token.Window
	})
	r.start(r.process(shortWindow, migration.Owner))
	r.awaitWindows(m, 4)

	m.Release()
	if token := r.awaitOutcome(m, cancellation.Migrated); token.State != cancellation.Committed {
		t.Errorf("the token is %s: %v", token.State, token.Cause)
	}
	r.expectTouched()
}

func TestHardDeadlines(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for name, tc := range map[string]struct {
		opts       migration.Options
		annotation string
	}{
		"strict":           {opts: migration.Options{Strict: true, NodeDownTimeout: 2 * time.Second}},
		"the caller's":     {opts: migration.Options{Timeout: 2 * time.Second}},
		"annotation on VM": {opts: migration.Options{Timeout: time.Hour}, annotation: "2"},
	} {
		t.Run(name, func(t *testing.T) {
			longUnless(t, tc.opts.Strict)
			r := newRig(t)
			if tc.annotation != "" {
				r.annotate(kubevirt.VMs, r.Namespace, r.vm.Name, annotations.AbortTimeout, tc.annotation)
			}
			m := r.migrate(kubevirt.Transfer)
			r.run(tc.opts)
			token := r.awaitAborted(m, cancellation.CauseDeadline)
			if token.Deadline.Sub(token.Opened) != 2*time.Second || token.Cause.At.Before(token.Deadline) {
				t.Errorf("opened %v, deadline %v, cancelled %v", token.Opened, token.Deadline, token.Cause.At)
			}
		})
	}
}

func TestKubectlListsTheToken(t *testing.T) {
	r := newRig(t)
	r.run(migration.Options{})
	m := r.migrate(kubevirt.Queued)
	token := r.token(m)
	got := must(r.Kubectl("-n", r.TokenNamespace, "get", "leases", "-l", "harvesterhci.io/migration-uid", "-o",
		"jsonpath={range .items[*]}{.metadata.name} {.spec.holderIdentity} {.spec.leaseDurationSeconds}{end}"))(r)
	if want := fmt.Sprintf("harvester-cancellation-%s %s 300", m.UID, m.Name); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if want := "150 s × 2 GB"; !strings.Contains(token.Facts["window"], want) {
		t.Errorf("the window's source is %q, want %q in it", token.Facts["window"], want)
	}
}

func TestAJoinedContextEndsAndIsWaitedFor(t *testing.T) {
	r := newRig(t)
	owner := r.run(migration.Options{})
	m := r.migrate(kubevirt.Transfer)
	r.token(m)
	ctx := must(owner.tokens.Join(r.ctx, m.UID, cancellation.Participant{Name: "quota"}))(r)
	defer ctx.Leave()

	r.cancel(m)
	<-ctx.Done()
	var cause cancellation.Cause
	if !errors.As(context.Cause(ctx), &cause) || cause.Reason != "changed my mind" {
		t.Fatalf("the context ended with %v", context.Cause(ctx))
	}
	r.Must(r.lh.AwaitRolledBack(r.ctx, r.disks[0].Handle, r.source))
	r.awaitBlocker(m, cancellation.ReasonParticipantLate)
	r.Must(ctx.ReportStopped(r.ctx))
	r.awaitAborted(m, cancellation.CauseRequested)
}

func TestAbortNeedsNoRunningController(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)

	dry := must(r.process(migration.Options{DryRun: true}, allRoles...).Abort(r.ctx, keyOf(m), "what if"))(r)
	if plan := fmt.Sprint(dry.Actions); !strings.Contains(plan, "delete VirtualMachineInstanceMigration") || len(r.Writes()) > 0 {
		t.Fatalf("a dry run planned %s and wrote %v", plan, r.Writes())
	}

	p := r.process(migration.Options{}, allRoles...)
	must(p.Abort(r.ctx, keyOf(m), "理由\nwith a newline"))(r)
	r.stepUntil(p, m, "the abort to finish", done)
	if token := r.awaitAborted(m, cancellation.CauseRequested); token.Cause.Reason != "理由\nwith a newline" {
		t.Errorf("the reason is %q", token.Cause.Reason)
	}
	if progress, err := p.Abort(r.ctx, keyOf(m), "again"); err != nil || !progress.Done {
		t.Errorf("a second abort gave %+v, %v", progress, err)
	}
	missing := keyOf(m)
	missing.Name = "misspelt"
	if _, err := p.Abort(r.ctx, missing, ""); !errors.Is(err, cancellation.ErrNothingToAbort) || !strings.Contains(err.Error(), "misspelt") {
		t.Errorf("aborting no migration gave %v", err)
	}
}

// A migration is made between a step's read of it and its list of what deleted ones left.
func TestANewMigrationIsNotTakenForADeletedOne(t *testing.T) {
	r := newRig(t)
	p := r.process(migration.Options{}, allRoles...)
	var m *kubevirt.Migration
	p.client.Intercept(func(request *http.Request) error {
		if m == nil && strings.HasSuffix(request.URL.Path, "/pods") {
			m = must(r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{Name: "again", To: r.target, HoldAt: kubevirt.Transfer}))(r)
		}
		return nil
	})
	must(p.Step(r.ctx, types.NamespacedName{Namespace: r.Namespace, Name: "again"}))(r)
	if token := r.token(m); token.State != cancellation.Active {
		t.Errorf("its token is %s: %v", token.State, token.Cause)
	}
}
