package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/dynamic"

	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

var errModified = errors.New("the object has been modified")

// client is a process's dynamic client.
type client struct{ *process }

func (c client) Resource(resource schema.GroupVersionResource) dynamic.NamespaceableResourceInterface {
	return endpoint{p: c.process, resource: resource.GroupResource()}
}

// endpoint serves the verbs that an abort uses. Any other panics.
type endpoint struct {
	dynamic.ResourceInterface
	p         *process
	resource  schema.GroupResource
	namespace string
}

func (e endpoint) Namespace(namespace string) dynamic.ResourceInterface {
	e.namespace = namespace
	return e
}

func (o *object) unstructured() *unstructured.Unstructured {
	if o.raw == nil {
		// A view is plain data, which always converts.
		text, _ := json.Marshal(o.view)
		o.raw = &unstructured.Unstructured{}
		_ = json.Unmarshal(text, &o.raw.Object)
	}
	return o.raw
}

func (w *world) lookUp(resource, name string) *object {
	all := w.stored(resource)
	if i := slices.IndexFunc(all, func(o *object) bool { return o.name == name }); i >= 0 {
		return all[i]
	}
	return nil
}

func (e endpoint) Get(_ context.Context, name string, _ metav1.GetOptions, _ ...string) (*unstructured.Unstructured, error) {
	if err := e.p.request(); err != nil {
		return nil, err
	}
	if o := e.p.w.lookUp(e.resource.String(), name); o != nil {
		return o.unstructured(), nil
	} else if o := e.p.w.policy[e.resource.String()]; o != nil {
		return o.unstructured(), nil
	}
	return nil, apierrors.NewNotFound(e.resource, name)
}

func (e endpoint) List(_ context.Context, opts metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	selector, err := labels.Parse(opts.LabelSelector)
	byField, fieldErr := fields.ParseSelector(opts.FieldSelector)
	if err = errors.Join(err, fieldErr, e.p.request()); err != nil {
		return nil, err
	}
	list := &unstructured.UnstructuredList{}
	for _, o := range e.p.w.stored(e.resource.String()) {
		var has fields.Set
		if pod, isPod := o.view.(*corev1.Pod); isPod {
			has = fields.Set{"spec.nodeName": pod.Spec.NodeName, "status.phase": string(pod.Status.Phase)}
		}
		if (e.namespace == "" || o.view.GetNamespace() == e.namespace) && selector.Matches(labels.Set(o.view.GetLabels())) && byField.Matches(has) {
			list.Items = append(list.Items, *o.unstructured())
		}
	}
	return list, nil
}

// admit applies a write's preconditions.
func (e endpoint) admit(name string, uid *types.UID, version *string) (*object, error) {
	o := e.p.w.lookUp(e.resource.String(), name)
	switch {
	case o == nil:
		return nil, apierrors.NewNotFound(e.resource, name)
	case uid != nil && *uid != o.uid, version != nil && *version != strconv.Itoa(o.version):
		return nil, apierrors.NewConflict(e.resource, name, errModified)
	case uid == nil:
		e.p.w.violate("a write to %s %s has no UID precondition", e.resource, name)
	}
	return o, nil
}

func (e endpoint) Delete(_ context.Context, name string, opts metav1.DeleteOptions, _ ...string) error {
	w := e.p.w
	return e.p.destructiveWrite(func() error {
		guard := opts.Preconditions
		if guard == nil {
			guard = &metav1.Preconditions{}
		}
		o, err := e.admit(name, guard.UID, guard.ResourceVersion)
		if err != nil {
			return err
		}
		switch e.resource.String() {
		case pods:
			p, force := w.findPod(func(p *pod) bool { return &p.object == o }), opts.GracePeriodSeconds != nil && *opts.GracePeriodSeconds == 0
			if !force {
				e.p.checkBar(p)
			}
			w.checkPodDeletion(e.p.subject.name, p, force)
			p.doomed = true
			if w.deletePod(p, "belay"); force && !p.gone {
				w.remove(o)
			}
		case migrations:
			w.checkMigrationDeletion(o)
			w.markDeleted(o, "belay")
		case attachments:
			n := w.nodeAttachedAs(name)
			if n.lock != nil {
				w.deleteLock(n, "belay")
				break
			}
			w.checkRelease(e.p.beganAt, n, "attachment")
			w.detach(n, "belay")
		default:
			w.violate("belay deleted %s %s", e.resource, name)
		}
		return nil
	})
}

func (w *world) nodeAttachedAs(name string) *node {
	return w.nodes[slices.IndexFunc(w.nodes, func(n *node) bool { return attachmentName(n) == name })]
}

// Patch takes only the VMI's bar, the policy's and a lock's finalizers, and the tickets' annotations and removal.
func (e endpoint) Patch(_ context.Context, name string, _ types.PatchType, body []byte, opts metav1.PatchOptions, _ ...string) (patched *unstructured.Unstructured, err error) {
	var patch lh.Attachment
	switch err := json.Unmarshal(body, &patch); {
	case err == nil && e.resource.String() == vmis:
		return e.patchBar(name, patch.ObjectMeta, len(opts.DryRun) > 0)
	case err == nil && slices.Contains(policyResources, e.resource.String()):
		return e.patchHold(body, len(opts.DryRun) > 0)
	case err == nil && e.resource.String() == attachments:
		return e.patchLock(name, patch.ObjectMeta)
	case err != nil || e.resource.String() != tickets:
		return nil, fmt.Errorf("the model cannot patch %s with %s", e.resource, body)
	}
	w := e.p.w
	var loser *node
	for id := range patch.Spec.Tickets {
		loser = w.nodeAttachedAs(id)
	}
	beganAt := e.p.beganAt
	apply := func() error {
		if w.stopped[longhornWebhook] {
			return apierrors.NewInternalError(errors.New(`failed calling webhook "mutator.longhorn.io"`))
		}
		o, err := e.admit(name, &patch.UID, &patch.ResourceVersion)
		if err != nil {
			return err
		}
		w.disk.annotations = patch.Annotations
		if w.wrote(o, "annotated"); loser != nil {
			w.checkRelease(beganAt, loser, "ticket")
			w.setTicket(loser, false, "belay")
		}
		patched = w.lookUp(tickets, name).unstructured()
		return nil
	}
	if loser == nil {
		err = e.p.write(apply)
	} else {
		err = e.p.removeTicket(loser, apply)
	}
	return patched, err
}
