package evacuation

import (
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func TestEveryProcessNamesTheNextMigrationAlike(t *testing.T) {
	vmi := &kubevirt.VMI{}
	vmi.Namespace, vmi.Name, vmi.UID, vmi.Status.NodeName = vm1.Namespace, vm1.Name, "vmi-1", "node-1"
	name := func(attempt string) string { return stay(vmi.UID, "node-1") + "-" + attempt }
	for _, c := range []struct {
		what        string
		phase       kubevirt.Phase
		outcome     cancellation.Outcome
		next, ended string
	}{
		{what: "none yet", next: name("1")},
		{what: "it failed", phase: kubevirt.PhaseFailed, next: name("2"), ended: name("1")},
		{what: "only its token is left", outcome: cancellation.Aborted, next: name("2"), ended: name("1")},
		{what: "the VM left and came back", phase: kubevirt.PhaseSucceeded, next: name("2")},
		{what: "and only the token says so", outcome: cancellation.Migrated, next: name("2")},
	} {
		r := records{migrations: map[types.NamespacedName][]*kubevirt.Migration{}, tokens: map[types.NamespacedName][]cancellation.Token{}}
		if c.phase != "" {
			first := &kubevirt.Migration{}
			first.Name, first.Status.Phase = name("1"), c.phase
			r.migrations[vm1] = []*kubevirt.Migration{first}
		}
		if c.outcome != "" {
			r.tokens[vm1] = []cancellation.Token{{Subject: cancellation.Subject{Name: name("1")}, Outcome: c.outcome}}
		}
		if g := r.guest(vmi, ""); g.next != c.next || g.ended != c.ended {
			t.Errorf("%s: next %q and ended %q, want %q and %q", c.what, g.next, g.ended, c.next, c.ended)
		}
	}
}

func TestSerial(t *testing.T) {
	for uid, want := range map[types.UID]int{"n1-drain-7": 7, "n2-drain-7": 0, "7": 0, "": 0, "n1-drain-x": 0, "n1-drain-9223372036854775807": 0} {
		if got := serial(uid, "n1-drain-"); got != want {
			t.Errorf("serial(%q) = %d, want %d", uid, got, want)
		}
	}
}
