package main

import (
	"io"
	"strings"
	"testing"
	"time"

	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
)

// offlineSession has no cluster, and prints to the builder.
func offlineSession() (*session, *strings.Builder) {
	out := &strings.Builder{}
	return newSession(genericiooptions.IOStreams{Out: out, ErrOut: io.Discard}), out
}

func TestEachOutcomeHasItsExitCodesAndWords(t *testing.T) {
	for outcome, want := range map[cancellation.Outcome]struct {
		abort, wait exitCode
		ending      string
	}{
		cancellation.Aborted:  {exitOK, exitRefused, "Aborted"},
		cancellation.Migrated: {exitRefused, exitOK, "Migrated, since the abort came too late"},
		cancellation.Lost:     {exitLost, exitLost, "Lost"},
		"Superseded":          {exitRefused, exitRefused, "Superseded"},
	} {
		s, out := offlineSession()
		fake := cancellationtest.New(t)
		s.tokens = fake.Manager
		fake.Open("move")
		fake.Cancel("move", "wrong node")
		token, err := s.tokens.Settle(t.Context(), "move", outcome, "")
		if err != nil {
			t.Fatal(err)
		}
		tokens := []cancellation.Token{token}

		err = (&aborter{session: s, aborted: tokens}).report()
		if codeOf(err) != want.abort || !strings.HasSuffix(out.String(), "/move: "+want.ending+"\n") {
			t.Errorf("%s: abort exits with %d, want %d, and prints %q", outcome, codeOf(err), want.abort, out)
		}
		err = s.awaitOutcomes(t.Context(), &follower{printer: &s.printer, timeout: time.Second}, tokens)
		if codeOf(err) != want.wait || !strings.HasSuffix(out.String(), ", outcome "+string(outcome)+"\n") {
			t.Errorf("%s: wait exits with %d, want %d, and prints %q", outcome, codeOf(err), want.wait, out)
		}
	}
}
