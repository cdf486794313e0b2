package migration_test

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

var atOnce = flag.Int("at-once", 200, "the migrations of BenchmarkAbortMany; the cluster has ten times as many VMs")

// BenchmarkAbortMany reports x-stock: for 200 migrations at once, the time from the first
// cancel to the last outcome, over that from the first plain deletion with no belay until
// the same things have gone. Those 200 VMs share a namespace and have a Longhorn disk
// each; 1,800 others only exist as objects.
func BenchmarkAbortMany(b *testing.B) {
	many := *atOnce
	r := emptyRig(b, testbed.NewCell(b, testbed.CellOptions{}), kubevirt.Options{
		Migrations: kubevirt.Configuration{ParallelPerCluster: many, ParallelPerNode: many},
	}).withLonghorn()
	r.ctx = b.Context()
	r.addIdleVMs(9, many)
	vms := r.fleet(many)

	var stock float64
	var with batch
	for b.Loop() {
		stock += r.deleteAtOnce(vms)
		with.add(r.abortAtOnce(vms))
		with.add(r.abortAtOnce(vms))
		stock += r.deleteAtOnce(vms)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(stock/float64(2*b.N), "stock-s")
	b.ReportMetric(with.seconds/float64(2*b.N), "belay-s")
	b.ReportMetric(with.requests/with.aborts, "requests/abort")
	b.ReportMetric(with.seconds/stock, "x-stock")
}

// batch is what some aborts cost together.
type batch struct{ aborts, seconds, requests float64 }

func (b *batch) add(other batch) {
	*b = batch{b.aborts + other.aborts, b.seconds + other.seconds, b.requests + other.requests}
}

func TestAnAbortListsNothingClusterWideButToWatchIt(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
	r.abortAtOnce(r.fleet(2))
}

func (r *rig) inParallel(n int, do func(i int) error) {
	r.t.Helper()
	var group errgroup.Group
	group.SetLimit(16)
	for i := range n {
		group.Go(func() error { return do(i) })
	}
	r.Must(group.Wait())
}

// fleet makes VMs that are large enough for KubeVirt's completion timeout not to matter.
func (r *rig) fleet(n int) []*kubevirt.VM {
	vms := make([]*kubevirt.VM, n)
	r.inParallel(n, func(i int) error {
		name := fmt.Sprint("vm-", i)
		_, err := r.lh.CreateVolume(r.ctx, name, longhorn.VolumeOptions{ReplicaNodes: []string{r.third}})
		if err == nil {
			vms[i], err = r.kv.CreateVM(r.ctx, kubevirt.VMOptions{Name: name, Claims: []string{name}, Memory: "32Gi"})
		}
		return err
	})
	return vms
}

// addIdleVMs adds what a cluster-wide list would have to read: for each VM its
// VMI, a launcher that no scheduler sees, and an attachment.
func (r *rig) addIdleVMs(namespaces, each int) {
	create := metav1.CreateOptions{}
	for n := range namespaces {
		namespace := fmt.Sprint("idle-", n)
		must(r.Kube.CoreV1().Namespaces().Create(r.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}, create))(r)
		r.inParallel(each, func(i int) error {
			name := fmt.Sprintf("%s-%d", namespace, i)
			vmi := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"domain": map[string]any{"devices": map[string]any{}}}}}
			vmi.SetGroupVersionKind(kubevirt.VMIs.GroupVersion().WithKind("VirtualMachineInstance"))
			vmi.SetName(name)
			vmi, err := r.Dynamic.Resource(kubevirt.VMIs).Namespace(namespace).Create(r.ctx, vmi, create)
			if err != nil {
				return err
			}
			_, err = r.Kube.CoreV1().Pods(namespace).Create(r.ctx, &corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"kubevirt.io": "virt-launcher", "kubevirt.io/created-by": string(vmi.GetUID())}},
				Spec:       corev1.PodSpec{SchedulerName: "none", Containers: []corev1.Container{{Name: "compute", Image: "none"}}},
			}, create)
			if err != nil {
				return err
			}
			_, err = r.Kube.StorageV1().VolumeAttachments().Create(r.ctx, &storagev1.VolumeAttachment{
				ObjectMeta: metav1.ObjectMeta{Name: name},
				Spec:       storagev1.VolumeAttachmentSpec{Attacher: "none", NodeName: "idle", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &name}},
			}, create)
			return err
		})
	}
}

