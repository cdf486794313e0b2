package migration

import (
	"testing"

	"github.com/belay-k8s/belay/internal/guest"
)

func TestALaterTargetOfTheSameSecondIsNotTakenForTheSource(t *testing.T) {
	sourceIs := func(name string) edit { return func(s *snapshot) { s.state().SourcePod = name } }
	for name, tc := range map[string]struct {
		edit  edit
		loses bool
	}{
		"it is the source":        {sourceIs("launcher-a"), true},
		"another is":              {sourceIs("gone"), false},
		"it has been handed over": {overwritten("b", "a"), false},
	} {
		s := queued(copying, arrived, objectGone, tc.edit)
		s.pods[0] = launcherOn("a", "later")
		if losing := s.guest().LosingPods(); (len(losing) > 0) != tc.loses {
			t.Errorf("%s, and %d pods lose", name, len(losing))
		}
	}
}

func TestATargetThatHasGoneWonIfTheGuestCameBackFromIt(t *testing.T) {
	for from, want := range map[string]guest.Place{"launcher-b": guest.OnTarget, "a-later-target": guest.OnSource} {
		s := queued(copying, objectGone, overwritten("b", "a"), targetGone)
		s.facts, s.vmi.Status.MigrationState.SourcePod = decodeFacts(s.facts.encode()), from
		if got := s.locate(); got != want {
			t.Errorf("back from %s: the place is %d, want %d", from, got, want)
		}
	}
}
