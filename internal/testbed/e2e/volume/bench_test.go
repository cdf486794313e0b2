package volume_test

import (
	"fmt"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// BenchmarkInspect reports on a whole cluster, and works out every blocker. Each
// attachment has a pod, a claim, a PersistentVolume and four of Longhorn's objects,
// on a real API server with no controller: none gets a status, so each is blocked.
//
// x-linear is the time per attachment at the large size over that at the small.
func BenchmarkInspect(b *testing.B) {
	const small, large, nodes = 500, 5000, 50
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	plane, err := controlplane.Start(b.Context())
	must(err)
	b.Cleanup(plane.Stop)
	admin := dynamic.NewForConfigOrDie(plane.Config())
	_, err = crds.Install(b.Context(), admin, "longhorn")
	must(err)
	var cluster vt.Cluster
	for i := range nodes {
		cluster.Nodes = append(cluster.Nodes, vt.Node{Name: fmt.Sprint("node-", i)})
	}
	must(store(b, admin, vt.Object("v1", "Namespace", "", vt.Longhorn, vt.Fields{})))
	must(store(b, admin, cluster.Objects()...))

	var requests atomic.Int64
	config := plane.Config()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return standin.RoundTripper(func(r *http.Request) (*http.Response, error) {
			requests.Add(1)
			return next.RoundTrip(r)
		})
	})
	host := belay.Host{Client: dynamic.NewForConfigOrDie(config)}
	backend, err := longhorn.New(host, longhorn.Options{})
	must(err)
	inspector, err := volume.NewInspector(host, volume.InspectOptions{Backends: []volume.Backend{backend}})
	must(err)

	var stored int
	var baseline time.Duration
	for _, size := range []int{small, large} {
		var more vt.Cluster
		for ; stored < size; stored++ {
			more.Disks = append(more.Disks, vt.Attached(fmt.Sprint("disk-", stored), vt.Using(cluster.Nodes[stored%nodes].Name)))
		}
		must(store(b, admin, more.Objects()...))
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			inspect(b, inspector, size) // Lets the API server's caches catch up.
			requests.Store(0)
			for b.Loop() {
				inspect(b, inspector, size)
			}
			each := b.Elapsed() / time.Duration(b.N*size)
			b.ReportMetric(float64(each.Microseconds()), "µs/attachment")
			b.ReportMetric(float64(requests.Load())/float64(b.N), "requests/op")
			if size == small {
				baseline = each
			} else if baseline > 0 {
				b.ReportMetric(float64(each)/float64(baseline), "x-linear")
			}
		})
	}
}

func inspect(b *testing.B, inspector *volume.Inspector, size int) {
	reports, err := inspector.All(b.Context())
	if err != nil || len(reports) != size {
		b.Fatalf("%d reports of %d: %v", len(reports), size, err)
	}
	for _, report := range reports {
		if len(report.Attachments) != 1 || report.Backend == nil || len(report.Blockers()) == 0 {
			b.Fatalf("an incomplete report: %+v", report)
		}
	}
}

func store(b *testing.B, client dynamic.Interface, objects ...*unstructured.Unstructured) error {
	var group errgroup.Group
	group.SetLimit(32)
	for _, obj := range objects {
		group.Go(func() error {
			obj.SetResourceVersion("")
			resource, _ := meta.UnsafeGuessKindToResource(obj.GroupVersionKind())
			_, err := client.Resource(resource).Namespace(obj.GetNamespace()).Create(b.Context(), obj, metav1.CreateOptions{})
			return err
		})
	}
	return group.Wait()
}
