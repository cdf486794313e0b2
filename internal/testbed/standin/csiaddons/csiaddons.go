// Package csiaddons plays csi-addons v0.14 and a Ceph-like driver behind it, for one world:
// its NetworkFence controller, its sidecars' CSIAddonsNodes, and the backend's blocklist.
//
// As with Ceph, a detach takes nothing from a node that cannot hear of it. Only the
// blocklist does, and deleting a NetworkFence leaves that as it is.
package csiaddons

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Upstream's names.
const (
	Driver    = "rbd.csi.ceph.com"
	finalizer = "csiaddons.openshift.io/network-fence"
)

// csi-addons' resources.
var (
	groupVersion = schema.GroupVersion{Group: "csiaddons.openshift.io", Version: "v1alpha1"}

	Fences   = groupVersion.WithResource("networkfences")
	Classes  = groupVersion.WithResource("networkfenceclasses")
	Sidecars = groupVersion.WithResource("csiaddonsnodes")
)

// Addons is one installation. The world needs the "csiaddons" CRDs.
type Addons struct {
	// Class is the name of its NetworkFenceClass.
	Class string

	w      *standin.World
	client dynamic.Interface
	runner *standin.Runner

	mu        sync.Mutex
	call      func(ctx context.Context, state string) error
	blocklist map[string]bool
	// mapped are the volumes that each node has open, and boots the boot in which it did.
	mapped map[string][]string
	boots  map[string]string
	// answered is the generation of each fence that needs no more calls.
	answered map[string]int64
}

// Start installs the class and a sidecar on each node.
func Start(w *standin.World) (*Addons, error) {
	a := &Addons{
		Class: w.Unique("ceph"), w: w, client: w.As("csi-addons").Dynamic,
		blocklist: map[string]bool{}, mapped: map[string][]string{}, boots: map[string]string{}, answered: map[string]int64{},
	}
	class := object("NetworkFenceClass", a.Class, map[string]any{"provisioner": Driver, "parameters": map[string]any{"clusterID": w.Name}})
	if _, err := a.client.Resource(Classes).Create(w.Context(), class, metav1.CreateOptions{}); err != nil {
		return nil, err
	}
	for _, node := range w.Nodes {
		if err := a.Report(node, a.Address(node)); err != nil {
			return nil, err
		}
	}
	w.SetDriver(Driver, a)
	a.runner = w.NewRunner("csi-addons", a.sync)
	_, err := w.Watch(Fences, func(event standin.Event) { a.runner.Add(event.Object.GetName()) })
	return a, err
}

func object(kind, name string, spec map[string]any) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": groupVersion.String(), "kind": kind, "metadata": map[string]any{"name": name}, "spec": spec,
	}}
}

// Address is the node's on the storage network, which the Node does not show. No two
// worlds share one.
func (a *Addons) Address(node string) string {
	sum := crc32.ChecksumIEEE([]byte(a.w.Name))
	return fmt.Sprintf("2001:db8:%x:%x::%d/128", sum>>16, sum&0xffff, slices.Index(a.w.Nodes, node)+1)
}

// Report replaces the node's CSIAddonsNode. With no address it only deletes it, as the
// controller does once it cannot reach the sidecar.
func (a *Addons) Report(node string, cidrs ...string) error {
	ctx, sidecars := a.w.Context(), a.client.Resource(Sidecars).Namespace(a.w.LonghornNamespace)
	if err := sidecars.Delete(ctx, node, metav1.DeleteOptions{}); len(cidrs) == 0 || err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	driver := map[string]any{"name": Driver, "nodeID": node, "endpoint": "pod://plugin-" + node}
	sidecar, err := sidecars.Create(ctx, object("CSIAddonsNode", node, map[string]any{"driver": driver}), metav1.CreateOptions{})
	if err != nil {
		return err
	}
	sidecar.Object["status"] = map[string]any{"state": "Connected", "networkFenceClientStatus": []any{
		map[string]any{"networkFenceClassName": a.Class, "ClientDetails": []any{map[string]any{"id": a.w.Name, "cidrs": cidrs}}},
	}}
	_, err = sidecars.UpdateStatus(ctx, sidecar, metav1.UpdateOptions{})
	return err
}

