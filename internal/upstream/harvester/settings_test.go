package harvester

import (
	"math"
	"strings"
	"testing"
	"time"
)

func TestParseForceResetPolicy(t *testing.T) {
	for text, want := range map[string]ForceResetPolicy{
		`{"enable":true,"period":300}`:                         {true, 300 * time.Second},
		`{"enable":true,"period":15,"vmMigrationTimeout":180}`: {true, 195 * time.Second},
		`{"enable":true,"period":9223372036854775807}`:         {true, math.MaxInt32 * time.Second},
		`{"enable":false,"period":-1}`:                         {},
	} {
		if got, err := parseForceResetPolicy(&Setting{Value: text}); err != nil || *got != want {
			t.Errorf("%s: got %+v, %v", text, got, err)
		}
	}
	for text, want := range map[string]string{
		`300`:                           "not JSON like",
		`{"enable":true,"period":"5m"}`: "period",
		`{"enable":true,"period":-1}`:   "negative",
	} {
		if _, err := parseForceResetPolicy(&Setting{Value: text}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", text, err, want)
		}
	}
}
