package policies_test

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// BenchmarkPolicies reports x-bare: the time of an update of an unmarked object on an API
// server with every policy, over that on one with none. The two take turns.
func BenchmarkPolicies(b *testing.B) {
	newCluster := func(policies ...policy.Policy) *testbed.Cell {
		bed, err := testbed.Start(b.Context(), apiServer)
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(bed.Stop)
		cell := enforcing(b, bed, testbed.CellOptions{Nodes: 1, Heartbeat: time.Hour}, policies...)
		createVMI(cell, cell.Nodes[0], "a")
		must(cell.Kube.CoreV1().Pods(cell.Namespace).Create(b.Context(), newLauncher(cell.Nodes[0], "a"), metav1.CreateOptions{}))(cell)
		return cell
	}
	cells := [2]*testbed.Cell{newCluster(), newCluster(policy.All...)}
	for _, kind := range []struct {
		name     string
		resource schema.GroupVersionResource
	}{{"VMI", kubevirt.VMIs}, {"Pod", standin.Pods}, {"Node", standin.Nodes}} {
		b.Run(kind.name, func(b *testing.B) {
			var updates [2]func() time.Duration
			for i, cell := range cells {
				namespace := cell.Namespace
				if kind.resource == standin.Nodes {
					namespace = corev1.NamespaceAll
				}
				api := cell.Dynamic.Resource(kind.resource).Namespace(namespace)
				object := must(api.Get(b.Context(), cell.Nodes[0], metav1.GetOptions{}))(cell)
				updates[i] = func() time.Duration {
					object.SetAnnotations(map[string]string{"heartbeat": fmt.Sprint(time.Now().UnixNano())})
					start := time.Now()
					object = must(api.Update(b.Context(), object, metav1.UpdateOptions{}))(cell)
					return time.Since(start)
				}
			}
			const rounds = 500
			var bare, enforced time.Duration
			for b.Loop() {
				for range rounds {
					bare += updates[0]()
					enforced += updates[1]() + updates[1]()
					bare += updates[0]()
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(bare.Microseconds())/float64(2*rounds*b.N), "bare-µs")
			b.ReportMetric(enforced.Seconds()/bare.Seconds(), "x-bare")
		})
	}
}

// BenchmarkGate reports what the gate adds to creating a migration, for which the API
// server looks at each of 1,000 other VMs' tokens.
func BenchmarkGate(b *testing.B) {
	bare, gated := enforcing(b, testbed.Shared(b), testbed.CellOptions{}), enforcing(b, testbed.Shared(b), testbed.CellOptions{}, policy.Gate)
	tokens := newManager(gated)
	for i := range 1000 {
		open(gated, tokens, migrationKind, gated.Namespace, fmt.Sprint("vm", i))
	}
	_ = awaitRefusal(gated, "earlier", func() error { return migrate(gated, "vm999") })
	var took [2]time.Duration
	for b.Loop() {
		for i, cell := range []*testbed.Cell{bare, gated} {
			start := time.Now()
			cell.Must(migrate(cell, "free"))
			took[i] += time.Since(start)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric((took[1]-took[0]).Seconds()*1000/float64(b.N), "added-ms")
	b.ReportMetric(took[1].Seconds()/took[0].Seconds(), "x-ungated")
}
