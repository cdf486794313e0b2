package testbed_test

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

func TestAPIServerRestartKeepsData(t *testing.T) {
	t.Parallel()
	bed, err := testbed.Start(t.Context(), testbed.Options{APIServerOnly: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(bed.Stop)
	cell := bed.NewCell(t, testbed.CellOptions{})
	get := func() error {
		_, err := cell.Kube.CoreV1().Namespaces().Get(t.Context(), cell.Namespace, metav1.GetOptions{})
		return err
	}
	bed.StopAPIServer()
	if get() == nil {
		t.Fatal("the API server still answers")
	}
	cell.Must(bed.StartAPIServer(t.Context()))
	cell.Must(get())
}
