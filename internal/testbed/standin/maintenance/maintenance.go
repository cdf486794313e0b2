// Package maintenance plays Harvester's two controllers for maintenance mode, after their
// source in releases 1.3 to 1.8. The first stops VMs, cordons the node and drains it in
// one call, which goes on whatever becomes of the request. The second waits for the node
// to be empty.
//
// It leaves out the checks of control-plane nodes, of replicas and of affinities. Only a
// VM that KubeVirt says cannot migrate counts as non-migratable.
package maintenance

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// Author is who the stand-in writes as: the name of Harvester's program.
const Author = "harvester"

// Harvester's annotations and labels.
const (
	Requested = "harvesterhci.io/drain-requested"
	Forced    = "harvesterhci.io/drain-forced"
	Status    = "harvesterhci.io/maintain-status"

	Strategy    = "harvesterhci.io/maintain-mode-strategy"
	StoppedFor  = "harvesterhci.io/maintain-mode-strategy-node-name"
	RunStrategy = "harvesterhci.io/vmRunStrategy"
)

// The values of Strategy that stop a VM.
const (
	Shutdown            = "Shutdown"
	RestartAfterEnable  = "ShutdownAndRestartAfterEnable"
	RestartAfterDisable = "ShutdownAndRestartAfterDisable"
)

// Point is a place where a maintenance can be held, with the Node already read.
type Point string

// The points, in order.
const (
	BeforeStop      Point = "BeforeStop"
	BeforeCordon    Point = "BeforeCordon"
	BeforeEviction  Point = "BeforeEviction"
	BeforeRunning   Point = "BeforeRunning"
	BeforeCompleted Point = "BeforeCompleted"
)

// Options choose how Harvester behaves. Its durations are not scaled.
type Options struct {
	// Minor is the release, from 3 to 8, which is the default. 1.3 knows no strategies,
	// and from 1.7 a request that is not forced is dropped if a VM cannot migrate.
	Minor int
	// Retry is the pause after a refused eviction: by default a scaled five seconds.
	Retry time.Duration
}

// Harvester is a running stand-in.
type Harvester struct {
	standin.Clients
	world *standin.World
	opts  Options

	mu            sync.Mutex
	held, reached map[Point]bool
	// giveUp ends the attempt at a drain that is running, and is nil if none is.
	giveUp context.CancelFunc
}

// Start runs the controllers for the world's nodes, until the world ends.
func Start(w *standin.World, opts Options) (*Harvester, error) {
	opts.Minor, opts.Retry = cmp.Or(opts.Minor, 8), cmp.Or(opts.Retry, w.Scaled(5*time.Second))
	h := &Harvester{Clients: w.As(Author), world: w, opts: opts, held: map[Point]bool{}, reached: map[Point]bool{}}
	runner := w.NewRunner(Author, h.reconcile)
	_, err := w.Watch(standin.Nodes, func(event standin.Event) { runner.Add(event.Object.GetName()) })
	return h, err
}

// Enable is the API's action enableMaintenanceMode.
func (h *Harvester) Enable(ctx context.Context, node string, force bool) error {
	request := map[string]string{Requested: "true"}
	if force {
		request[Forced] = "true"
	}
	patch, _ := json.Marshal(map[string]any{"metadata": map[string]any{"annotations": request}})
	return h.patch(ctx, node, patch)
}

