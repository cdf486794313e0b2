package backups

import (
	"context"
	"encoding/json"
	"errors"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

const harvester, snapshotter, provisioner = "harvester", "csi-snapshotter", "csi-provisioner"

// api reads and writes one resource as its usual author.
type api[Spec, Status any] struct {
	client dynamic.ResourceInterface
	kind   schema.GroupVersionKind
}

type apis struct {
	backups   api[backupSpec, backupStatus]
	restores  api[restoreSpec, restoreStatus]
	vms       api[machineSpec, machineStatus]
	snapshots api[snapshotSpec, snapshotStatus]
	contents  api[contentSpec, contentStatus]
	uploads   api[uploadSpec, uploadStatus]
	tickets   api[longhorn.AttachmentSpec, longhorn.AttachmentStatus]
}

func newAPIs(w *standin.World) (a apis) {
	a.backups.bind(w.As(harvester), Backups, "VirtualMachineBackup", w.Namespace)
	a.restores.bind(w.As(harvester), Restores, "VirtualMachineRestore", w.Namespace)
	a.vms.bind(w.As(harvester), vms, "VirtualMachine", w.Namespace)
	a.snapshots.bind(w.As(snapshotter), Snapshots, "VolumeSnapshot", w.Namespace)
	a.contents.bind(w.As(snapshotter), Contents, "VolumeSnapshotContent", "")
	a.uploads.bind(w.As(longhorn.Manager), Uploads, "Backup", w.LonghornNamespace)
	a.tickets.bind(w.As(longhorn.Manager), longhorn.Attachments, "VolumeAttachment", w.LonghornNamespace)
	return a
}

func (a *api[Spec, Status]) bind(as standin.Clients, resource schema.GroupVersionResource, kind, namespace string) {
	a.client, a.kind = as.Dynamic.Resource(resource).Namespace(namespace), resource.GroupVersion().WithKind(kind)
}

func (a api[Spec, Status]) list(ctx context.Context, selector string) ([]*object[Spec, Status], error) {
	list, err := a.client.List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, err
	}
	objects := make([]*object[Spec, Status], len(list.Items))
	for i := range list.Items {
		if objects[i], err = longhorn.Decode[object[Spec, Status]](&list.Items[i]); err != nil {
			return nil, err
		}
	}
	return objects, nil
}

// encode cannot fail for this package's types.
func (a api[Spec, Status]) encode(o *object[Spec, Status]) *unstructured.Unstructured {
	fields, _ := runtime.DefaultUnstructuredConverter.ToUnstructured(o)
	encoded := &unstructured.Unstructured{Object: fields}
	encoded.SetGroupVersionKind(a.kind)
	return encoded
}

func (a api[Spec, Status]) create(name Move, o *object[Spec, Status]) []move {
	return []move{{name, func(ctx context.Context) error {
		_, err := a.client.Create(ctx, a.encode(o), metav1.CreateOptions{})
		return err
	}}}
}

// update is no move if the edit changes nothing. It fails if the object has
// changed since it was read.
func (a api[Spec, Status]) update(name Move, o *object[Spec, Status], edit func(*object[Spec, Status]), subresource ...string) []move {
	edited := clone(o)
	if edit(edited); reflect.DeepEqual(clone(o), edited) {
		return nil
	}
	return []move{{name, func(ctx context.Context) error {
		_, err := a.client.Update(ctx, a.encode(edited), metav1.UpdateOptions{}, subresource...)
		return err
	}}}
}

func (a api[Spec, Status]) setStatus(name Move, o *object[Spec, Status], status Status) []move {
	return a.update(name, o, func(o *object[Spec, Status]) { o.Status = status }, "status")
}

func (a api[Spec, Status]) protect(o *object[Spec, Status], finalizer string) []move {
	if slices.Contains(o.Finalizers, finalizer) {
		return nil
	}
	return a.update("add a finalizer", o, func(o *object[Spec, Status]) { o.Finalizers = append(o.Finalizers, finalizer) })
}

func (a api[Spec, Status]) release(name Move, o *object[Spec, Status], finalizer string) []move {
	return a.update(name, o, func(o *object[Spec, Status]) {
		o.Finalizers = slices.DeleteFunc(o.Finalizers, func(f string) bool { return f == finalizer })
	})
}

