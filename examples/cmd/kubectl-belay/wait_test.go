package main

import (
	"testing"
	"time"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
)

func TestWaitKeepsAnOutcomeWhoseTokenHasBeenCollected(t *testing.T) {
	s, out := offlineSession()
	fake := cancellationtest.New(t)
	s.tokens = fake.Manager
	collected := cancellation.Token{Subject: cancellation.Subject{Kind: "Job", Name: "first", UID: "first"}, Outcome: cancellation.Completed}
	last := fake.Open("last")
	if _, err := s.tokens.Settle(t.Context(), "last", cancellation.Completed, ""); err != nil {
		t.Fatal(err)
	}
	if err := s.awaitOutcomes(t.Context(), &follower{printer: &s.printer, timeout: time.Second}, []cancellation.Token{collected, last}); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}
