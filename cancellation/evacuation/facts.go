package evacuation

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
)

// The names of a drain token's facts. They are part of its stored format.
const (
	// factRequested holds who called Start.
	factRequested = "requested-by"
	// factWanted lists the VMs on the node that were asked to leave, and factTried
	// those that have had their migration. A token has room for few facts, and a
	// node for many VMs.
	factWanted = "wanted"
	factTried  = "tried"
)

// factSpared is set by AbortVM. It has a fact to itself, since a step that read
// the token a moment earlier would write a list back without it.
func factSpared(g *guest) string { return "spared-" + g.id() }

// id is short enough for both lists to hold a thousand.
func (g *guest) id() string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(g.uid))) }

func (s *snapshot) listed(fact string, g *guest) bool {
	return strings.Contains(s.drain.Facts[fact], g.id())
}

// wanted reports whether the drain is, or once was, for the VM.
func (s *snapshot) wanted(g *guest) bool {
	return s.listed(factWanted, g) || s.drain.Facts[factRequested] != "" || len(s.triggers(g)) > 0 || s.tried(g)
}

// tried reports whether the VM has had its one migration of this drain, or is
// spared it. The list is for one that left no other trace.
func (s *snapshot) tried(g *guest) bool {
	if s.drain.State == "" {
		return false
	}
	return len(s.evacuations(g)) > 0 || slices.Contains(g.drains, s.drain.Subject.UID) || s.listed(factTried, g) || s.drain.Facts[factSpared(g)] != ""
}

// facts returns both lists as they should now read, given the VMs that have just
// been made a migration.
func (s *snapshot) facts(made []*guest) map[string]string {
	var wanted, tried []string
	for _, g := range s.guests {
		if s.wanted(g) {
			wanted = append(wanted, g.id())
		}
		if s.tried(g) || slices.Contains(made, g) {
			tried = append(tried, g.id())
		}
	}
	return map[string]string{factWanted: strings.Join(wanted, ","), factTried: strings.Join(tried, ",")}
}
