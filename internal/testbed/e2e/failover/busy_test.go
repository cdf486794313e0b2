package failover_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// busyRig has VMs with a Longhorn disk each on the victim, in 40 namespaces. Some have a
// queued migration, with its token.
func busyRig(t testing.TB, vms, migrations int) *rig {
	r := rigOn(t, testbed.CellOptions{Tenants: 40, Heartbeat: kubeletHeartbeat}).withStack(kubevirt.V1_7)
	r.disks = make([]longhorn.Disk, vms)
	var starting errgroup.Group
	starting.SetLimit(16)
	for i := range vms {
		starting.Go(func() (err error) {
			name, namespace := fmt.Sprint("vm-", i), r.Tenants[i%len(r.Tenants)]
			if r.disks[i], err = r.lh.CreateVolume(r.ctx, name, longhorn.VolumeOptions{Namespace: namespace, ReplicaNodes: r.Nodes[2:]}); err != nil {
				return err
			}
			vm, err := r.kv.CreateVM(r.ctx, kubevirt.VMOptions{Namespace: namespace, Name: name, Claims: []string{name}})
			if err != nil || i >= migrations {
				return err
			}
			m, err := vm.Migrate(r.ctx, kubevirt.MigrateOptions{HoldAt: kubevirt.Queued})
			if err == nil {
				_, err = r.tokens.Open(r.ctx, cancellation.Spec{HealthTested: true, Subject: cancellation.Subject{
					APIVersion: "kubevirt.io/v1", Kind: "VirtualMachineInstanceMigration", Namespace: m.Namespace, Name: m.Name, UID: m.UID,
				}})
			}
			return err
		})
	}
	r.Must(starting.Wait())
	return r
}

func (r *rig) allServedElsewhere() bool {
	return !slices.ContainsFunc(r.disks, func(disk longhorn.Disk) bool {
		served := r.Truth.Served(disk.Handle)
		return len(served) != 1 || served[0] == r.victim
	})
}

// kill returns the victim as it was when Kubernetes gave up on it.
func (r *rig) kill() fencing.Target {
	r.Machine(r.victim).PowerOff()
	r.MarkUnknown(r.victim)
	return *must(r.store.Target(r.ctx, r.victim))(r)
}

func (r *rig) record(target fencing.Target) {
	must((*evidence.Store)(r.store).Record(r.ctx, evidence.Target(target), evidence.Record{State: evidence.Off, Strength: evidence.Observed, Method: "test"}))(r)
}

// startSlow starts a controller that has no fencer, and waits until it is idle.
func (r *rig) startSlow(delay time.Duration) *process {
	opts := defaultTimers
	opts.Fencers = []failover.Stage{}
	p := r.process(config{Options: opts})
	p.client.Slow(delay)
	p.start()
	r.awaitHeartbeats(r.victim, 1)
	return p
}

func TestAFailoverOverManyNamespacesIsVerifiedOnASlowAPIServer(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for _, delay := range []time.Duration{100 * time.Millisecond, 1500 * time.Millisecond} {
		t.Run(delay.String(), func(t *testing.T) {
			r := busyRig(t, 40, 0)
			p := r.startSlow(delay)
			target, began := r.kill(), time.Now()
			r.record(target)
			r.Within(2*testbed.SlowPatience, "the failover to be verified", func() error {
				if _, found := r.Journal.First(isVerified); !found {
					return errors.New("it is not")
				}
				return nil
			})
			t.Logf("it took %s and %d requests", time.Since(began), p.client.Requests())
			if !r.allServedElsewhere() {
				t.Error("it was verified too soon")
			}
		})
	}
}

// BenchmarkBusyFailover reports x-floor: at 50 ms a request, from the evidence to the last
// of 100 Longhorn disks being served elsewhere, over the same for the bare best sequence
// with no belay. The VMs are in 40 namespaces, and 30 are migrating.
func BenchmarkBusyFailover(b *testing.B) {
	const delay = 50 * time.Millisecond
	timed := func(name string, prepare func(*rig) func(fencing.Target)) (took time.Duration) {
		// A benchmark of its own, so that its cell has ended before the next begins.
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				r := busyRig(b, 100, 30)
				release := prepare(r)
				target, start := r.kill(), time.Now()
				release(target)
				took = must(r.until(10*time.Minute, start, r.allServedElsewhere))(r)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(took.Seconds(), "s")
		})
		return took
	}
	bare := func(r *rig) func(fencing.Target) {
		client := r.Client(testbed.Admin)
		client.Slow(delay)
		return func(fencing.Target) { r.releaseLonghornBare(kubernetes.NewForConfigOrDie(client.Config())) }
	}
	belayed := func(r *rig) func(fencing.Target) {
		r.startSlow(delay)
		return r.record
	}
	floor := timed("bare", bare)
	with := timed("belay", belayed) + timed("belay", belayed)
	floor += timed("bare", bare)
	b.Run("ratio", func(b *testing.B) {
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(with.Seconds()/floor.Seconds(), "x-floor")
	})
}

// releaseLonghornBare is releaseBare, and then the instance manager once the tickets have
// gone. It learns that from a cache, at no cost.
func (r *rig) releaseLonghornBare(client kubernetes.Interface) {
	taint := fmt.Appendf(nil, `{"spec":{"taints":[{"key":%q,"effect":"NoSchedule"}]}}`, corev1.TaintNodeOutOfService)
	must(client.CoreV1().Nodes().Patch(r.ctx, r.victim, types.MergePatchType, taint, metav1.PatchOptions{}))(r)
	pods := must(client.CoreV1().Pods("").List(r.ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + r.victim}))(r).Items
	forceDelete := func(label, value string) {
		var deleting errgroup.Group
		deleting.SetLimit(16)
		for _, pod := range pods {
			if pod.Labels[label] == value {
				now := metav1.NewDeleteOptions(0)
				now.Preconditions = metav1.NewUIDPreconditions(string(pod.UID))
				deleting.Go(func() error { return client.CoreV1().Pods(pod.Namespace).Delete(r.ctx, pod.Name, *now) })
			}
		}
		r.Must(deleting.Wait())
	}
	forceDelete("kubevirt.io", "virt-launcher")
	must(r.until(10*time.Minute, time.Now(), func() bool {
		return !slices.ContainsFunc(r.disks, func(disk longhorn.Disk) bool { return slices.Contains(r.lh.Cached(disk.Handle).CSINodes(), r.victim) })
	}))(r)
	forceDelete("longhorn.io/component", "instance-manager")
}
