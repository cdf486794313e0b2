package cancellation_test

import (
	"context"
	"encoding/json"
	"reflect"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/annotations"
)

var (
	migration = cancellation.Subject{
		APIVersion: "kubevirt.io/v1", Kind: "VirtualMachineInstanceMigration",
		Namespace: "default", Name: "web-migration", UID: "6f1c2a9e-5b7d-4c3a-9e8f-0a1b2c3d4e5f",
	}
	compute, storage = cancellation.Participant{Name: "compute", Stage: 1}, cancellation.Participant{Name: "storage", Stage: 2}
	fencingRequired  = []belay.Blocker{{
		Reason: belay.ReasonFencingRequired, Object: belay.Ref{Kind: "Node", Name: "node-2"}, Message: "It does not answer.", Remedy: "Fence it.",
	}}
)

const drainUID = "0d9e8f7a-1b2c-4d3e-8f4a-5b6c7d8e9f00"

// content is the Lease without what the server adds.
func content(l *coordinationv1.Lease) string {
	return string(must(json.MarshalIndent([]any{l.Namespace, l.Name, l.Labels, l.Annotations, append([]string{}, l.Finalizers...), l.Spec}, "", " ")))
}

func TestWritesVersion1(t *testing.T) {
	ctx := trace.ContextWithSpanContext(context.Background(), trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: trace.TraceID{1}, SpanID: trace.SpanID{2}, TraceFlags: trace.FlagsSampled,
	}))
	for _, verdict := range []string{"committed", "cancelled"} {
		fake := cancellationtest.New(t)
		m := fake.NewManager(belay.Host{Name: "harvester"}, cancellation.Options{})
		want := func(name string) {
			t.Helper()
			golden := cancellation.Golden(t, name)
			if got := content(must(fake.Leases.Get(ctx, golden.Name, metav1.GetOptions{}))); got != content(golden) {
				t.Errorf("%s: wrote %s\nwant %s", name, got, content(golden))
			}
		}
		must(m.Open(ctx, cancellation.Spec{
			Subject: migration, Timeout: 3 * time.Hour, HealthTested: true, Parent: drainUID,
			Labels:       map[string]string{"harvesterhci.io/migration-uid": string(migration.UID)},
			Facts:        map[string]string{"source": "node-1"},
			Participants: []cancellation.Participant{compute, storage},
		}))
		fake.Advance(time.Minute)
		must(m.Renew(ctx, migration.UID))
		want("active")
		fake.Advance(time.Minute)
		if verdict == "committed" {
			must(m.Commit(ctx, migration.UID, "post-copy"))
			want("committed")
			continue
		}
		must(m.Cancel(ctx, migration.UID, cancellation.CauseRequested, "maintenance"))
		fake.Advance(2 * time.Hour)
		must(m.Update(ctx, migration.UID, cancellation.Change{Report: &cancellation.Report{Participant: compute, Stopped: true}}))
		must(m.Update(ctx, migration.UID, cancellation.Change{Report: &cancellation.Report{Participant: storage, Blockers: fencingRequired}}))
		want("cancelled")
		fake.Advance(time.Minute)
		must(m.Settle(ctx, migration.UID, cancellation.Aborted, "The guest is on node-1."))
		want("settled")
	}
}

func TestReadsVersion1(t *testing.T) {
	at := func(d time.Duration) time.Time { return time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC).Add(d) }
	lease := func(uid string) belay.Ref {
		return belay.Ref{Kind: "Lease", Namespace: "harvester-system", Name: "harvester-cancellation-" + uid}
	}
	active := cancellation.Token{
		Subject: migration, Lease: lease(string(migration.UID)), State: cancellation.Active,
		Window: 300 * time.Second, Opened: at(0), Renewed: at(time.Minute), Deadline: at(3 * time.Hour), HealthTested: true, Parent: drainUID,
		Participants: []cancellation.Report{{Participant: compute}, {Participant: storage}},
		Facts:        map[string]string{"source": "node-1"},
	}
	committed := active
	committed.State, committed.Commit = cancellation.Committed, cancellation.Commit{Reason: "post-copy", By: "harvester", At: at(2 * time.Minute)}

	cancelled := active
	cancelled.State, cancelled.Renewed = cancellation.Cancelled, at(-181*time.Second)
	cancelled.Cause = cancellation.Cause{Kind: cancellation.CauseRequested, Reason: "maintenance", By: "harvester", At: at(2 * time.Minute)}
	cancelled.Participants = []cancellation.Report{{Participant: compute, Stopped: true}, {Participant: storage, Blockers: fencingRequired}}
	cancelled.Blockers = fencingRequired

	settled := cancelled
	settled.Participants, settled.Blockers = []cancellation.Report{{Participant: compute, Stopped: true}, {Participant: storage}}, nil
	settled.Outcome, settled.Note, settled.SettledAt = cancellation.Aborted, "The guest is on node-1.", at(123*time.Minute)

	minimal := cancellation.Token{
		Subject: cancellation.Subject{Kind: "Job", Name: "nightly", UID: "nightly"}, Lease: lease("nightly"),
		State: cancellation.Active, Window: 300 * time.Second, Opened: at(0), Renewed: at(0), Released: true,
	}
	for name, want := range map[string]cancellation.Token{
		"active": active, "committed": committed, "cancelled": cancelled, "settled": settled, "minimal": minimal,
	} {
		fake := cancellationtest.New(t)
		must(fake.Leases.Create(context.Background(), cancellation.Golden(t, name), metav1.CreateOptions{}))
		got := must(fake.Manager.Get(context.Background(), want.Subject.UID))
		if !reflect.DeepEqual(got.Exported(), want) {
			t.Errorf("%s: read %+v\nwant %+v", name, got, want)
		}
		if traced := trace.SpanContextFromContext(got.Trace(context.Background())).TraceID() == (trace.TraceID{1}); traced != (want.State == cancellation.Cancelled) {
			t.Errorf("%s: in the cancel's trace: %t", name, traced)
		}
	}
}

// Other programs match on these words.
func TestWordsOfVersion1(t *testing.T) {
	for word, constant := range map[string]any{
		"Requested": cancellation.CauseRequested, "AbortAnnotation": cancellation.CauseAnnotation, "SubjectDeleted": cancellation.CauseSubjectDeleted,
		"Backdated": "Backdated", "LeaseDeleted": "LeaseDeleted", "Lapsed": cancellation.CauseLapsed,
		"DeadlineExceeded": cancellation.CauseDeadline, "ParentCancelled": cancellation.CauseParent, "OperationFailed": cancellation.CauseFailed,
		"Completed": cancellation.Completed, "Migrated": cancellation.Migrated, "Lost": cancellation.Lost,
		"cancellation.harvesterhci.io/abort":                 cancellation.AnnotationAbort,
		"cancellation.harvesterhci.io/abort-timeout-seconds": annotations.AbortTimeout,
	} {
		if got := reflect.ValueOf(constant).String(); got != word {
			t.Errorf("%q has become %q", word, got)
		}
	}
}
