package migration_test

import (
	"testing"
	"time"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// BenchmarkAbort reports x-stock: from cancelling the token to Longhorn's rollback,
// over the same from a plain delete without belay. Both have two disks, and the
// stand-ins' delays as recorded.
func BenchmarkAbort(b *testing.B) {
	newRig := func() *rig {
		r := emptyRig(b, testbed.NewCell(b, testbed.CellOptions{Scale: 1}), kubevirt.Options{}).withLonghorn()
		return r.withVM(kubevirt.VMOptions{Claims: r.claims("root", "data")})
	}
	stock, belayed := newRig(), newRig()
	belayed.runApart(migration.Options{})
	timeRollback := func(r *rig, abort func()) time.Duration {
		start := time.Now()
		abort()
		for _, disk := range r.disks {
			r.Must(r.lh.AwaitRolledBack(r.ctx, disk.Handle, r.source))
		}
		took := time.Since(start)
		r.Eventually("the attachments to go", func() error { return r.servedOnlyOn(r.source) })
		return took
	}

	const pairs = 3
	var without, with time.Duration
	for b.Loop() {
		for range pairs {
			m := stock.migrate(kubevirt.Transfer)
			without += timeRollback(stock, func() { stock.Must(m.Delete(stock.ctx)) })
			m.Release()

			m = belayed.migrate(kubevirt.Transfer)
			belayed.token(m)
			with += timeRollback(belayed, func() {
				must(belayed.tokens.Cancel(belayed.ctx, m.UID, cancellation.CauseRequested, "benchmark"))(belayed)
			})
			belayed.awaitOutcome(m, cancellation.Aborted)
			m.Release()
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(without.Seconds()/float64(pairs*b.N), "stock-s")
	b.ReportMetric(with.Seconds()/float64(pairs*b.N), "belay-s")
	b.ReportMetric(with.Seconds()/without.Seconds(), "x-stock")
}
