// Package scale_test starts every workflow on a cluster that is large and healthy.
package scale_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

var fewVMs = flag.Int("vms", 500, "the small cluster of BenchmarkScale; the large one is ten times that")

// cost is that of a first start, until it is idle.
type cost struct {
	seconds float64
	// These are for each VM.
	requests, bytes, heap float64
}

func TestAFirstStartReadsEachVMOnce(t *testing.T) {
	testbed.Long(t)
	few, many := firstStart(t, 50), firstStart(t, 300)
	t.Logf("50 VMs: %+v; 300 VMs: %+v", few, many)
	if many.bytes > 1.5*few.bytes || many.requests > 1.5*few.requests {
		t.Error("the cost of a VM grows with their number")
	}
}

// BenchmarkScale reports x-growth, the time from a first start to idle for 5,000 VMs over
// that for 500, and view-B/vm, all the heap that belay then holds for each of the 5,000.
func BenchmarkScale(b *testing.B) {
	var few, many cost
	for b.Loop() {
		few, many = firstStart(b, *fewVMs), firstStart(b, 10**fewVMs)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(few.seconds, "few-s")
	b.ReportMetric(many.seconds, "many-s")
	b.ReportMetric(many.seconds/few.seconds, "x-growth")
	b.ReportMetric(many.bytes, "read-B/vm")
	b.ReportMetric(many.requests, "requests/vm")
	b.ReportMetric(many.heap, "view-B/vm")
}

// idleAfter is how long belay must be silent, and its process at rest, to count as idle.
const idleAfter = 3 * time.Second

func firstStart(t testing.TB, vms int) cost {
	c, stop := newCluster(t, vms)
	defer stop()
	var bytes, requests, lastRequest atomic.Int64
	config := c.plane.Config()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return testbed.CountBytes(&bytes, standin.RoundTripper(func(request *http.Request) (*http.Response, error) {
			if !request.URL.Query().Has("watch") {
				requests.Add(1)
				defer func() { lastRequest.Store(time.Now().UnixNano()) }()
			}
			return next.RoundTrip(request)
		}))
	})

	heap, started := liveHeap(), time.Now()
	lastRequest.Store(started.UnixNano())
	ctx, cancel := context.WithCancel(c.ctx)
	running := c.runAll(ctx, belay.Host{Client: dynamic.NewForConfigOrDie(config)})
	busyUntil, allocated := started, uint64(0)
	must(0, wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, 30*time.Minute, false, func(context.Context) (bool, error) {
		// Steps on the view make no request, but they allocate.
		var stats runtime.MemStats
		if runtime.ReadMemStats(&stats); stats.TotalAlloc-allocated > 8<<20 {
			busyUntil = time.Now()
		}
		if last := time.Unix(0, lastRequest.Load()); last.After(busyUntil) {
			busyUntil = last
		}
		allocated = stats.TotalAlloc
		return time.Since(busyUntil) > idleAfter, nil
	}))(t)
	each := func(total float64) float64 { return total / float64(vms) }
	result := cost{busyUntil.Sub(started).Seconds(), each(float64(requests.Load())), each(float64(bytes.Load())), each(liveHeap() - heap)}
	cancel()
	must(0, running.Wait())(t)
	c.expectOnlyHolds()
	return result
}

func (c *cluster) runAll(ctx context.Context, host belay.Host) *errgroup.Group {
	tokens := must(cancellation.NewManager(host, cancellation.Options{}))(c)
	store := must(fencing.NewStore(host, fencing.StoreOptions{}))(c)
	migrations := must(migration.New(host, tokens, migration.Options{Evidence: store}))(c)
	var running errgroup.Group
	for _, run := range []func(context.Context) error{
		tokens.Run, migrations.Run,
		must(backup.New(host, tokens, backup.Options{}))(c).Run,
		must(evacuation.New(host, tokens, migrations, evacuation.Options{}))(c).Run,
		must(teardown.New(host, tokens, teardown.Options{Evidence: store}))(c).Run,
		must(failover.New(host, tokens, store, failover.Options{Self: failover.OutsideCluster}))(c).Run,
	} {
		running.Go(func() error { return run(ctx) })
	}
	return &running
}

// expectOnlyHolds checks that belay had finished, and had found nothing wrong.
func (c *cluster) expectOnlyHolds() {
	var errs []error
	for _, claim := range must(c.kube.CoreV1().PersistentVolumeClaims("default").List(c.ctx, metav1.ListOptions{}))(c).Items {
		if !strings.Contains(fmt.Sprint(claim.Finalizers), finalizer.Hold("vm.")) {
			errs = append(errs, errors.New("not held: "+claim.Name))
		}
	}
	for _, lease := range must(c.kube.CoordinationV1().Leases(leases.DefaultNamespace).List(c.ctx, metav1.ListOptions{}))(c).Items {
		errs = append(errs, errors.New("a token was opened: "+lease.Name))
	}
	must(0, errors.Join(errs[:min(len(errs), 3)]...))(c)
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}