func (h *Harvester) patch(ctx context.Context, node string, patch []byte) error {
	_, err := h.Kube.CoreV1().Nodes().Patch(ctx, node, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

func (h *Harvester) locked(do func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	do()
}

// Hold stops maintenances at a point, until released.
func (h *Harvester) Hold(point Point) (release func()) {
	h.locked(func() { h.held[point] = true })
	return func() { h.locked(func() { h.held[point] = false }) }
}

// At reports whether a maintenance waits at the point.
func (h *Harvester) At(point Point) (reached bool) {
	h.locked(func() { reached = h.reached[point] })
	return reached
}

// Draining reports whether an attempt at a drain is running.
func (h *Harvester) Draining() (running bool) {
	h.locked(func() { running = h.giveUp != nil })
	return running
}

// TimeOut has that attempt reach its timeout of four minutes now.
func (h *Harvester) TimeOut() {
	h.locked(func() {
		if h.giveUp != nil {
			h.giveUp()
		}
	})
}

func (h *Harvester) pass(ctx context.Context, point Point) {
	_ = wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, func(context.Context) (free bool, _ error) {
		h.locked(func() { h.reached[point], free = h.held[point], !h.held[point] })
		return free, nil
	})
}

func (h *Harvester) reconcile(ctx context.Context, name string) (time.Duration, error) {
	node, err := h.Kube.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return 0, ignoreGone(err)
	}
	if _, requested := node.Annotations[Requested]; requested {
		return 0, h.enter(ctx, node)
	}
	if node.Annotations[Status] != "running" {
		return 0, nil
	}
	// Upstream looks again only when the Node changes, as it does at each heartbeat.
	return h.world.Scaled(5 * time.Second), h.complete(ctx, node)
}

func ignoreGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func (h *Harvester) guests(ctx context.Context, node string) ([]unstructured.Unstructured, error) {
	list, err := h.Dynamic.Resource(kubevirt.VMIs).List(ctx, metav1.ListOptions{LabelSelector: kubevirt.LabelNodeName + "=" + node})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

func (h *Harvester) labelledToStop(object metav1.Object) bool {
	return h.opts.Minor > 3 && strings.HasPrefix(object.GetLabels()[Strategy], Shutdown)
}

func immovable(vmi unstructured.Unstructured) bool {
	conditions, _, _ := unstructured.NestedSlice(vmi.Object, "status", "conditions")
	return slices.ContainsFunc(conditions, func(c any) bool {
		condition, _ := c.(map[string]any)
		return condition["type"] == "LiveMigratable" && condition["status"] == "False"
	})
}

// enter ends with an update of the Node as it was first read, which any change since
// makes fail: its own cordon too, so that the first drain is always followed by another.
func (h *Harvester) enter(ctx context.Context, node *corev1.Node) error {
	_, forced := node.Annotations[Forced]
	vmis, err := h.guests(ctx, node.Name)
	if err != nil {
		return err
	}
	if forced || h.opts.Minor < 7 || !slices.ContainsFunc(vmis, immovable) {
		stop := slices.DeleteFunc(vmis, func(vmi unstructured.Unstructured) bool {
			return forced && !immovable(vmi) || !forced && !h.labelledToStop(&vmi)
		})
		if err := h.stopAndDrain(ctx, node, stop, forced); err != nil {
			return err
		}
		h.pass(ctx, BeforeRunning)
		node.Annotations[Status] = "running"
	}
	delete(node.Annotations, Requested)
	delete(node.Annotations, Forced)
	_, err = h.Kube.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{})
	return err
}

func (h *Harvester) stopAndDrain(ctx context.Context, node *corev1.Node, stop []unstructured.Unstructured, forced bool) error {
	for _, vmi := range stop {
		if !forced && vmi.GetLabels()[Strategy] != Shutdown {
			if err := h.editVM(ctx, &vmi, func(vm *unstructured.Unstructured) {
				vm.SetAnnotations(labels.Merge(vm.GetAnnotations(), labels.Set{StoppedFor: node.Name}))
			}); err != nil {
				return err
			}
		}
	}
	h.pass(ctx, BeforeStop)
	for _, vmi := range stop {
		if err := h.editVM(ctx, &vmi, func(vm *unstructured.Unstructured) {
			// Another of its controllers has stored the strategy by now.
			if was, _, _ := unstructured.NestedString(vm.Object, "spec", "runStrategy"); was != kubevirt.Halted {
				vm.SetAnnotations(labels.Merge(vm.GetAnnotations(), labels.Set{RunStrategy: was}))
			}
			_ = unstructured.SetNestedField(vm.Object, kubevirt.Halted, "spec", "runStrategy")
		}); err != nil {
			return err
		}
	}
	h.pass(ctx, BeforeCordon)
	if !node.Spec.Unschedulable {
		if err := h.patch(ctx, node.Name, []byte(`{"spec":{"unschedulable":true}}`)); err != nil {
			return err
		}
		node.Spec.Unschedulable = true
	}
	return h.drain(ctx, node.Name)
}

