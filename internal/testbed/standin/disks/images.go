package disks

import (
	"context"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// The resources of an image.
var (
	Images        = schema.GroupVersionResource{Group: "harvesterhci.io", Version: "v1beta1", Resource: "virtualmachineimages"}
	BackingImages = longhorn.Volumes.GroupVersion().WithResource("backingimages")
	DataVolumes   = schema.GroupVersionResource{Group: "cdi.kubevirt.io", Version: "v1beta1", Resource: "datavolumes"}
)

const exportTicket = "bim-ds-controller"

// Imported reports whether Harvester has marked the image as imported.
func Imported(image *unstructured.Unstructured) bool {
	conditions, _, _ := unstructured.NestedSlice(image.Object, "status", "conditions")
	return len(conditions) > 0 && text(&unstructured.Unstructured{Object: conditions[0].(map[string]any)}, "status") == "True"
}

func (d *Disks) imageMoves(ctx context.Context, offer offer) error {
	images, imagesErr := d.list(ctx, Images, d.world.Namespace)
	backing, backingErr := d.list(ctx, BackingImages, d.world.LonghornNamespace)
	dataVolumes, dataVolumesErr := d.list(ctx, DataVolumes, d.world.Namespace)
	attachments, err := d.list(ctx, longhorn.Attachments, d.world.LonghornNamespace)
	if err := errors.Join(imagesErr, backingErr, dataVolumesErr, err); err != nil {
		return err
	}
	fileState := func(name string) string { return text(backing[name], "status", "diskFileStatusMap", "disk-1", "state") }
	for _, image := range images {
		name := "vmi-" + string(image.GetUID())
		resource, file, whole, finish := BackingImages, backing[name], fileState(name) == "ready", `{"status": {"diskFileStatusMap": {"disk-1": {"state": "ready"}}}}`
		if text(image, "spec", "backend") == "cdi" {
			resource, file, finish = DataVolumes, dataVolumes[image.GetName()], `{"status": {"phase": "Succeeded"}}`
			whole = text(file, "status", "phase") == "Succeeded"
		}
		switch {
		case whole && !Imported(image):
			// Harvester does this even to an image that it is deleting.
			offer(MarkImported, func() error { return d.mark(ctx, image, "True") })
		case image.GetDeletionTimestamp() != nil:
		case file == nil:
			offer(BeginImport, func() error { return d.beginImport(ctx, image, name) })
		case !whole:
			offer(FinishImport, func() error { return d.patch(ctx, resource, file, finish, "status") })
		}
		if image.GetDeletionTimestamp() != nil {
			offer(ReleaseImage, func() (err error) {
				if file != nil {
					err = d.delete(ctx, resource, file)
				}
				return errors.Join(err, d.patch(ctx, Images, image, `{"metadata": {"finalizers": null}}`))
			})
		}
	}
	for resource, files := range map[schema.GroupVersionResource]objects{BackingImages: backing, DataVolumes: dataVolumes} {
		for _, file := range files {
			if file.GetDeletionTimestamp() != nil {
				offer(DeleteFile, func() error { return d.patch(ctx, resource, file, `{"metadata": {"finalizers": null}}`) })
			}
		}
	}
	d.dropTickets(ctx, offer, attachments, exportTicket, func(name string) bool { return backing[name] != nil && fileState(name) != "ready" })
	return nil
}

func (d *Disks) mark(ctx context.Context, image *unstructured.Unstructured, status string) error {
	return d.patch(ctx, Images, image, fmt.Sprintf(`{"status": {"conditions": [{"type": "Imported", "status": %q}]}}`, status))
}

func (d *Disks) beginImport(ctx context.Context, image *unstructured.Unstructured, name string) error {
	guarded := fmt.Sprintf(`{"metadata": {"resourceVersion": %q, "finalizers": ["wrangler.cattle.io/vm-image-controller"]}}`, image.GetResourceVersion())
	if err := d.patch(ctx, Images, image, guarded); err != nil {
		return err
	}
	if text(image, "spec", "backend") == "cdi" {
		return errors.Join(d.mark(ctx, image, "Unknown"), d.create(ctx, DataVolumes, image.GetNamespace(),
			`{"kind": "DataVolume", "metadata": {"name": %q, "finalizers": ["cdi.kubevirt.io/dataVolumeFinalizer"]}, "spec": {}}`, image.GetName()))
	}
	if source := text(image, "spec", "pvcName"); source != "" {
		claim, err := d.client.Kube.CoreV1().PersistentVolumeClaims(image.GetNamespace()).Get(ctx, source, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if err := d.addTicket(ctx, claim.Spec.VolumeName, exportTicket, name); err != nil {
			return err
		}
	}
	return errors.Join(d.mark(ctx, image, "Unknown"), d.create(ctx, BackingImages, d.world.LonghornNamespace,
		`{"kind": "BackingImage", "metadata": {"name": %q, "finalizers": ["longhorn.io"], "annotations": {"harvesterhci.io/imageId": "%s/%s"}}}`,
		name, image.GetNamespace(), image.GetName()))
}
