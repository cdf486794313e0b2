package explain_test

import (
	"strings"
	"testing"
)

// KubeVirt passes over an evicted VMI only once its transfer has a start.
func TestAnOpenStateIsSaidToStopEvictionsOnlyIfItDoes(t *testing.T) {
	for _, started := range []bool{false, true} {
		s := newScene()
		if s.migration = nil; started {
			s.state["startTimestamp"] = "2030-01-01T00:00:00Z"
		}
		if text := must(s.explainer().VM(ctx, key("vm1"))).String(); !strings.Contains(text, "MigrationStateOpen") || strings.Contains(text, "no evacuation") != started {
			t.Errorf("started %t:\n%s", started, text)
		}
	}
}
