package failover_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/nodedown"
)

// defaultTimers overrides the rig's shortened ones.
var defaultTimers = failover.Options{LookAfter: 12 * time.Second, UnreadyGrace: 30 * time.Second}

const kubeletHeartbeat = 10 * time.Second

// until polls more finely than a test does, and returns how long it waited.
func (r *rig) until(limit time.Duration, start time.Time, holds func() bool) (time.Duration, error) {
	err := wait.PollUntilContextTimeout(r.ctx, 5*time.Millisecond, limit, true, func(context.Context) (bool, error) { return holds(), nil })
	return time.Since(start), err
}

// BenchmarkFailover reports x-floor: from storing the evidence to the last volume
// being attached elsewhere, over the same from a bare taint and force-delete. The
// VMs go back and forth between two nodes. Each has a ReadWriteOnce disk, whose
// attacher answers at once.
func BenchmarkFailover(b *testing.B) {
	for _, size := range []struct{ vms, pairs int }{{1, 6}, {100, 2}} {
		b.Run(fmt.Sprint("vms=", size.vms), func(b *testing.B) {
			r := rigOn(b, testbed.CellOptions{Nodes: 2, Heartbeat: kubeletHeartbeat})
			handles := r.startVMs(size.vms, testbed.Claim{})
			timeBare := func() time.Duration { return r.timeRelease(handles, r.releaseBare) }
			timeBelay := func() time.Duration {
				opts := defaultTimers
				opts.Fencers = []failover.Stage{} // It must begin only when the clock does.
				defer r.run(config{Options: opts}).stop()
				return r.timeRelease(handles, func(target fencing.Target) {
					must((*evidence.Store)(r.store).Record(r.ctx, evidence.Target(target), evidence.Record{State: evidence.Off, Strength: evidence.Observed, Method: "benchmark"}))(r)
				})
			}
			var bare, belayed time.Duration
			for b.Loop() {
				// In this order each side goes both ways.
				for range size.pairs / 2 {
					bare += timeBare()
					belayed += timeBelay() + timeBelay()
					bare += timeBare()
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(bare.Seconds()/float64(size.pairs*b.N), "floor-s")
			b.ReportMetric(belayed.Seconds()/float64(size.pairs*b.N), "belay-s")
			b.ReportMetric(belayed.Seconds()/bare.Seconds(), "x-floor")
		})
	}
}

func (r *rig) startVMs(n int, claim testbed.Claim) (handles []string) {
	r.kv = must(kubevirt.Start(r.World, kubevirt.Options{Heartbeat: time.Minute}))(r)
	var starting errgroup.Group
	starting.SetLimit(16)
	for i := range n {
		name := fmt.Sprint("vm-", i)
		claim.Name = name
		handles = append(handles, r.CreateClaim(claim).Handle)
		starting.Go(func() error {
			_, err := r.kv.CreateVM(r.ctx, kubevirt.VMOptions{Name: name, Claims: []string{name}})
			return err
		})
	}
	r.Must(starting.Wait())
	return handles
}

// timeRelease kills the victim, and afterwards makes the other node the next one.
func (r *rig) timeRelease(handles []string, release func(fencing.Target)) time.Duration {
	other := r.Nodes[1-slices.Index(r.Nodes, r.victim)]
	r.Machine(r.victim).PowerOff()
	r.MarkUnknown(r.victim) // Evidence holds only for a node that is late.
	target := must(r.store.Target(r.ctx, r.victim))(r)
	start := time.Now()
	release(*target)
	took := must(r.until(testbed.Patience, start, func() bool {
		return !slices.ContainsFunc(handles, func(handle string) bool { return !slices.Equal(r.Truth.Served(handle), []string{other}) })
	}))(r)

	for i := range handles {
		r.Must(r.kv.VM(fmt.Sprint("vm-", i)).AwaitRunning(r.ctx, other))
	}
	r.Must(r.revive())
	r.Must(r.patchNode(r.victim, `{"spec":{"taints":null}}`))
	r.AwaitGone(configMaps, r.EvidenceNamespace, "failover."+r.victim)
	r.Until("the node to be open", func() bool { return len(r.node().Spec.Taints) == 0 })
	r.victim = other
	return took
}

// releaseBare is the fastest sequence that is known to work, with no check at all.
func (r *rig) releaseBare(fencing.Target) {
	r.Must(r.patchNode(r.victim, fmt.Sprintf(`{"spec":{"taints":[{"key":%q,"effect":"NoSchedule"}]}}`, corev1.TaintNodeOutOfService)))
	pods := r.Kube.CoreV1().Pods(r.Namespace)
	var deleting errgroup.Group
	deleting.SetLimit(16)
	for _, pod := range must(pods.List(r.ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + r.victim}))(r).Items {
		deleting.Go(func() error { return pods.Delete(r.ctx, pod.Name, *metav1.NewDeleteOptions(0)) })
	}
	r.Must(deleting.Wait())
}

// BenchmarkPowerLoss reports x-faster: from a power loss just after a heartbeat to
// the VM running elsewhere, under Harvester's default policy over under belay. The
// BMC outlives the loss. Every timer is real, so it takes about five minutes.
func BenchmarkPowerLoss(b *testing.B) { compareOutages(b, defaultTimers, (*standin.Machine).PowerOff) }

// BenchmarkCutOff reports the same for a node that hangs or is cut off, which belay
// must first power off. It takes about six minutes.
func BenchmarkCutOff(b *testing.B) {
	opts := defaultTimers
	opts.PowerOff = true
	compareOutages(b, opts, (*standin.Machine).CutOff)
}

// compareOutages times belay after the failure. Harvester's timers are the same
// however a node goes silent, so its node always loses power: one that ran on would
// give the disk two writers.
func compareOutages(b *testing.B, opts failover.Options, failure func(*standin.Machine)) {
	compare(b, func(r *rig) *rig { return r.withVM(kubevirt.V1_7) }, failure, func(r *rig) { r.run(config{Options: opts}) })
}

func compare(b *testing.B, populate func(*rig) *rig, failure func(*standin.Machine), runBelay func(*rig)) {
	outage := func(protect func(*rig), fail func(*standin.Machine)) time.Duration {
		r := populate(rigOn(b, testbed.CellOptions{Scale: 1, Heartbeat: kubeletHeartbeat}))
		protect(r)
		r.awaitHeartbeats(r.victim, 1)
		fail(r.Machine(r.victim))
		return must(r.until(10*time.Minute, time.Now(), func() bool { return r.moved() == nil }))(r)
	}
	var harvester, belayed time.Duration
	for b.Loop() {
		belayed += outage(runBelay, failure)
		harvester += outage(func(r *rig) { r.Must(nodedown.Start(r.World, nodedown.Options{})) }, (*standin.Machine).PowerOff)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(harvester.Seconds()/float64(b.N), "harvester-s")
	b.ReportMetric(belayed.Seconds()/float64(b.N), "belay-s")
	b.ReportMetric(harvester.Seconds()/belayed.Seconds(), "x-faster")
}

// unplugged is a BMC that shares its machine's power. Off, it answers no dial.
type unplugged struct {
	fencing.Fencer
	rig *rig
}

func (u unplugged) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	if u.rig.Machine(target.Node.Name).Powered() {
		return u.Fencer.Status(ctx, target)
	}
	const redfishDialTimeout = 3 * time.Second
	ctx, cancel := context.WithTimeout(ctx, redfishDialTimeout)
	defer cancel()
	<-ctx.Done()
	return fencing.Reading{}, ctx.Err()
}

// BenchmarkStorageFence is BenchmarkPowerLoss for a loss that takes the BMC too, so that
// belay must fence the VM's three replicas. It takes about six minutes.
func BenchmarkStorageFence(b *testing.B) {
	opts := defaultTimers
	opts.PowerOff, opts.FenceLonghorn = true, true
	compare(b, func(r *rig) *rig { return r.withReplicatedVM("RerunOnFailure") }, (*standin.Machine).PowerOff, func(r *rig) {
		opts.Fencers = stages(unplugged{must(r.redfish(r.Host(roles...)))(r), r})
		r.run(config{Options: opts}, roleLonghorn)
	})
}