func (a api[Spec, Status]) remove(o *object[Spec, Status]) []move {
	if o == nil || o.Deleting() {
		return nil
	}
	return []move{{Move("delete a " + a.kind.Kind), func(ctx context.Context) error { return a.client.Delete(ctx, o.Name, metav1.DeleteOptions{}) }}}
}

func (a api[Spec, Status]) owning(o *object[Spec, Status]) []metav1.OwnerReference {
	return []metav1.OwnerReference{{APIVersion: a.kind.GroupVersion().String(), Kind: a.kind.Kind, Name: o.Name, UID: o.UID, Controller: ptr.To(true)}}
}

func clone[T any](o *T) *T {
	copied := new(T)
	text, _ := json.Marshal(o)
	_ = json.Unmarshal(text, copied)
	return copied
}

// state is the world as one step reads it.
type state struct {
	w   *standin.World
	api apis

	targetDown, handleLost bool

	backups   []*backup
	restores  []*restore
	vms       []*machine
	snapshots []*snapshot
	contents  []*content
	uploads   []*upload
	tickets   []*longhorn.Attachment
	// These come from caches, whose changes wake the stand-in.
	claims  []*corev1.PersistentVolumeClaim
	volumes []*corev1.PersistentVolume
}

func (c *Controllers) read(ctx context.Context) (*state, error) {
	s := &state{w: c.w, api: c.api}
	var errs [9]error
	s.backups, errs[0] = c.api.backups.list(ctx, "")
	s.snapshots, errs[1] = c.api.snapshots.list(ctx, "")
	s.contents, errs[2] = c.api.contents.list(ctx, standin.CellLabel+"="+c.w.Name)
	s.uploads, errs[3] = c.api.uploads.list(ctx, "")
	if len(s.uploads) > 0 {
		s.tickets, errs[4] = c.api.tickets.list(ctx, "")
	}
	s.claims, errs[5] = cached[*corev1.PersistentVolumeClaim](c.w, standin.Claims)
	s.volumes, errs[6] = cached[*corev1.PersistentVolume](c.w, standin.PersistentVolumes)
	if known, _ := cached[*unstructured.Unstructured](c.w, Restores); len(known) > 0 {
		s.restores, errs[7] = c.api.restores.list(ctx, "")
	}
	if len(s.restores) > 0 || slices.ContainsFunc(s.backups, func(b *backup) bool { return b.Status.Source == nil }) {
		s.vms, errs[8] = c.api.vms.list(ctx, "")
	}
	return s, errors.Join(errs[:]...)
}

func cached[T metav1.Object](w *standin.World, resource schema.GroupVersionResource) (owned []T, err error) {
	informer, err := w.Informer(resource)
	if err != nil {
		return nil, err
	}
	all, err := informer.Lister().List(labels.Everything())
	for _, item := range all {
		if o, ok := item.(T); ok && w.Owns(o) {
			owned = append(owned, o)
		}
	}
	return owned, err
}

func find[T any](objects []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(objects, match); i >= 0 {
		return objects[i]
	}
	return nil
}

func named[T any, P interface {
	*T
	GetName() string
}](objects []*T, name string) *T {
	return find(objects, func(o *T) bool { return P(o).GetName() == name })
}

// first returns the earliest move of a sequence that is due. Holding that move
// holds those after it.
func first(sequence ...[]move) []move {
	for _, moves := range sequence {
		if len(moves) > 0 {
			return moves
		}
	}
	return nil
}

func each[T any](objects []*T, sync func(*T) []move) (moves []move) {
	for _, o := range objects {
		moves = append(moves, sync(o)...)
	}
	return moves
}

// volumeOf returns a claim's CSI volume, or nil.
func (s *state) volumeOf(claim string) *corev1.CSIPersistentVolumeSource {
	if pvc := named(s.claims, claim); pvc != nil {
		if pv := named(s.volumes, pvc.Spec.VolumeName); pv != nil {
			return pv.Spec.CSI
		}
	}
	return nil
}
