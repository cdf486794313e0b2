// Package disks plays, after their source, what fills and resizes disks: the CSI
// provisioner and resizer with as much of Longhorn as they touch, Harvester's images, and
// Harvester 1.8's way of asking for a storage migration. It knows nothing of belay.
//
// It makes one move at a time, each from live reads, and any can be held. It attaches
// nothing, so do not run it beside the stand-in for Longhorn.
package disks

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// Move is one kind of step.
type Move string

// The moves, each operation's in order.
const (
	CreateVolume Move = "create Longhorn's volume"
	Provision    Move = "create the PersistentVolume"
	BeginCopy    Move = "begin the copy"
	FinishCopy   Move = "finish the copy"
	DeleteVolume Move = "delete a released volume"
	DropTicket   Move = "drop the source's ticket"

	AcceptSize  Move = "accept the new size"
	Grow        Move = "grow"
	ResizeClaim Move = "report the size on the claim"

	BeginImport  Move = "begin the import"
	FinishImport Move = "finish the file"
	MarkImported Move = "mark the image as imported"
	ReleaseImage Move = "release a deleted image"
	DeleteFile   Move = "delete the file"
)

// Disks is a running stand-in.
type Disks struct {
	// Class is Longhorn's StorageClass.
	Class string

	world  *standin.World
	client standin.Clients
	runner *standin.Runner

	// mu is held for the length of a move.
	mu   sync.Mutex
	held map[Move]bool
	// provisioning holds the claims whose volume has been asked for. It is finished
	// even if the claim goes.
	provisioning map[types.UID]*corev1.PersistentVolumeClaim
	images       bool
}

// Start plays volumes and, on a control plane with the CRDs "images" and "cdi", also images.
func Start(w *standin.World, images bool) (*Disks, error) {
	d := &Disks{
		Class: w.Unique("longhorn"), world: w, client: w.As("disks"), images: images,
		held: map[Move]bool{}, provisioning: map[types.UID]*corev1.PersistentVolumeClaim{},
	}
	_, err := d.client.Kube.StorageV1().StorageClasses().Create(w.Context(), &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: d.Class}, Provisioner: longhorn.Driver, AllowVolumeExpansion: ptr.To(true),
	}, metav1.CreateOptions{})
	failures := []error{err, d.create(w.Context(), longhorn.Nodes, w.LonghornNamespace, `{"kind": "Node", "metadata": {"name": "node-1"}}`)}
	d.runner = w.NewRunner("disks", func(ctx context.Context, _ string) (time.Duration, error) { return 0, d.Settle(ctx) })
	watched := []schema.GroupVersionResource{standin.Claims, standin.PersistentVolumes}
	if images {
		watched = append(watched, Images)
	}
	for _, resource := range watched {
		_, err := w.Watch(resource, func(standin.Event) { d.runner.Add("") })
		failures = append(failures, err)
	}
	return d, errors.Join(failures...)
}

// Hold keeps a move from being made, until released.
func (d *Disks) Hold(move Move) (release func()) {
	set := func(held bool) {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.held[move] = held
		d.runner.Add("")
	}
	set(true)
	return func() { set(false) }
}

// Settle makes moves until none is left that is not held.
func (d *Disks) Settle(ctx context.Context) error {
	for {
		if made, err := d.step(ctx); !made || err != nil {
			return err
		}
	}
}

// offer proposes a move. The first that is not held is made.
type offer func(Move, func() error)

func (d *Disks) step(ctx context.Context) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var chosen func() error
	choose := func(move Move, do func() error) {
		if chosen == nil && !d.held[move] {
			chosen = do
		}
	}
	offers := d.volumeMoves
	if d.images {
		offers = func(ctx context.Context, o offer) error {
			return errors.Join(d.volumeMoves(ctx, o), d.imageMoves(ctx, o))
		}
	}
	if err := offers(ctx, choose); err != nil || chosen == nil {
		return false, err
	}
	return true, chosen()
}

type objects map[string]*unstructured.Unstructured

func (d *Disks) list(ctx context.Context, resource schema.GroupVersionResource, namespace string) (objects, error) {
	list, err := d.client.Dynamic.Resource(resource).Namespace(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	found := objects{}
	for i := range list.Items {
		found[list.Items[i].GetName()] = &list.Items[i]
	}
	return found, nil
}

func text(obj *unstructured.Unstructured, path ...string) string {
	if obj == nil {
		return ""
	}
	value, _, _ := unstructured.NestedString(obj.Object, path...)
	return value
}

func (d *Disks) create(ctx context.Context, resource schema.GroupVersionResource, namespace, format string, args ...any) error {
	obj := &unstructured.Unstructured{}
	if err := obj.UnmarshalJSON(fmt.Appendf(nil, format, args...)); err != nil {
		return err
	}
	obj.SetAPIVersion(resource.GroupVersion().String())
	_, err := d.client.Dynamic.Resource(resource).Namespace(namespace).Create(ctx, obj, metav1.CreateOptions{})
	return err
}

func (d *Disks) patch(ctx context.Context, resource schema.GroupVersionResource, obj metav1.Object, patch string, subresource ...string) error {
	_, err := d.client.Dynamic.Resource(resource).Namespace(obj.GetNamespace()).Patch(ctx, obj.GetName(), types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	return err
}

func (d *Disks) delete(ctx context.Context, resource schema.GroupVersionResource, obj metav1.Object) error {
	return d.client.Dynamic.Resource(resource).Namespace(obj.GetNamespace()).Delete(ctx, obj.GetName(), metav1.DeleteOptions{})
}