// migrateAll brings a migration of each VM into its transfer.
func (r *rig) migrateAll(vms []*kubevirt.VM) []*kubevirt.Migration {
	migrations := make([]*kubevirt.Migration, len(vms))
	r.inParallel(len(vms), func(i int) (err error) {
		migrations[i], err = vms[i].Migrate(r.ctx, kubevirt.MigrateOptions{To: r.target, HoldAt: kubevirt.Transfer})
		return err
	})
	return migrations
}

// deleteAtOnce is abortAtOnce without belay, and returns its seconds. It looks only at
// caches, so that its checks cost the cluster nothing.
func (r *rig) deleteAtOnce(vms []*kubevirt.VM) float64 {
	migrations := r.migrateAll(vms)
	cached := func(resource schema.GroupVersionResource) cache.GenericLister {
		return must(r.Informer(resource))(r).Lister()
	}
	start := time.Now()
	r.inParallel(len(vms), func(i int) error { return migrations[i].Delete(r.ctx) })
	for i, m := range migrations {
		handle := r.Unique("pv-" + vms[i].Name)
		r.Within(20*testbed.Patience, "the rollback", func() error {
			_, migrationErr := cached(kubevirt.VMIMs).ByNamespace(m.Namespace).Get(m.Name)
			_, attachmentErr := cached(standin.VolumeAttachments).Get(longhorn.TicketID(handle, r.target))
			if migrationErr == nil || attachmentErr == nil {
				return fmt.Errorf("%s or its target's attachment remains", m.Name)
			}
			return r.lh.Cached(handle).RolledBack(r.source)
		})
	}
	took := time.Since(start).Seconds()
	for _, m := range migrations {
		m.Release()
	}
	return took
}

// abortAtOnce cancels a migration of each VM. It fails if a resource is listed across
// the cluster more than once.
func (r *rig) abortAtOnce(vms []*kubevirt.VM) batch {
	migrations := r.migrateAll(vms)
	p := r.process(migration.Options{}, allRoles...)
	var listed sync.Map
	p.client.Intercept(func(request *http.Request) error {
		if testbed.IsClusterList(request) && !request.URL.Query().Has("continue") {
			if _, again := listed.LoadOrStore(request.URL.Path, nil); again && !strings.HasSuffix(request.URL.Path, "/migrationpolicies") {
				r.t.Errorf("%s was listed again", request.URL.Path)
			}
		}
		return nil
	})
	var outcomes sync.Map
	defer p.tokens.Subscribe(func(token cancellation.Token) { outcomes.Store(token.Subject.UID, token.Outcome) })()
	defer r.start(p).stop()
	awaitAll := func(what string, want cancellation.Outcome) {
		r.Within(20*testbed.Patience, what, func() error {
			for _, m := range migrations {
				if got, _ := outcomes.Load(m.UID); got != want {
					return fmt.Errorf("%s has the outcome %v", m.Name, got)
				}
			}
			return nil
		})
	}
	awaitAll("the tokens", "")
	// At its start belay checks the migrations of earlier rounds, which is no part of an abort.
	sent := -1
	r.Must(wait.PollUntilContextTimeout(r.ctx, time.Second, 20*testbed.Patience, true, func(context.Context) (bool, error) {
		before := sent
		sent = p.client.Bytes()
		return sent-before < 64<<10 && before >= 0, nil
	}))

	start, requests := time.Now(), p.client.Requests()
	r.inParallel(len(vms), func(i int) error {
		_, err := r.tokens.Cancel(r.ctx, migrations[i].UID, cancellation.CauseRequested, "all at once")
		return err
	})
	awaitAll("the outcomes", cancellation.Aborted)
	cost := batch{float64(len(vms)), time.Since(start).Seconds(), float64(p.client.Requests() - requests)}
	for i, m := range migrations {
		m.Release()
		if node := vms[i].RunsOn(); node != r.source {
			r.t.Errorf("%s runs on %q", vms[i].Name, node)
		}
	}
	return cost
}
