package migration_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// abortSlowly aborts the migration of a VM with that many disks, and returns how long
// belay took once KubeVirt and Longhorn had rolled it back.
func abortSlowly(t testing.TB, disks int, delay time.Duration) time.Duration {
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
	var names []string
	for i := range disks {
		names = append(names, fmt.Sprint("disk-", i))
	}
	m := r.withVM(kubevirt.VMOptions{Claims: r.claims(names...)}).migrate(kubevirt.Transfer)
	p := r.process(migration.Options{}, allRoles...)
	must(p.Abort(r.ctx, keyOf(m), "it hangs"))(r)
	r.Eventually("the rollback", func() error { return r.servedOnlyOn(r.source) })

	p.client.Slow(delay)
	began, before := time.Now(), p.client.Requests()
	r.Within(testbed.SlowPatience, "the outcome", func() error {
		if progress, err := p.Step(r.ctx, keyOf(m)); !progress.Done {
			return fmt.Errorf("the step gave %+v and %w", progress, err)
		}
		return nil
	})
	took := time.Since(began)
	r.awaitOutcome(m, cancellation.Aborted)
	t.Logf("%d disks took %s and %d requests", disks, took, p.client.Requests()-before)
	return took
}

func TestAnAbortEndsOnASlowAPIServer(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	abortSlowly(t, 4, 300*time.Millisecond)
}

func TestAnAbortOfManyDisksEndsOnASlowAPIServer(t *testing.T) {
	testbed.AtEachDelay(t, func(t *testing.T, delay time.Duration) { abortSlowly(t, 16, delay) })
}

// BenchmarkSlowAPI reports x-one-disk: at 100 ms a request, belay's own time to verify
// the abort of 16 disks, over that for one.
func BenchmarkSlowAPI(b *testing.B) {
	var one, many time.Duration
	for b.Loop() {
		one += abortSlowly(b, 1, 100*time.Millisecond)
		many += abortSlowly(b, 16, 100*time.Millisecond)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(one.Seconds()/float64(b.N), "one-s")
	b.ReportMetric(many.Seconds()/float64(b.N), "sixteen-s")
	b.ReportMetric(many.Seconds()/one.Seconds(), "x-one-disk")
}
