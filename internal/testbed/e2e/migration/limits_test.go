package migration_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestOnlyAPersonAbortsAMigrationDuringAnUpgrade(t *testing.T) {
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	r.patch(standin.Nodes, "", r.source, `{"spec":{"taints":[{"key":"kubevirt.io/drain","value":"draining","effect":"NoSchedule"}]}}`)
	p := r.process(migration.Options{Timeout: time.Millisecond, Strict: true}, allRoles...)
	must(p.Step(r.ctx, keyOf(m)))(r)
	if token := r.token(m); token.State != cancellation.Active || !token.Deadline.IsZero() {
		t.Fatalf("the token is %s, with the deadline %v", token.State, token.Deadline)
	}

	// Another program's deadline cancels the token, by way of its parent.
	parent := cancellation.Subject{Kind: "Job", Name: "parent", UID: "parent"}
	must(r.tokens.Open(r.ctx, cancellation.Spec{Subject: parent, Timeout: time.Millisecond}))(r)
	must(r.tokens.Update(r.ctx, m.UID, cancellation.Change{Parent: parent.UID}))(r)
	r.stepUntil(p, m, "the migration to be spared", blockedBy(migration.ReasonSparedForUpgrade))
	r.expectTouched()

	must(r.process(migration.Options{}, migration.Owner).Abort(r.ctx, keyOf(m), "I mean it"))(r)
	r.stepUntil(p, m, "the migration to be deleted", func(belay.Progress) bool { return len(r.touched()) > 0 })
}

func TestAWorkloadUpdateHasNoDeadlineAndIsSaidToReturn(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	patch := []byte(`[{"op":"add","path":"/status/conditions/-","value":{"type":"HotMemoryChange","status":"True",` +
		`"lastProbeTime":"2026-03-01T12:00:00Z","lastTransitionTime":"2026-03-01T12:00:00Z"}}]`)
	must(r.As("virt-controller").Dynamic.Resource(kubevirt.VMIs).Namespace(r.Namespace).Patch(r.ctx, r.vm.Name, types.JSONPatchType, patch, metav1.PatchOptions{}))(r)
	m := must(r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{
		To: r.target, HoldAt: kubevirt.Transfer, Annotations: map[string]string{"kubevirt.io/workloadUpdateMigration": ""},
	}))(r)
	rehearsal := must(r.process(migration.Options{DryRun: true}, allRoles...).Abort(r.ctx, keyOf(m), ""))(r)
	if !blockedBy(migration.ReasonWorkloadUpdate)(rehearsal) {
		t.Errorf("a dry run gives %+v", rehearsal)
	}

	r.run(migration.Options{Timeout: time.Millisecond, Strict: true})
	r.cancel(m)
	if token := r.awaitAborted(m, cancellation.CauseRequested); !token.Deadline.IsZero() || !strings.Contains(token.Note, "will migrate the VM again") {
		t.Errorf("the deadline is %v, and the note %q", token.Deadline, token.Note)
	}
}

func TestADryRunShowsALapseAndADeadline(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	m := r.migrate(kubevirt.Transfer)
	must(r.process(shortWindow, migration.Owner).Step(r.ctx, keyOf(m)))(r)
	cancels := func(kind cancellation.CauseKind) func(belay.Progress) bool {
		return func(progress belay.Progress) bool {
			return slices.ContainsFunc(progress.Actions, func(a belay.Action) bool { return a.Verb == "cancel" && strings.HasPrefix(a.Detail, string(kind)) })
		}
	}
	r.stepUntil(r.process(migration.Options{DryRun: true, Timeout: time.Millisecond}, allRoles...), m, "the deadline", cancels(cancellation.CauseDeadline))

	r.Machine(r.source).CutOff()
	r.MarkUnknown(r.source)
	r.stepUntil(r.process(migration.Options{DryRun: true}, allRoles...), m, "the lapse", cancels(cancellation.CauseLapsed))
	if token := r.token(m); token.State != cancellation.Active {
		t.Errorf("the token is %s", token.State)
	}
	r.expectTouched()
}
