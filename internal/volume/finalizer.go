package volume

import (
	"context"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
)

// RemoveFinalizer removes the attacher's finalizer, once [Inspector.DetachedGuard] holds.
func (r *Releaser) RemoveFinalizer(ctx context.Context, attachment string) (belay.Progress, error) {
	object, err := kube.Attachments.Get(ctx, r.client, "", attachment)
	if err != nil {
		return engine.Result(belay.Progress{RequeueAfter: pollInterval}, err)
	}
	if object == nil {
		return belay.Progress{Done: true}, nil
	}
	if driver := object.Spec.Attacher; r.inspector.backends[driver] == nil {
		blocker := unverified(kube.Attachments.RefTo(object), driver)
		return belay.Progress{Blockers: []belay.Blocker{blocker}, RequeueAfter: sweepInterval}, nil
	}
	target := finalizer.ObjectOf(kube.Attachments.GVR, kube.Attachments.Kind, object)
	return r.editor.Override(ctx, target, kube.AttacherFinalizer(object.Spec.Attacher), r.inspector.DetachedGuard())
}

// DetachedGuard guards the attacher's finalizer on a VolumeAttachment. It passes
// when the node is fenced, no pod wants the volume there, and the backend shows it
// detached. The attachment's own status proves nothing, and a backend that is
// missing or cannot be read refuses.
func (i *Inspector) DetachedGuard() finalizer.Guard {
	return finalizer.Guard{
		Why: "its node is fenced, and the storage system shows the volume detached from it",
		Check: func(ctx context.Context, obj *unstructured.Unstructured) ([]belay.Blocker, error) {
			object, err := kube.Attachments.Decode(obj)
			if err != nil {
				return nil, err
			}
			unknown := []belay.Blocker{unverified(kube.Attachments.RefTo(object), object.Spec.Attacher)}
			if kube.VolumeOf(object) == "" {
				return unknown, nil
			}
			pv, err := kube.Volumes.Get(ctx, i.reader.client, "", kube.VolumeOf(object))
			if err != nil {
				return nil, err
			}
			if pv == nil {
				return []belay.Blocker{Report{Volume: Volume{PV: kube.VolumeOf(object)}}.pvMissing()}, nil
			}
			// A re-created PersistentVolume may name another disk than was attached.
			v, _ := FromPV(pv)
			if v.attachmentName(object.Spec.NodeName) != object.Name {
				return unknown, nil
			}
			report, err := i.Reread(ctx, v, object.Spec.NodeName)
			if err != nil {
				return nil, err
			}
			return detachProven(report, object.Spec.NodeName), nil
		},
	}
}
