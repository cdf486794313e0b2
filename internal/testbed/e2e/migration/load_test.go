package migration_test

import (
	"testing"
	"time"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// busyRig has that many migrations in their transfer.
func busyRig(t testing.TB, n int) (*rig, []*kubevirt.Migration) {
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{Heartbeat: 2 * time.Second}), kubevirt.Options{
		Migrations: kubevirt.Configuration{ParallelPerCluster: n, ParallelPerNode: n},
	}).withLonghorn()
	return r, r.migrateAll(r.fleet(n))
}

func TestWaitingCostsNoRequest(t *testing.T) {
	t.Parallel()
	r, migrations := busyRig(t, 2)
	p := r.run(migration.Options{NodeDownTimeout: 6 * time.Second})
	healthy, blocked := migrations[0], migrations[1]
	r.token(healthy)
	restore := r.kv.SilenceHandler(r.source)
	r.cancel(blocked)
	r.awaitBlocker(blocked, migration.ReasonAwaitingSource)

	before := r.token(healthy)
	p.client.AwaitQuiet()
	if after := r.token(healthy); after.State != cancellation.Active || !after.Renewed.After(before.Renewed) {
		t.Errorf("the healthy migration's token was not kept alive: %+v", after)
	}
	restore()
	r.awaitOutcome(blocked, cancellation.Aborted)
}

func TestAnAbortEndsUnderTheReleasedRoles(t *testing.T) {
	r := newRig(t)
	client := r.Client("tokens", "evidence-reader", testbed.Released+"migration-owner", testbed.Released+"migration-compute", testbed.Released+"migration-storage")
	r.start(r.processAs(client, client.Host(), migration.Options{}, allRoles...))
	m := r.migrate(kubevirt.Transfer)
	r.cancel(m)
	r.awaitAborted(m, cancellation.CauseRequested)
}

func TestAnAbortIsActedOnAtFiveRequestsASecond(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r, migrations := busyRig(t, 20)
	client := r.Client(grantsOf(allRoles)...)
	began := time.Now()
	r.start(r.processAs(client, client.Limited(), migration.Options{}, allRoles...))
	for _, m := range migrations {
		r.token(m)
	}
	t.Logf("the tokens took %s and %d requests", time.Since(began), client.Requests())
	if most := 10 * len(migrations); client.Requests() > most {
		t.Errorf("that is over %d", most)
	}

	m, began, before := migrations[0], time.Now(), client.Requests()
	r.cancel(m)
	r.Await("the migration's deletion", func(e testbed.Entry) bool { return e.Is(kubevirt.VMIMs, m.Name) && e.Deleting() })
	requests := client.Requests() - before
	t.Logf("acting on the abort took %s and %d requests", time.Since(began), requests)
	if requests > 50 {
		t.Error("that is over ten seconds' worth")
	}
	r.awaitOutcome(m, cancellation.Aborted)
}

// BenchmarkHealthyMigrations reports the requests a second that 20 migrations cost in
// all, over one window of Harvester's default length.
func BenchmarkHealthyMigrations(b *testing.B) {
	const window = 195 * time.Second
	r, migrations := busyRig(b, 20)
	r.ctx = b.Context()
	p := r.run(migration.Options{NodeDownTimeout: window})
	p.client.AwaitQuiet()
	before := p.client.Requests()
	for b.Loop() {
		time.Sleep(window)
	}
	for _, m := range migrations {
		if token := r.token(m); token.State != cancellation.Active {
			b.Fatalf("the migration is not healthy: %v", token.Cause)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(p.client.Requests()-before)/b.Elapsed().Seconds(), "requests/s")
}
