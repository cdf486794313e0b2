package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/json"

	"github.com/belay-k8s/belay/internal/policy"
)

// policyObject is the bar's policy, or its binding. It is enforced until it has gone.
type policyObject struct {
	deleting bool
	// doomed means that a deletion has found no finalizer, and will not look again.
	doomed     bool
	finalizers []string
}

var policyResources = []string{nameOf(policy.Held[0]), nameOf(policy.Held[1])}

func newPolicy(fate Policy) map[string]*policyObject {
	if fate == NoPolicy {
		return map[string]*policyObject{}
	}
	objects := map[string]*policyObject{policyResources[0]: pinned(), policyResources[1]: pinned()}
	if fate == PolicyUnpinned {
		objects[policyResources[1]].finalizers = nil
	}
	return objects
}

func pinned() *policyObject { return &policyObject{finalizers: []string{policy.Pin}} }

func (o *policyObject) unstructured() *unstructured.Unstructured {
	raw := &unstructured.Unstructured{}
	raw.SetFinalizers(o.finalizers)
	raw.SetResourceVersion(fmt.Sprint(o.deleting, o.finalizers))
	if o.deleting {
		raw.SetDeletionTimestamp(&metav1.Time{Time: time.Unix(1, 0)})
	}
	return raw
}

func (o *policyObject) heldFor(m *migration) bool {
	return o != nil && slices.ContainsFunc(o.finalizers, func(f string) bool { return strings.HasSuffix(f, "/"+string(m.uid)) })
}

func (w *world) enforcing() bool { return len(w.policy) == len(policyResources) }

func (w *world) held(m *migration) bool {
	return w.policy[policyResources[0]].heldFor(m) && w.policy[policyResources[1]].heldFor(m)
}

// togglePolicy puts back what has gone, or else deletes one of the two. Now and then
// somebody else's finalizer keeps it until the next time. So does the API server, with
// one that it has found without any.
func (w *world) togglePolicy(e Event) {
	const foreign = "example.com/other"
	for _, resource := range policyResources {
		if o := w.policy[resource]; o == nil {
			w.policy[resource] = pinned()
			w.did("%s: created", resource)
			return
		} else if o.doomed {
			o.deleting, o.finalizers = true, nil
			w.collectPolicy(resource)
			return
		} else if i := slices.Index(o.finalizers, foreign); i >= 0 {
			o.finalizers = slices.Delete(o.finalizers, i, i+1)
			w.collectPolicy(resource)
			return
		}
	}
	resource := policyResources[e.A%2]
	o := w.policy[resource]
	if len(o.finalizers) == 0 {
		o.doomed = w.did("%s: its deletion has begun", resource)
		return
	}
	if len(o.finalizers) > 1 {
		w.saw("a hold kept the policy")
	}
	if e.C > 5 {
		o.finalizers = append(o.finalizers, foreign)
	}
	o.deleting = w.did("%s: deleted by hand", resource)
	w.collectPolicy(resource)
}

func (w *world) collectPolicy(resource string) {
	if o := w.policy[resource]; !o.deleting || len(o.finalizers) > 0 {
		return
	}
	m := w.handedOff()
	barred := m != nil && w.bars(m)
	delete(w.policy, resource)
	if w.did("%s: gone", resource); !barred {
		return
	}
	w.saw("the policy went from under a bar")
	if m.target.doomed && m.target.running && !w.vmi.state.Failed && !final(w.vmi.phase) {
		w.violate("the policy went while %s, which belay had deleted, could get the guest", m.target.name)
	}
}

func (e endpoint) writablePolicy() (*policyObject, error) {
	o := e.p.w.policy[e.resource.String()]
	switch {
	case e.p.w.Policy == PolicyOutOfReach:
		return nil, apierrors.NewForbidden(e.resource, policy.Bar.Name, errors.New("no role allows it"))
	case o == nil:
		return nil, apierrors.NewNotFound(e.resource, policy.Bar.Name)
	}
	return o, nil
}

// patchHold takes a strategic merge patch of the finalizers.
func (e endpoint) patchHold(body []byte, dryRun bool) (*unstructured.Unstructured, error) {
	var patch struct {
		Metadata struct {
			Add    []string `json:"finalizers"`
			Remove []string `json:"$deleteFromPrimitiveList/finalizers"`
		} `json:"metadata"`
	}
	if err := json.Unmarshal(body, &patch); err != nil {
		return nil, err
	}
	w, resource := e.p.w, e.resource.String()
	patched := &unstructured.Unstructured{}
	apply := func() error {
		o, err := e.writablePolicy()
		if err != nil {
			return err
		}
		next := slices.DeleteFunc(slices.Concat(o.finalizers, patch.Metadata.Add), func(f string) bool { return slices.Contains(patch.Metadata.Remove, f) })
		slices.Sort(next)
		if next = slices.Compact(next); o.deleting && len(next) > len(o.finalizers) {
			w.saw("a hold was refused")
			return apierrors.NewBadRequest("no new finalizers can be added if the object is being deleted")
		}
		if patched.SetFinalizers(next); !dryRun {
			if e.p.event.Kind == Sweep {
				w.saw("swept a hold")
			}
			o.finalizers = next
			w.did("%s: held by %v", resource, next)
			w.collectPolicy(resource)
		}
		return nil
	}
	if !dryRun {
		return patched, e.p.destructiveWrite(apply)
	}
	if err := e.p.request(); err != nil {
		return nil, err
	}
	return patched, apply()
}

// Update takes the pin off, and nothing else.
func (e endpoint) Update(_ context.Context, obj *unstructured.Unstructured, _ metav1.UpdateOptions, _ ...string) (*unstructured.Unstructured, error) {
	w, resource := e.p.w, e.resource.String()
	return obj, e.p.destructiveWrite(func() error {
		o, err := e.writablePolicy()
		if err != nil {
			return err
		}
		if o.unstructured().GetResourceVersion() != obj.GetResourceVersion() {
			return apierrors.NewConflict(e.resource, policy.Bar.Name, errModified)
		}
		o.finalizers = obj.GetFinalizers()
		w.did("%s: unpinned", resource)
		w.collectPolicy(resource)
		return nil
	})
}

// checkHoldsReleased wants no hold to outlast its bar and a sweep.
func (w *world) checkHoldsReleased() {
	for _, m := range w.migrations {
		stray := func() bool {
			return (w.vmi == nil || w.vmi.barred != string(m.uid)) && (w.policy[policyResources[0]].heldFor(m) || w.policy[policyResources[1]].heldFor(m))
		}
		if stray() {
			w.look(0, m, Event{Kind: Sweep})
		}
		if stray() {
			w.violate("the hold of %s was never released", m.name)
		}
	}
}
