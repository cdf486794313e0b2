package backup

import (
	"context"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/loop"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

const workers = 4

// Run steps every backup and restore until ctx ends. The token manager must be
// running too. It fails only at the start, if the tokens cannot be read. On a
// cluster without Harvester's CRDs it waits for them.
func (c *Controller) Run(ctx context.Context) error {
	if err := c.tokens.WaitForSync(ctx); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	l := loop.New[belay.Ref](c.client)
	defer c.tokens.Subscribe(func(token cancellation.Token) {
		s := token.Subject
		ours := s.Kind == harvester.Backups.Kind || s.Kind == harvester.Restores.Kind
		if ours && !token.Settled() && (c.opts.Namespace == "" || s.Namespace == c.opts.Namespace) {
			l.Enqueue(s.Ref())
		}
	})()
	watch := func(resource schema.GroupVersionResource, seen func(*unstructured.Unstructured)) {
		l.Watch(ctx, loop.Source{Resource: resource, Namespace: c.opts.Namespace}, seen)
	}
	// A cluster keeps its finished backups and restores, which must cost no request.
	hasToken := func(obj *unstructured.Unstructured) bool { return c.tokens.Check(obj.GetUID()) != cancellation.Absent }
	watch(harvester.Backups.GVR, func(obj *unstructured.Unstructured) {
		if backup, err := harvester.Backups.Decode(obj); err != nil || whyKept(backup) == "" || hasToken(obj) {
			l.Enqueue(harvester.Backups.RefTo(obj))
		}
	})
	watch(harvester.Restores.GVR, func(obj *unstructured.Unstructured) {
		if restore, err := harvester.Restores.Decode(obj); err != nil || !restore.Status.Complete || hasToken(obj) {
			l.Enqueue(harvester.Restores.RefTo(obj))
		}
	})
	watch(kubevirt.VMs.GVR, func(vm *unstructured.Unstructured) {
		name, id := vm.GetAnnotations()[harvester.AnnotationRestoreName], vm.GetAnnotations()[harvester.AnnotationRestoreID]
		if uid, ok := strings.CutPrefix(id, harvester.RestoreID(name, "")); ok && c.tokens.Check(types.UID(uid)) != cancellation.Absent {
			l.Enqueue(harvester.Restores.Ref(vm.GetNamespace(), name))
		}
	})
	l.Run(ctx, workers, func(ctx context.Context, ref belay.Ref) (belay.Progress, error) {
		return c.step(ctx, ref.Kind, types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name})
	})
	return nil
}
