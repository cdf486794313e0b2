package kubevirt

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// Many cells lose a node at once, which must not slow Kubernetes' tainting down.
func TestMain(m *testing.M) {
	testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt"}, ManagerFlags: []string{"--node-eviction-rate=100", "--unhealthy-zone-threshold=1.1"}})
}

var kinds = map[schema.GroupResource]string{
	kubevirt.VMs.GroupResource(): "vm", kubevirt.VMIs.GroupResource(): "vmi", kubevirt.VMIMs.GroupResource(): "vmim",
	standin.Pods.GroupResource(): "pod", standin.VolumeAttachments.GroupResource(): "va", standin.Nodes.GroupResource(): "node",
}

// play is a cell with a VM that runs on node 1, and has one disk.
type play struct {
	*testbed.Cell
	t   *testing.T
	ctx context.Context
	kv  *kubevirt.KubeVirt
	vm  *kubevirt.VM
	// began is the last revision that belongs to the VM's start.
	began uint64
	// rendered spares comparing two versions of an object at each look.
	rendered map[uint64][]string
}

func newPlay(t *testing.T, nodes int, runStrategy string) *play {
	p := &play{Cell: testbed.NewCell(t, testbed.CellOptions{Nodes: nodes}), t: t, ctx: t.Context(), rendered: map[uint64][]string{}}
	var err error
	p.kv, err = kubevirt.Start(p.World, kubevirt.Options{Release: kubevirt.V1_7, Heartbeat: time.Minute})
	p.Must(err)
	claim := p.CreateClaim(testbed.Claim{Name: "root", Shared: true})
	p.vm, err = p.kv.CreateVM(p.ctx, kubevirt.VMOptions{Claims: []string{claim.Name}, RunStrategy: runStrategy})
	p.Must(err)
	p.began = p.Await("the VM to be ready", func(e testbed.Entry) bool {
		return e.Is(kubevirt.VMs, p.vm.Name) && slices.Contains(e.Changes(), "status.ready=true")
	}).Revision
	return p
}

func (p *play) node(n int) string { return p.Nodes[n-1] }

// run renders the journal as a recording would.
func (p *play) run() run {
	r, seen, last := run{end: map[string][]string{}}, numbers{}, map[string]testbed.Entry{}
	wordsOf := func(kind string, changes []string) []string {
		return words(kind, func(t term) (string, bool) {
			for _, item := range changes {
				if value, ok := strings.CutPrefix(item, t.path+"="); ok {
					if t.word == "state=" && value != "" {
						value = seen.of("vmim", value)
					}
					return strings.TrimPrefix(value, p.Unique("")), true
				}
			}
			return "", false
		})
	}
	for _, e := range p.Journal.Entries() {
		kind := kinds[e.Resource.GroupResource()]
		subject := kind
		switch kind {
		case "":
			continue
		case "node":
			subject = strings.TrimPrefix(e.Object.GetName(), p.Unique(""))
		case "va":
			subject = "va@" + strings.TrimPrefix(e.Object.(*storagev1.VolumeAttachment).Spec.NodeName, p.Unique(""))
		case "vmi", "vmim", "pod":
			subject = seen.of(kind, string(e.Object.GetUID()))
		}
		if last[subject] = e; e.Gone || kind == "node" {
			delete(last, subject)
		}
		if e.Revision <= p.began {
			continue
		}
		if p.rendered[e.Revision] == nil {
			p.rendered[e.Revision] = e.Changes()
		}
		said := p.rendered[e.Revision]
		if !e.Gone && e.Old != nil {
			said = wordsOf(kind, said)
		}
		r.history = append(r.history, slices.Concat(change{subject}, said, change{"by=" + e.Writer()}))
	}
	for subject, e := range last {
		e.Old = &metav1.ObjectMeta{}
		r.end[subject] = wordsOf(kinds[e.Resource.GroupResource()], e.Changes())
	}
	return r
}

func (p *play) await(order string) {
	p.t.Helper()
	p.Eventually(order, func() error { return p.run().inOrder(order) })
}

