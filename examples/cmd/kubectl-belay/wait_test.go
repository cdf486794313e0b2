package main

import (
	"strings"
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

func TestNoCommandWaitsForATokenThatHasGone(t *testing.T) {
	s, _ := offlineSession()
	s.tokens = cancellationtest.New(t).Manager
	tokens := []cancellation.Token{{Subject: cancellation.Subject{Kind: "Job", Name: "deleted", UID: "deleted"}}}
	named := func(err error) bool {
		return codeOf(err) == exitBlocked && strings.Contains(err.Error(), "deleted before its outcome was read")
	}

	if err := s.awaitOutcomes(t.Context(), &follower{printer: &s.printer, timeout: time.Second}, tokens); !named(err) || strings.Contains(err.Error(), "timeout") {
		t.Errorf("wait: %v", err)
	}
	a := &aborter{session: s, aborted: tokens, onlyWatch: true}
	if progress, err := a.step(t.Context()); !progress.Done || err != nil || !named(a.gone) {
		t.Errorf("abort: %+v, %v, and it reports %v", progress, err, a.gone)
	}
}
