package volume_test

import (
	"errors"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// stuckDeletion deletes a VM whose guest does not stop until release is called.
func stuckDeletion(t testing.TB, roles ...string) (f *vmFixture, release func()) {
	f = vmOnLonghorn(fixtureFor(t, testbed.CellOptions{Nodes: 2, Heartbeat: time.Second}, roles...), "root").vmFixture
	f.untilDone("the holds", f.step)
	host := f.client.Host()
	host.Events = f.events
	tokens, tokensErr := cancellation.NewManager(host, cancellation.Options{Namespace: f.TokenNamespace})
	controller, err := teardown.New(host, tokens, teardown.Options{Namespace: f.Namespace, Evidence: f.evidence(host)})
	f.Must(errors.Join(tokensErr, err))
	f.run(tokens.Run)
	f.run(controller.Run)

	release = f.Hold(standin.PodStop, standin.OnNode(f.Nodes[0]))
	f.Must(f.vm.Delete(f.ctx))
	f.Until("the blocker", func() bool { return f.events.count(belay.ReasonPodRunning) > 0 })
	return f, release
}

func TestAStuckDeletionCostsNoRequest(t *testing.T) {
	t.Parallel()
	f, release := stuckDeletion(t, teardownRoles...)
	f.client.AwaitQuiet()
	release()
	f.gone(vms, "vm1")
}

func TestADeletionEndsUnderTheReleasedRole(t *testing.T) {
	t.Parallel()
	f, release := stuckDeletion(t, testbed.Released+"teardown", "tokens", "evidence-reader")
	release()
	f.gone(vms, "vm1")
}

// BenchmarkStuckDeletion reports what 30 s of it cost, watches included.
func BenchmarkStuckDeletion(b *testing.B) {
	f, _ := stuckDeletion(b, teardownRoles...)
	f.client.AwaitQuiet()
	requests, bytes := f.client.Requests(), f.client.Bytes()
	for b.Loop() {
		time.Sleep(30 * time.Second)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(f.client.Requests()-requests)/float64(b.N), "requests")
	b.ReportMetric(float64(f.client.Bytes()-bytes)/1e6/float64(b.N), "MB")
}
