package longhorn

import (
	"context"
	"fmt"
	"net/http"
	"reflect"
	"slices"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// admission returns the two webhooks. Neither covers a status. The validator
// admits every update of a claim, but they fail while it is down. Only v1.11.0
// covered Kubernetes Nodes too.
func (l *Longhorn) admission() []standin.Webhook {
	var own []registrationv1.RuleWithOperations
	for _, resource := range []string{"volumes", "volumeattachments", "engines", "replicas", "backups"} {
		own = append(own, standin.Rule(groupVersion.Group, resource, registrationv1.Create, registrationv1.Update))
	}
	return []standin.Webhook{
		{Name: "mutator.longhorn.io", Mutating: true, Rules: own, Handle: mutate},
		{Name: "validator.longhorn.io", Handle: l.validate, Rules: append(slices.Clone(own),
			standin.Rule(groupVersion.Group, "replicas", registrationv1.Delete),
			standin.Rule("", "persistentvolumeclaims", registrationv1.Update),
		)},
	}
}

func mutate(_ context.Context, request *standin.Request) error {
	obj := request.Object
	if obj.GetDeletionTimestamp() == nil && !slices.Contains(obj.GetFinalizers(), Finalizer) {
		obj.SetFinalizers(append(obj.GetFinalizers(), Finalizer))
	}
	switch request.Resource.Resource {
	case Engines.Resource:
		node, _, _ := unstructured.NestedString(obj.Object, "spec", "nodeID")
		return unstructured.SetNestedField(obj.Object, node, "metadata", "labels", nodeLabel)
	case Attachments.Resource:
		return check(request, func(old, updated *Attachment) error { return countGenerations(obj, old, updated) })
	}
	return nil
}

// countGenerations keeps an old answer from satisfying a changed or re-added ticket.
func countGenerations(obj *unstructured.Unstructured, old, updated *Attachment) error {
	for id, ticket := range updated.Spec.Tickets {
		before, existed := old.Spec.Tickets[id]
		if answer, answered := old.Status.Tickets[id]; !existed && answered {
			ticket.Generation = answer.Generation + 1
		} else if existed && !reflect.DeepEqual(before, ticket) {
			ticket.Generation++
		}
		if err := unstructured.SetNestedField(obj.Object, ticket.Generation, "spec", "attachmentTickets", id, "generation"); err != nil {
			return err
		}
	}
	return nil
}

// check decodes a request for a rule. An object that it lacks is the zero value.
func check[T any](request *standin.Request, rule func(old, updated *T) error) error {
	objects := [2]*T{new(T), new(T)}
	for i, item := range []*unstructured.Unstructured{request.Old, request.Object} {
		if item == nil {
			continue
		}
		var err error
		if objects[i], err = Decode[T](item); err != nil {
			return err
		}
	}
	return rule(objects[0], objects[1])
}

func invalid(format string, args ...any) error {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusUnprocessableEntity, Reason: metav1.StatusReasonInvalid, Message: fmt.Sprintf(format, args...),
	}}
}

func (l *Longhorn) validate(_ context.Context, request *standin.Request) error {
	if request.Resource.Group != groupVersion.Group {
		return nil
	}
	if obj := request.Object; obj != nil && obj.GetDeletionTimestamp() != nil && !slices.Contains(obj.GetFinalizers(), Finalizer) {
		return nil
	}
	switch resource := request.Resource.Resource; {
	case resource == Volumes.Resource:
		return check(request, validateVolume)
	case resource == Attachments.Resource:
		return check(request, l.validateTickets)
	case resource == Engines.Resource && request.Old == nil:
		return check(request, l.validateNewEngine)
	case resource == Replicas.Resource && request.Object == nil:
		return check(request, l.validateReplicaDeletion)
	}
	return nil
}

func validateVolume(old, updated *Volume) error {
	from, to := old.Spec.MigrationNodeID, updated.Spec.MigrationNodeID
	if from != "" && to != "" && from != to {
		return invalid("cannot change v.Spec.MigrationNodeID to node %s when the volume is doing live migration to node %s", to, from)
	}
	return nil
}

func (l *Longhorn) validateTickets(old, updated *Attachment) error {
	switch {
	case old.UID == "":
	case updated.Spec.Volume != old.Spec.Volume:
		return invalid("spec.volume field is immutable")
	case len(old.OwnerReferences) > 0 && !reflect.DeepEqual(old.OwnerReferences, updated.OwnerReferences):
		return invalid("VolumeAttachment's OwnerReferences field is immutable")
	case updated.Labels[VolumeLabel] != old.Labels[VolumeLabel]:
		return invalid("label %s is immutable", VolumeLabel)
	}
	for id, ticket := range updated.Spec.Tickets {
		if id != ticket.ID {
			return invalid("the attachmentTickets map has key %s for ticket %s", id, ticket.ID)
		}
	}
	v := l.volumes.get(updated.Spec.Volume)
	if v == nil || !migratable(v.Spec) || l.quirksOf(v.Name).before17 {
		return nil
	}
	switch count := len(State{Attachment: updated}.CSINodes()); {
	case count > 2:
		return invalid("cannot have more than 2 CSI tickets for migratable volume %s", v.Name)
	case count == 2 && v.Status.State != attached:
		return invalid("cannot have second CSI ticket for migratable volume %s while it is in state %s", v.Name, v.Status.State)
	}
	return nil
}

func (l *Longhorn) validateNewEngine(_, e *Engine) error {
	s := l.Cached(e.Spec.VolumeName)
	switch count := len(s.Engines) + 1; {
	case s.Volume == nil:
	case s.Volume.Spec.Migratable && count > 2:
		return invalid("engine creation would result in %d engines for migratable volume", count)
	case !s.Volume.Spec.Migratable && count > 1:
		return invalid("engine creation would result in %d engines for non-migratable volume", count)
	}
	return nil
}

// validateReplicaDeletion counts objects, so a clone of the last replica passes
// for another copy.
func (l *Longhorn) validateReplicaDeletion(r, _ *Replica) error {
	s := l.Cached(r.Spec.VolumeName)
	if s.Volume == nil || s.Volume.Deleting() || r.Spec.FailedAt != "" || !r.Spec.Active {
		return nil
	}
	if !slices.ContainsFunc(s.Replicas, func(other *Replica) bool {
		return other.UID != r.UID && !other.Deleting() && other.Spec.FailedAt == ""
	}) {
		return invalid("no other healthy replica available for volume %s, cannot delete replica %s", s.Volume.Name, r.Name)
	}
	return nil
}
