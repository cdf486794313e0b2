package kube

import (
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
)

// Key returns the object's namespace and name.
func Key(obj metav1.Object) types.NamespacedName {
	return types.NamespacedName{Namespace: obj.GetNamespace(), Name: obj.GetName()}
}

// Reference returns as much of the object as an Event needs to point at it.
func (r Resource[T]) Reference(obj metav1.Object) *unstructured.Unstructured {
	reference := &unstructured.Unstructured{}
	kind, _, _ := strings.Cut(r.Kind, ".")
	reference.SetGroupVersionKind(r.GVR.GroupVersion().WithKind(kind))
	reference.SetNamespace(obj.GetNamespace())
	reference.SetName(obj.GetName())
	reference.SetUID(obj.GetUID())
	return reference
}
