package migration_test

import (
	"flag"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

var few = flag.Int("few", 20, "the small batch of BenchmarkAbortMany; the large one is ten times that, and the cluster a hundred")

// BenchmarkAbortMany reports x-linear: the time per abort, from the first cancel to
// the last outcome, of 200 migrations at once over that of 20. Those 200 VMs share
// a namespace and have a Longhorn disk each; 1,800 others only exist as objects.
func BenchmarkAbortMany(b *testing.B) {
	many := 10 * *few
	r := emptyRig(b, testbed.NewCell(b, testbed.CellOptions{}), kubevirt.Options{
		Migrations: kubevirt.Configuration{ParallelPerCluster: many, ParallelPerNode: many},
	}).withLonghorn()
	r.ctx = b.Context()
	r.addIdleVMs(9, many)
	vms := r.fleet(many)

	var small, large batch
	for b.Loop() {
		small.add(r.abortAtOnce(vms[:*few]))
		large.add(r.abortAtOnce(vms))
		small.add(r.abortAtOnce(vms[:*few]))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(small.each(small.seconds), "few-s/abort")
	b.ReportMetric(large.each(large.seconds), "many-s/abort")
	b.ReportMetric(large.each(large.requests), "requests/abort")
	b.ReportMetric(large.each(large.clusterLists), "cluster-lists/abort")
	b.ReportMetric(large.each(large.seconds)/small.each(small.seconds), "x-linear")
}

func TestAnAbortListsNothingClusterWide(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
	if cost := r.abortAtOnce(r.fleet(2)); cost.clusterLists > 0 || cost.requests == 0 {
		t.Errorf("%v of %v requests were cluster-wide lists", cost.clusterLists, cost.requests)
	}
}

// batch is what some aborts cost together.
type batch struct{ aborts, seconds, requests, clusterLists float64 }

func (b *batch) add(other batch) {
	*b = batch{b.aborts + other.aborts, b.seconds + other.seconds, b.requests + other.requests, b.clusterLists + other.clusterLists}
}

func (b *batch) each(total float64) float64 { return total / b.aborts }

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

// abortAtOnce brings a migration of each VM into its transfer, and cancels them all.
func (r *rig) abortAtOnce(vms []*kubevirt.VM) batch {
	migrations := make([]*kubevirt.Migration, len(vms))
	r.inParallel(len(vms), func(i int) (err error) {
		migrations[i], err = vms[i].Migrate(r.ctx, kubevirt.MigrateOptions{To: r.target, HoldAt: kubevirt.Transfer})
		return err
	})
	p := r.process(migration.Options{}, allRoles...)
	var clusterLists atomic.Int64
	p.client.Intercept(func(request *http.Request) error {
		if isClusterList(request) {
			clusterLists.Add(1)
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

	start, requests, lists := time.Now(), p.client.Requests(), clusterLists.Load()
	r.inParallel(len(vms), func(i int) error {
		_, err := r.tokens.Cancel(r.ctx, migrations[i].UID, cancellation.CauseRequested, "all at once")
		return err
	})
	awaitAll("the outcomes", cancellation.Aborted)
	cost := batch{float64(len(vms)), time.Since(start).Seconds(), float64(p.client.Requests() - requests), float64(clusterLists.Load() - lists)}
	for i, m := range migrations {
		m.Release()
		if node := vms[i].RunsOn(); node != r.source {
			r.t.Errorf("%s runs on %q", vms[i].Name, node)
		}
	}
	return cost
}

// isClusterList recognises /api/v1/RESOURCE and /apis/GROUP/VERSION/RESOURCE.
func isClusterList(request *http.Request) bool {
	path := strings.Replace(request.URL.Path, "/api/", "/apis//", 1)
	return request.Method == http.MethodGet && strings.Count(path, "/") == 4 && !request.URL.Query().Has("watch")
}
