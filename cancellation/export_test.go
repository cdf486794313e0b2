package cancellation

import (
	"os"
	"path/filepath"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// Golden reads a Lease from testdata/v1.
func Golden(t testing.TB, name string) *coordinationv1.Lease {
	t.Helper()
	var lease coordinationv1.Lease
	text, err := os.ReadFile(filepath.Join("testdata", "v1", name+".yaml"))
	if err == nil {
		err = yaml.UnmarshalStrict(text, &lease)
	}
	if err != nil {
		t.Fatal(err)
	}
	return &lease
}

// Exported returns the token as a user can see it.
func (t Token) Exported() Token {
	t.leaseUID, t.traceparent, t.attended = "", "", Token{}.attended
	return t
}
