package storage

import (
	"context"

	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

const factBackend = "backend"

var backingImages = kube.Resource[longhorn.BackingImage]{GVR: longhorn.BackingImages.GVR, Kind: longhorn.BackingImages.Kind, Mirror: kube.OneNamespace}

func observeImport(ctx context.Context, c *kube.Client, seen operation.Seen[harvester.Image]) (status operation.Status, err error) {
	image, backend := seen.Object, seen.Facts[factBackend]
	// Harvester can still mark an image as imported while it deletes it.
	present := image != nil && !deleting(image)
	switch {
	case !present && seen.Token.State == "":
		return operation.Status{Finished: "has been deleted"}, nil
	case present && image.Is("Imported"):
		return operation.Status{Finished: "has been imported"}, nil
	case present && image.Labels[harvester.LabelUpgrade] != "":
		return operation.Status{Finished: "belongs to an upgrade"}, nil
	case present && image.Spec.SourceType == "restore":
		return operation.Status{Finished: "comes from the backup target, where Harvester would delete its record"}, nil
	case present && image.Is("RetryLimitExceeded"):
		return operation.Status{Finished: "has failed, and Harvester has stopped trying", Lost: true}, nil
	case image != nil:
		backend = image.Spec.Backend
	}
	observe := observeBackingImage
	if backend == harvester.BackendCDI {
		observe = observeDataVolume
	}
	file, err := observe(ctx, c, seen)
	if present && file.whole {
		status.Committed, status.TooLate.Remedy = "its file is whole", "Let Harvester mark it as imported. If you do not want the image, delete it yourself."
	}
	status.Facts = map[string]string{factBackend: backend}
	status.Undo = func(ctx context.Context) (u operation.Undo, err error) {
		switch {
		case present:
			u.Delete(described(harvester.Images), image, "its import was cancelled before it finished")
		case image != nil:
			remains(&u, harvester.Images, image, "Check Harvester's controller.")
		default:
			err = file.awaitGone(ctx, &u)
		}
		return u, err
	}
	return status, err
}

// imageFile is where an image's data goes.
type imageFile struct {
	whole     bool
	awaitGone func(context.Context, *operation.Undo) error
}

func observeBackingImage(ctx context.Context, c *kube.Client, seen operation.Seen[harvester.Image]) (file imageFile, err error) {
	uid, _ := leases.SplitUID(seen.Subject.UID)
	name := harvester.BackingImageName(uid)
	backing, err := backingImages.Get(ctx, c, c.LonghornNamespace, name)
	if backing == nil && err == nil {
		err = checkLonghorn(ctx, c)
	}
	file.whole = backing != nil && backing.Ready()
	file.awaitGone = func(ctx context.Context, u *operation.Undo) error {
		if backing != nil {
			remains(u, backingImages, backing, "Longhorn keeps it while a volume uses it. Otherwise check Longhorn's managers.")
		}
		return awaitTicket(ctx, c, u, longhorn.ExportTicketID(name))
	}
	return file, err
}

func observeDataVolume(ctx context.Context, c *kube.Client, seen operation.Seen[harvester.Image]) (file imageFile, err error) {
	namespace, name := seen.Subject.Namespace, seen.Subject.Name
	volume, err := harvester.DataVolumes.Get(ctx, c, namespace, name)
	file.whole = volume != nil && volume.Status.Phase == "Succeeded"
	file.awaitGone = func(ctx context.Context, u *operation.Undo) error {
		// All three have one name, so those of a later image say nothing of this one.
		if later, err := harvester.Images.Get(ctx, c, namespace, name); later != nil || err != nil {
			return err
		}
		if volume != nil {
			remains(u, harvester.DataVolumes, volume, "Check Harvester's controller and CDI.")
		}
		claim, err := kube.Claims.Get(kube.Live(ctx), c, namespace, name)
		if claim != nil {
			remains(u, kube.Claims, claim, "Check CDI, and whether its importer's pod has stopped.")
		}
		return err
	}
	return file, err
}
