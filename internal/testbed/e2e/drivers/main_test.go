// These tests run the fencing drivers, alone and under failover, on the real
// control plane.
package drivers_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/e2e/drivers/rig"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

func TestMain(m *testing.M) {
	rig.FindAgents()
	testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt", "medik8s", "inventory"}})
}

const lockNamespace = "medik8s-leases"

// scene is a cell whose first node is to be fenced. The cell checks after every
// write that no disk has two writers, and that belay deletes no running guest's pod.
type scene struct {
	*testbed.Cell
	t        *testing.T
	victim   string
	hardware *hardware
	// store is an operator's, and accepts any evidence.
	store *fencing.Store
	disk  testbed.Claim
}

func newScene(t *testing.T, nodes int) *scene {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: nodes, Scale: 0.01, Heartbeat: time.Second})
	s := &scene{Cell: cell, t: t, victim: cell.Nodes[0], hardware: &hardware{node: cell.Machine(cell.Nodes[0])}}
	var err error
	s.store, err = fencing.NewStore(belay.Host{Client: s.Dynamic}, fencing.StoreOptions{Namespace: s.EvidenceNamespace, AllowAssumed: true})
	s.Must(err)
	return s
}

// hardware is the victim's. Once it is powered on, it boots for as long as the
// test likes.
type hardware struct {
	rig.Machine
	node *standin.Machine
	// onPower, if set, is called at each power-on.
	onPower func()
}

func (h *hardware) PowerOff() {
	h.node.PowerOff()
	h.Machine.PowerOff()
}

func (h *hardware) PowerOn() {
	h.Machine.PowerOn()
	if h.onPower != nil {
		h.onPower()
	}
}

// withGuest starts a one-pod StatefulSet on the victim, with a ReadWriteOnce disk.
func (s *scene) withGuest() *scene {
	s.disk = s.CreateClaim(testbed.Claim{Name: "data"})
	pod := testbed.AsGuest(s.NewPod("", "", s.disk.Name))
	pod.Labels = map[string]string{"app": "db"}
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{Weight: 100, Preference: corev1.NodeSelectorTerm{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{s.victim}}},
		}}},
	}}
	// A new node is tainted, and the scheduler must have seen that lifted.
	probe := s.NewPod("probe", "")
	probe.Spec.NodeSelector = map[string]string{corev1.LabelHostname: s.victim}
	s.RunPod(probe)
	_, err := s.Kube.AppsV1().StatefulSets(s.Namespace).Create(s.Context(), &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec},
		},
	}, metav1.CreateOptions{})
	s.Must(err)
	s.Until("the guest to run on the victim", func() bool { return s.runsOn() == s.victim })
	return s
}

// runsOn returns the node of the guest, if that alone has its disk.
func (s *scene) runsOn() string {
	if guests := s.Truth.Guests(); len(guests) == 1 && slices.Equal(s.Truth.Served(s.disk.Handle), []string{guests[0].Node}) {
		return guests[0].Node
	}
	return ""
}

func (s *scene) awaitMoved() {
	s.t.Helper()
	s.Until("the guest to run elsewhere", func() bool {
		node := s.runsOn()
		return node != "" && node != s.victim
	})
}

// isolate cuts a node off, and skips the time that Kubernetes takes to notice.
func (s *scene) isolate(node string) {
	s.Machine(node).CutOff()
	s.MarkUnknown(node)
}

// finishBoot lets the victim's kubelet start, and report its new boot ID.
func (s *scene) finishBoot() {
	s.hardware.node.PowerOn()
	for s.Context().Err() == nil {
		node, err := s.Kube.CoreV1().Nodes().Get(s.Context(), s.victim, metav1.GetOptions{})
		if err == nil && node.Status.NodeInfo.BootID == s.hardware.node.BootID() {
			return
		}
		_ = s.Sleep(s.Context(), 2*time.Second)
	}
}

// awaitClosed waits until nothing is left of a failover.
func (s *scene) awaitClosed() {
	s.t.Helper()
	s.Eventually("the victim to be back in service", func() error {
		if taints := s.target().Node.Spec.Taints; len(taints) > 0 {
			return fmt.Errorf("it has the taints %v", taints)
		}
		return nil
	})
	configMaps := corev1.SchemeGroupVersion.WithResource("configmaps")
	s.AwaitGone(configMaps, s.EvidenceNamespace, "failover."+s.victim)
	s.AwaitGone(configMaps, s.EvidenceNamespace, s.victim)
	s.AwaitGone(standin.Leases, lockNamespace, "node-"+s.victim)
}

func (s *scene) target() fencing.Target {
	s.t.Helper()
	target, err := s.store.Target(s.Context(), s.victim)
	if target == nil {
		s.t.Fatalf("cannot read the victim: %v", err)
	}
	return *target
}

func (s *scene) patchNode(name, patch string) {
	s.t.Helper()
	_, err := s.Kube.CoreV1().Nodes().Patch(s.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	s.Must(err)
}

func (s *scene) wantEvidence(method string, state fencing.State, strength fencing.Strength) {
	s.t.Helper()
	got, err := s.store.Evidence(s.Context(), s.victim)
	if got == nil || got.Method != method || got.State != state || got.Strength != strength {
		s.t.Fatalf("the evidence is %v, %v; want %s, %s, by %s", got, err, state, strength, method)
	}
}

func (s *scene) wantStops(want int) {
	s.t.Helper()
	if got := s.hardware.Stops(); got != want {
		s.t.Fatalf("the victim was stopped %d times, want %d", got, want)
	}
}

// wantNothingForced checks that belay stored no evidence, and wrote to no Node or pod.
func (s *scene) wantNothingForced() {
	s.t.Helper()
	for _, w := range s.Writes() {
		evidence := w.Resource.Resource == "configmaps" && w.Name == s.victim
		if evidence || w.Resource == standin.Nodes || w.Resource == standin.Pods {
			s.t.Fatalf("belay sent %s", w)
		}
	}
}

// background runs a loop until the test ends, or until it is stopped.
func (s *scene) background(loop func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(s.Context())
	var running sync.WaitGroup
	running.Go(func() {
		if err := loop(ctx); err != nil && ctx.Err() == nil {
			s.t.Error(err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	s.t.Cleanup(stop)
	return stop
}