func (h *Harvester) editVM(ctx context.Context, named metav1.Object, edit func(*unstructured.Unstructured)) error {
	vms := h.Dynamic.Resource(kubevirt.VMs).Namespace(named.GetNamespace())
	vm, err := vms.Get(ctx, named.GetName(), metav1.GetOptions{})
	if err == nil {
		edit(vm)
		_, err = vms.Update(ctx, vm, metav1.UpdateOptions{})
	}
	return ignoreGone(err)
}

// drain is kubectl's: it lists the pods once, and evicts each until it has gone.
func (h *Harvester) drain(ctx context.Context, node string) error {
	ctx, giveUp := context.WithTimeout(ctx, 240*time.Second)
	defer giveUp()
	h.locked(func() { h.giveUp = giveUp })
	defer h.locked(func() { h.giveUp = nil })
	pods, err := h.Kube.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + node, LabelSelector: "kubevirt.io!=hotplug-disk"})
	if err != nil {
		return err
	}
	h.pass(ctx, BeforeEviction)
	var evicting sync.WaitGroup
	failures := make([]error, len(pods.Items))
	for i, pod := range pods.Items {
		// Longhorn's pods are a DaemonSet's, or have a budget while they serve a volume. The
		// stand-in for Longhorn plays neither.
		if !h.labelledToStop(&pod) && pod.Namespace != h.world.LonghornNamespace {
			evicting.Go(func() { failures[i] = h.evict(ctx, &pod) })
		}
	}
	evicting.Wait()
	return errors.Join(failures...)
}

func (h *Harvester) evict(ctx context.Context, pod *corev1.Pod) error {
	pods := h.Kube.CoreV1().Pods(pod.Namespace)
	err := wait.PollUntilContextCancel(ctx, h.opts.Retry, true, func(context.Context) (bool, error) {
		// An eviction that was sent lands before the drain is seen to have ended.
		err := pods.EvictV1(h.world.Context(), &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}})
		if apierrors.IsTooManyRequests(err) {
			return false, nil
		}
		return true, ignoreGone(err)
	})
	if err != nil {
		return err
	}
	return wait.PollUntilContextCancel(ctx, h.world.Scaled(time.Second), true, func(ctx context.Context) (bool, error) {
		now, err := pods.Get(ctx, pod.Name, metav1.GetOptions{})
		return err != nil || now.UID != pod.UID, ignoreGone(err)
	})
}

func (h *Harvester) complete(ctx context.Context, node *corev1.Node) error {
	if vmis, err := h.guests(ctx, node.Name); err != nil || len(vmis) > 0 {
		return err
	}
	vms, err := h.Dynamic.Resource(kubevirt.VMs).List(ctx, metav1.ListOptions{LabelSelector: Strategy + "=" + RestartAfterEnable})
	if err != nil {
		return err
	}
	for _, vm := range vms.Items {
		if notes := vm.GetAnnotations(); notes[StoppedFor] == node.Name {
			_ = unstructured.SetNestedField(vm.Object, cmp.Or(notes[RunStrategy], kubevirt.RerunOnFailure), "spec", "runStrategy")
			delete(notes, StoppedFor)
			vm.SetAnnotations(notes)
			if _, err := h.Dynamic.Resource(kubevirt.VMs).Namespace(vm.GetNamespace()).Update(ctx, &vm, metav1.UpdateOptions{}); err != nil {
				return err
			}
		}
	}
	h.pass(ctx, BeforeCompleted)
	node.Annotations[Status] = "completed"
	_, err = h.Kube.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{})
	return err
}
