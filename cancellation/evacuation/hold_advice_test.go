package evacuation

import (
	"strings"
	"testing"
)

// Harvester 1.7 has KubeVirt 1.6.
func TestTheAdviceToHoldNamesHarvestersRelease(t *testing.T) {
	if got := decide(nodeWith(marked, cancelledAtNoon)).blockers; len(got) != 1 || !strings.Contains(got[0].Remedy, "KubeVirt 1.7 (Harvester 1.8)") {
		t.Errorf("got %#v", got)
	}
}
