package failover_test

import (
	"fmt"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestANodeWithManyMigrationsIsReleasedOnASlowAPIServer(t *testing.T) {
	testbed.AtEachDelay(t, func(t *testing.T, delay time.Duration) {
		r := rigOn(t, testbed.CellOptions{Heartbeat: kubeletHeartbeat})
		for i := range r.startVMs(30, testbed.Claim{Shared: true}) {
			m := must(r.kv.VM(fmt.Sprint("vm-", i)).Migrate(r.ctx, kubevirt.MigrateOptions{HoldAt: kubevirt.Queued}))(r)
			must(r.tokens.Open(r.ctx, cancellation.Spec{Subject: cancellation.Subject{
				APIVersion: "kubevirt.io/v1", Kind: "VirtualMachineInstanceMigration", Namespace: m.Namespace, Name: m.Name, UID: m.UID,
			}}))(r)
		}
		p := r.process(config{Options: defaultTimers})
		p.client.Slow(delay)
		p.start()
		r.Machine(r.victim).PowerOff()
		began := time.Now()
		r.Within(testbed.SlowPatience, "the launchers to go", func() error {
			left := must(r.Kube.CoreV1().Pods(r.Namespace).List(r.ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + r.victim}))(r).Items
			if len(left) > 0 {
				return fmt.Errorf("%d remain", len(left))
			}
			return nil
		})
		t.Logf("it took %s and %d requests", time.Since(began), p.client.Requests())
	})
}

func TestAStorageFenceEndsAtFiveRequestsASecond(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := rigOn(t, testbed.CellOptions{Heartbeat: kubeletHeartbeat}).withReplicatedVM("RerunOnFailure")
	for _, name := range []string{"second", "third"} {
		must(r.lh.CreateVolume(r.ctx, name, longhorn.VolumeOptions{ReadWriteOnce: true}))(r)
		must(r.kv.CreateVM(r.ctx, kubevirt.VMOptions{Name: name, Claims: []string{name}}))(r)
	}
	client, opts := r.Client(append([]string{roleLonghorn}, roles...)...), defaultTimers
	opts.FenceLonghorn, opts.Fencers = true, stages()
	r.background(must(r.build(client.Limited(), config{Options: opts}))(r).Run)
	r.Machine(r.victim).PowerOff()
	began := time.Now()
	r.Within(2*testbed.SlowPatience, "the guests to run elsewhere", func() error {
		if guests := r.Truth.Guests(); len(guests) < 3 {
			return fmt.Errorf("the guests are %v", guests)
		}
		return nil
	})
	t.Logf("it took %s and %d requests", time.Since(began), client.Requests())
}