// OnCall sets what goes before each call to the driver. It may block, or fail the call.
func (a *Addons) OnCall(call func(ctx context.Context, state string) error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.call = call
}

// Blocked reports whether the backend refuses the node.
func (a *Addons) Blocked(node string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.blocklist[a.Address(node)]
}

func (a *Addons) sync(ctx context.Context, name string) (time.Duration, error) {
	fences := a.client.Resource(Fences)
	fence, err := fences.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	class, _, _ := unstructured.NestedString(fence.Object, "spec", "networkFenceClassName")
	a.mu.Lock()
	call, answered := a.call, a.answered[string(fence.GetUID())] == fence.GetGeneration()
	a.mu.Unlock()
	switch deleting := fence.GetDeletionTimestamp() != nil; {
	case class != a.Class || answered:
		return 0, nil
	case deleting == slices.Contains(fence.GetFinalizers(), finalizer):
		if fence.SetFinalizers([]string{finalizer}); deleting {
			fence.SetFinalizers(nil)
		}
		_, err := fences.Update(ctx, fence, metav1.UpdateOptions{})
		return 0, err
	case deleting:
		return 0, nil
	}

	state, _, _ := unstructured.NestedString(fence.Object, "spec", "fenceState")
	cidrs, _, _ := unstructured.NestedStringSlice(fence.Object, "spec", "cidrs")
	var failure error
	if call != nil {
		failure = call(ctx, state)
	}
	status := map[string]any{"result": "Succeeded", "message": map[string]string{"Fenced": "fencing", "Unfenced": "unfencing"}[state] + " operation successful"}
	if failure != nil {
		status = map[string]any{"result": "Failed", "message": failure.Error()}
	} else {
		a.block(cidrs, state == "Fenced")
	}
	fence.Object["status"] = status
	if _, err = fences.UpdateStatus(ctx, fence, metav1.UpdateOptions{}); err == nil && failure == nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.answered[string(fence.GetUID())] = fence.GetGeneration()
	}
	return 0, errors.Join(failure, err)
}

func (a *Addons) block(cidrs []string, blocked bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, cidr := range cidrs {
		a.blocklist[cidr] = blocked
	}
	for _, node := range a.w.Nodes {
		a.serve(node)
	}
}

// serve tells the Truth. A client that is let in again on the same boot goes on writing.
func (a *Addons) serve(node string) {
	machine := a.w.Machine(node)
	rebooted := !machine.Powered() || a.boots[node] != machine.BootID()
	for _, handle := range a.mapped[node] {
		if rebooted || a.blocklist[a.Address(node)] {
			a.w.Truth.Unserve(handle, node)
		} else {
			a.w.Truth.Serve(handle, node)
		}
	}
	if rebooted {
		a.mapped[node], a.boots[node] = nil, machine.BootID()
	}
}

// Publish implements standin.Driver.
func (a *Addons) Publish(_ context.Context, volume *corev1.PersistentVolume, node string) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.serve(node)
	a.mapped[node] = append(a.mapped[node], volume.Spec.CSI.VolumeHandle)
	a.serve(node)
	return nil
}

// Unpublish implements standin.Driver.
func (a *Addons) Unpublish(_ context.Context, volume *corev1.PersistentVolume, node string) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if handle := volume.Spec.CSI.VolumeHandle; a.w.Connected(node) {
		a.mapped[node] = slices.DeleteFunc(a.mapped[node], func(other string) bool { return other == handle })
		a.w.Truth.Unserve(handle, node)
	}
	a.serve(node)
	return nil
}
