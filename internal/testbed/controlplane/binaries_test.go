package controlplane_test

import (
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed/controlplane"
)

func TestBadEnvironmentIsNamed(t *testing.T) {
	for _, tc := range []struct{ bin, source, version, want string }{
		{bin: t.TempDir(), want: "BELAY_TESTBED_BIN"},
		{source: "apt", want: `BELAY_TESTBED_SOURCE is "apt"`},
		{source: "build", version: "v1.29.4", want: "BELAY_TESTBED_K8S is 1.29.4"},
	} {
		t.Setenv("BELAY_TESTBED_BIN", tc.bin)
		t.Setenv("BELAY_TESTBED_SOURCE", tc.source)
		t.Setenv("BELAY_TESTBED_K8S", tc.version)
		if _, err := controlplane.Binaries(t.Context()); err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%+v: got %v", tc, err)
		}
	}
}
