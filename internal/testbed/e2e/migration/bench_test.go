package migration_test

import (
	"context"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// BenchmarkAbort reports x-stock: from cancelling the token to its verified outcome,
// over the time from a plain delete without belay until the same things have gone.
// Both have two disks, and the stand-ins' delays as recorded. An early abort comes at the
// handoff, and the target then goes for its ports at its usual pace.
func BenchmarkAbort(b *testing.B) {
	b.Run("in transfer", func(b *testing.B) { benchmarkAbort(b, kubevirt.Transfer) })
	b.Run("early", func(b *testing.B) { benchmarkAbort(b, kubevirt.BeforePorts) })
	b.Run("early with the bar", func(b *testing.B) { benchmarkAbort(b, kubevirt.BeforePorts, policy.Bar) })
}

func benchmarkAbort(b *testing.B, at kubevirt.Point, policies ...policy.Policy) {
	newRig := func() *rig {
		r := emptyRig(b, testbed.NewCell(b, testbed.CellOptions{Scale: 1}), kubevirt.Options{}).withLonghorn()
		return r.withVM(kubevirt.VMOptions{Claims: r.claims("root", "data")})
	}
	stock, belayed := newRig(), newRig()
	if len(policies) > 0 {
		belayed.under(policies...)
	}
	// No guest switches, however slow an abort is.
	stock.vm.Hold(kubevirt.Transfer)
	belayed.vm.Hold(kubevirt.Transfer)
	timeStock := func() time.Duration {
		m := stock.migrate(at)
		m.Release()
		start := time.Now()
		stock.Must(m.Delete(stock.ctx))
		stock.Must(m.AwaitGone(stock.ctx))
		stock.finely(func() bool {
			return !slices.ContainsFunc(stock.vm.Pods(), runsFor(m)) && stock.servedOnlyOn(stock.source) == nil
		})
		return time.Since(start)
	}
	timeBelay := func() time.Duration {
		for _, role := range allRoles {
			defer belayed.start(belayed.process(migration.Options{}, role)).stop()
		}
		m := belayed.migrate(at)
		belayed.token(m)
		m.Release()
		start := time.Now()
		must(belayed.tokens.Cancel(belayed.ctx, m.UID, cancellation.CauseRequested, "benchmark"))(belayed)
		belayed.finely(func() bool { return must(belayed.tokens.Get(belayed.ctx, m.UID))(belayed).Settled() })
		took := time.Since(start)
		belayed.awaitOutcome(m, cancellation.Aborted)
		return took
	}

	const pairs = 4
	var without, with time.Duration
	for b.Loop() {
		for range pairs / 2 {
			without += timeStock()
			with += timeBelay() + timeBelay()
			without += timeStock()
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(without.Seconds()/float64(pairs*b.N), "stock-s")
	b.ReportMetric(with.Seconds()/float64(pairs*b.N), "belay-s")
	b.ReportMetric(with.Seconds()/without.Seconds(), "x-stock")
}

func runsFor(m *kubevirt.Migration) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return isTarget(m)(pod) && pod.Status.Phase == corev1.PodRunning }
}

// finely polls often enough for a clock to be stopped.
func (r *rig) finely(holds func() bool) {
	r.Must(wait.PollUntilContextTimeout(r.ctx, 20*time.Millisecond, testbed.Patience, true, func(context.Context) (bool, error) { return holds(), nil }))
}