// pass lets time go by for KubeVirt, and wakes all its controllers. It then plays
// out the longest of the recorded delays, so that what must not happen has had its
// chance. On a slow machine that makes a test weaker, and never fails it.
func (p *play) pass(d time.Duration) {
	p.t.Helper()
	p.kv.Skip(d)
	p.Must(p.Sleep(p.ctx, 5*time.Second))
}

func (p *play) patch(resource schema.GroupVersionResource, namespace, name, patch string) {
	p.t.Helper()
	_, err := p.Dynamic.Resource(resource).Namespace(namespace).Patch(p.ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	p.Must(err)
}

func (p *play) migrate(to int, holdAt kubevirt.Point) *kubevirt.Migration {
	p.t.Helper()
	m, err := p.vm.Migrate(p.ctx, kubevirt.MigrateOptions{To: p.node(to), HoldAt: holdAt})
	p.Must(err)
	return m
}

// abortAt deletes a migration to node 2 that has got to a point, after a fault.
func (p *play) abortAt(point kubevirt.Point, faults ...func()) *kubevirt.Migration {
	p.t.Helper()
	m := p.migrate(2, point)
	for _, fault := range faults {
		fault()
	}
	p.Must(m.Delete(p.ctx))
	p.await("vmim1 abortRequested")
	return m
}

func (p *play) silence(node int) func() { return func() { p.kv.SilenceHandler(p.node(node)) } }
func (p *play) kill(node int) func()    { return p.Machine(p.node(node)).PowerOff }

// giveUpOn skips to where Kubernetes has tainted a dead node.
func (p *play) giveUpOn(node int) {
	p.t.Helper()
	p.MarkUnknown(p.node(node))
	p.Await("the node's taint", func(e testbed.Entry) bool {
		return e.Is(standin.Nodes, p.node(node)) && slices.ContainsFunc(e.Object.(*corev1.Node).Spec.Taints, func(taint corev1.Taint) bool {
			return taint.Key == corev1.TaintNodeUnreachable
		})
	})
}

// runOut skips the five minutes for which pods tolerate a dead node, with a taint
// that none tolerates. Kubernetes would ignore a shorter toleration once it has
// scheduled the eviction.
func (p *play) runOut(node int) {
	p.t.Helper()
	p.kubectl("taint", "node", p.node(node), "testbed.belay.test/run-out:NoExecute")
}

func (p *play) deletePod(pod *corev1.Pod) {
	p.t.Helper()
	p.Must(p.Kube.CoreV1().Pods(p.Namespace).Delete(p.ctx, pod.Name, metav1.DeleteOptions{}))
}

func (p *play) forceDelete(pod *corev1.Pod) {
	p.t.Helper()
	p.Must(p.Kube.CoreV1().Pods(p.Namespace).Delete(p.ctx, pod.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64)}))
}

func (p *play) kubectl(args ...string) {
	p.t.Helper()
	_, err := p.Kubectl(args...)
	p.Must(err)
}

func (p *play) refused(err error, want string) {
	p.t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		p.t.Errorf("got %v, want the refusal %q", err, want)
	}
}

// nextEvacuation waits, heartbeat after heartbeat, for one more migration to get
// to a point where the VM is held.
func (p *play) nextEvacuation(point kubevirt.Point, known ...*kubevirt.Migration) *kubevirt.Migration {
	p.t.Helper()
	p.Until("an evacuation", func() bool {
		p.kv.Skip(0)
		_, made := p.run().end[fmt.Sprint("vmim", len(known)+1)]
		return made
	})
	m, err := p.vm.AwaitMigration(p.ctx, known...)
	p.Must(err)
	p.Must(m.Await(p.ctx, point))
	return m
}

// abortEvacuations deletes each of the next evacuations at a point.
func (p *play) abortEvacuations(count int, point kubevirt.Point) (aborted []*kubevirt.Migration) {
	p.t.Helper()
	for range count {
		m := p.nextEvacuation(point, aborted...)
		p.Must(m.Delete(p.ctx))
		aborted = append(aborted, m)
	}
	return aborted
}
