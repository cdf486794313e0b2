package cancellation_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/kube"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

type participant func(ctx context.Context, tokens *cancellation.Manager, work, undo func(context.Context) error) error

// stepAfter has a participant's work succeed, commits, and steps a plan of a later stage
// that has nothing left to wait for.
func stepAfter(t *testing.T, earlier participant) (belay.Progress, cancellation.Token) {
	tokens, ctx := cancellationtest.New(t).Manager, context.Background()
	must(tokens.Open(ctx, cancellation.Spec{Subject: job}))
	if err := earlier(ctx, tokens, func(context.Context) error { return nil }, nil); err != nil {
		t.Fatal(err)
	}
	must(tokens.Commit(ctx, job.UID, ""))

	gone := finalizer.ObjectOf(kube.Pods.GVR, "Pod", &metav1.ObjectMeta{Namespace: vt.Namespace, Name: "gone", UID: "gone"})
	plan := must(finalizer.NewPlan(finalizer.Stage{Name: "pod", Await: []finalizer.Object{gone}}))
	editor := must(finalizer.NewEditor(vt.Cluster{}.Client().Host(), finalizer.Options{}))
	progress := must(editor.StepBound(ctx, plan, finalizer.Binding{Tokens: tokens, Subject: job.UID, Participant: cancellation.Participant{Name: "plan", Stage: 2}}))
	return progress, must(tokens.Get(ctx, job.UID))
}

func TestTheManualsParticipantHoldsUpNobodyWhenItsWorkSucceeds(t *testing.T) {
	if progress, _ := stepAfter(t, participate); !progress.Done {
		t.Errorf("the next stage waits: %v", progress.Blockers)
	}
}

// Leave cannot tell work that is finished from work that was interrupted, so one who
// leaves without a report is still awaited.
func TestAParticipantThatLeavesWithoutAReportIsNamedOnTheToken(t *testing.T) {
	_, token := stepAfter(t, func(ctx context.Context, tokens *cancellation.Manager, work, undo func(context.Context) error) error {
		joined, err := tokens.Join(ctx, job.UID, cancellation.Participant{Name: "uploader", Stage: 1})
		if err != nil {
			return err
		}
		defer joined.Leave()
		err = work(joined)

		var cause cancellation.Cause
		if !errors.As(context.Cause(joined), &cause) || cause.Local {
			return err // No cancel was recorded, so undo nothing.
		}
		cleanup, done := joined.Cleanup(time.Minute)
		defer done()
		if err := joined.WaitForTurn(cleanup); err != nil {
			return err // It names who is late.
		}
		if err := undo(cleanup); err != nil {
			return err
		}
		return joined.ReportStopped(cleanup)
	})
	if !slices.ContainsFunc(token.Blockers, func(b belay.Blocker) bool { return b.Reason == cancellation.ReasonParticipantLate }) {
		t.Errorf("the token's blockers are %v", token.Blockers)
	}
}
