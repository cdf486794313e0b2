package cancellation_test

import (
	"context"
	"testing"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/kube"
)

func TestCachedReadsLeadToNothingFinal(t *testing.T) {
	m, live := cancellationtest.New(t).Manager, context.Background()
	if _, err := m.Open(live, cancellation.Spec{Subject: cancellation.Subject{Kind: "Job", Name: "export", UID: "u"}}); err != nil {
		t.Fatal(err)
	}
	ctx, stopped := kube.WithSource(live, nil), &cancellation.Report{Participant: cancellation.Participant{Name: "worker"}, Stopped: true}
	for name, write := range map[string]func() (cancellation.Token, error){
		"a cancel":   func() (cancellation.Token, error) { return m.Cancel(ctx, "u", cancellation.CauseRequested, "") },
		"a lapse":    func() (cancellation.Token, error) { return m.Lapse(ctx, "u", "") },
		"a commit":   func() (cancellation.Token, error) { return m.Commit(ctx, "u", "") },
		"an outcome": func() (cancellation.Token, error) { return m.Settle(ctx, "u", cancellation.Completed, "") },
		"a stop":     func() (cancellation.Token, error) { return m.Update(ctx, "u", cancellation.Change{Report: stopped}) },
		"a parent":   func() (cancellation.Token, error) { return m.Update(ctx, "u", cancellation.Change{Parent: "p"}) },
	} {
		if token, err := write(); err == nil {
			t.Errorf("%s was written: %+v", name, token)
		}
	}
	if token, err := m.Renew(ctx, "u"); err != nil || token.State != cancellation.Active {
		t.Errorf("a renewal gave %+v, %v", token, err)
	}
}
