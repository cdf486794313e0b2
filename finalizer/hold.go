package finalizer

import (
	"context"
	"errors"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
)

// A hold is stored as a finalizer's name and nothing else, so no second field
// can drift from it. Every version of the form keeps holdPrefix.
const (
	holdPrefix = "hold.cancellation.harvesterhci.io/"
	holdV1     = holdPrefix + "v1."
)

// Hold returns the name of the finalizer by which a holder keeps an object from
// disappearing: "hold.cancellation.harvesterhci.io/v1.<holder>". The holder is up
// to 60 letters, digits, dots, dashes and underscores, and ends in a letter or
// digit.
//
// Give the name to Editor.Add before anything deletes the object, and to
// Editor.Remove or a Stage to release it. A hold delays only the disappearance:
// controllers still act on the deletion at once. Never hold an object that
// something you wait for waits to see gone.
func Hold(holder string) string { return holdV1 + holder }

// ReleaseHolds removes every hold, of any holder and version, from the objects
// of those resources in a namespace, or in all if it is empty. It is for
// uninstalling: first stop whatever adds holds. It is done when a listing shows
// none, and carries on past an object that fails. It needs list, get and patch.
func (e *Editor) ReleaseHolds(ctx context.Context, namespace string, resources ...schema.GroupVersionResource) (belay.Progress, error) {
	if len(resources) == 0 {
		return belay.Progress{}, errors.New("no resource was given to release holds from")
	}
	var tally engine.Tally
	for _, resource := range resources {
		held, err := e.findHolds(ctx, namespace, resource)
		for _, hold := range held {
			tally.Add(e.remove(ctx, hold.Object, hold.Finalizer, Guard{}))
		}
		if len(held) > 0 {
			held, err = e.findHolds(ctx, namespace, resource)
		}
		tally.Add(belay.Progress{Done: len(held) == 0, RequeueAfter: poll}, err)
	}
	return tally.Result()
}

func (e *Editor) findHolds(ctx context.Context, namespace string, resource schema.GroupVersionResource) ([]Removal, error) {
	objects, err := Object{Resource: resource}.resource().List(ctx, e.client, namespace, kube.All)
	var held []Removal
	for _, obj := range objects {
		for _, name := range obj.GetFinalizers() {
			if strings.HasPrefix(name, holdPrefix) {
				held = append(held, Removal{Object: ObjectOf(resource, obj.GetKind(), obj), Finalizer: name})
			}
		}
	}
	return held, kube.UnlessAbsent(err)
}
