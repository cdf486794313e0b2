// Package bench_test measures tokens beside the least that Kubernetes needs for the
// same job. It uses a bare control plane: a testbed's own watches would weigh on it.
package bench_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// concurrency is how many requests are in flight where there are many to make.
const concurrency = 16

var (
	plane      *controlplane.Plane
	startPlane = sync.OnceValue(func() (err error) {
		plane, err = controlplane.Start(context.Background())
		return err
	})
	serial atomic.Int64
)

func TestMain(m *testing.M) {
	testbed.Silence()
	m.Run()
	if plane != nil {
		plane.Stop()
	}
}

// bench is a namespace, and a kind of client that belay and its baseline both use.
type bench struct {
	*testing.B
	namespace string
	typed     bool
}

func newBench(b *testing.B, typed bool) bench {
	x := bench{B: b, namespace: fmt.Sprint("bench-", serial.Add(1)), typed: typed}
	x.must(startPlane())
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: x.namespace}}
	_, err := kubernetes.NewForConfigOrDie(plane.Config()).CoreV1().Namespaces().Create(b.Context(), namespace, metav1.CreateOptions{})
	x.must(err)
	return x
}

func withEachClient(b *testing.B, run func(bench)) {
	b.Run("dynamic", func(b *testing.B) { run(newBench(b, false)) })
	b.Run("typed", func(b *testing.B) { run(newBench(b, true)) })
}

func (x bench) must(err error) {
	x.Helper()
	if err != nil {
		x.Fatal(err)
	}
}

// traffic counts a client's requests. Dry runs, which read the clock, are neither.
type traffic struct{ watches, reads atomic.Int64 }

// config has a connection of its own, and no rate limit.
func (x bench) config(count *traffic) *rest.Config {
	config := plane.Config()
	config.Proxy = http.ProxyURL(nil) // client-go shares no transport that has a proxy function.
	if x.typed {
		config.ContentType = runtime.ContentTypeProtobuf
	}
	if count != nil {
		config.Wrap(func(next http.RoundTripper) http.RoundTripper {
			return standin.RoundTripper(func(r *http.Request) (*http.Response, error) {
				if r.URL.Query().Has("watch") {
					count.watches.Add(1)
				} else if r.Method == http.MethodGet {
					count.reads.Add(1)
				}
				return next.RoundTrip(r)
			})
		})
	}
	return config
}

func (x bench) manager(count *traffic) *cancellation.Manager {
	config, opts := x.config(count), cancellation.Options{Namespace: x.namespace, WatchTimeout: time.Hour}
	if x.typed {
		opts.Leases = kubernetes.NewForConfigOrDie(config).CoordinationV1().Leases(x.namespace)
	}
	m, err := cancellation.NewManager(belay.Host{Client: dynamic.NewForConfigOrDie(config)}, opts)
	x.must(err)
	return m
}

func (x bench) running(count *traffic) *cancellation.Manager {
	m, stopped := x.manager(count), make(chan error)
	go func() { stopped <- m.Run(x.Context()) }()
	x.Cleanup(func() { x.must(<-stopped) })
	x.must(m.WaitForSync(x.Context()))
	return m
}

// newSpec is shaped like a migration's.
func newSpec() cancellation.Spec {
	n := serial.Add(1)
	uid := fmt.Sprintf("6f1c2a9e-5b7d-4c3a-9e8f-%012d", n)
	return cancellation.Spec{
		Subject: cancellation.Subject{APIVersion: "kubevirt.io/v1", Kind: "VirtualMachineInstanceMigration", Namespace: "default", Name: fmt.Sprint("migration-", n), UID: types.UID(uid)},
		Labels:  map[string]string{"harvesterhci.io/migration-uid": uid},
		Window:  time.Hour,
	}
}

// each calls do for 0 to n-1 from a pool of workers, as a controller would.
func (x bench) each(n int, do func(i int) error) {
	x.Helper()
	var group errgroup.Group
	var taken atomic.Int64
	for range concurrency {
		group.Go(func() (err error) {
			for i := int(taken.Add(1)); i <= n && err == nil; i = int(taken.Add(1)) {
				err = do(i - 1)
			}
			return err
		})
	}
	x.must(group.Wait())
}

type samples []time.Duration

func (s *samples) time(do func()) {
	started := time.Now()
	do()
	*s = append(*s, time.Since(started))
}

func (s samples) ms(quantile float64) float64 {
	return slices.Sorted(slices.Values(s))[int(quantile*float64(len(s)-1)+0.5)].Seconds() * 1000
}
