package kube

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
)

// Filter passes the objects that have a value in a field. The zero value passes all.
type Filter struct {
	Field Field
	Value string
}

// Field is something that objects are looked up by.
type Field struct {
	kind              fieldKind
	label, annotation string
}

type fieldKind int

const (
	byName fieldKind = iota + 1
	byLabel
	byHavingLabel
	byAnnotation
	byNode
	byRunningOn
	byVolume
	byFinalizer
)

// All passes every object.
var All Filter

// Name is the field of a Get.
var Name = Field{kind: byName}

// Label passes the objects whose label has that value.
func Label(key, value string) Filter { return Filter{Field{kind: byLabel, label: key}, value} }

// HasLabel passes the objects that have the label, whatever its value.
func HasLabel(key string) Filter { return Filter{Field: Field{kind: byHavingLabel, label: key}} }

// Annotated passes those objects of HasLabel(label) whose annotation has that value.
func Annotated(label, annotation, value string) Filter {
	return Filter{Field{byAnnotation, label, annotation}, value}
}

// OnNode passes the pods or VolumeAttachments of a node.
func OnNode(node string) Filter { return Filter{Field{kind: byNode}, node} }

// RunningOn passes the pods of a node that have not stopped. KubeVirt keeps those of past
// migrations, which a drain would otherwise read again for each VM.
func RunningOn(node string) Filter { return Filter{Field{kind: byRunningOn}, node} }

// OfVolume passes the VolumeAttachments of a PersistentVolume.
func OfVolume(pv string) Filter { return Filter{Field{kind: byVolume}, pv} }

// Finalizer passes the objects that have the finalizer.
func Finalizer(name string) Filter { return Filter{Field{kind: byFinalizer}, name} }

// Passes reports whether the object, typed or not, passes the filter.
func (f Filter) Passes(obj metav1.Object) bool {
	return f == All || slices.Contains(f.Field.Of(obj), f.Value)
}

// Of returns the object's values in the field.
func (f Field) Of(obj metav1.Object) []string {
	switch f.kind {
	case byName:
		return []string{obj.GetName()}
	case byFinalizer:
		return obj.GetFinalizers()
	case byNode, byRunningOn, byVolume:
		switch node, pv, phase := placeOf(obj); {
		case f.kind == byVolume:
			return []string{pv}
		case f.kind == byRunningOn && isFinal(corev1.PodPhase(phase)):
			return nil
		default:
			return []string{node}
		}
	}
	switch value, has := obj.GetLabels()[f.label]; {
	case !has:
		return nil
	case f.kind == byLabel:
		return []string{value}
	case f.kind == byAnnotation:
		return []string{obj.GetAnnotations()[f.annotation]}
	}
	return []string{""}
}

func placeOf(obj metav1.Object) (node, pv, phase string) {
	switch obj := obj.(type) {
	case *corev1.Pod:
		node, phase = obj.Spec.NodeName, string(obj.Status.Phase)
	case *storagev1.VolumeAttachment:
		node, pv = obj.Spec.NodeName, VolumeOf(obj)
	case *unstructured.Unstructured:
		node, _, _ = unstructured.NestedString(obj.Object, "spec", "nodeName")
		pv, _, _ = unstructured.NestedString(obj.Object, "spec", "source", "persistentVolumeName")
		phase, _, _ = unstructured.NestedString(obj.Object, "status", "phase")
	}
	return node, pv, phase
}

// Selector returns as much of the filter as the API server can apply to that resource.
func (f Filter) Selector(resource string) (opts metav1.ListOptions, narrows bool) {
	switch kind := f.Field.kind; {
	case kind == byLabel:
		opts.LabelSelector = f.Field.label + "=" + f.Value
	case kind == byHavingLabel, kind == byAnnotation:
		opts.LabelSelector = f.Field.label
	case kind == byNode && resource == "pods":
		opts.FieldSelector = fields.OneTermEqualSelector("spec.nodeName", f.Value).String()
	case kind == byRunningOn:
		opts.FieldSelector = fields.OneTermEqualSelector("spec.nodeName", f.Value).String() + ",status.phase!=Succeeded,status.phase!=Failed"
	default:
		return opts, kind == byName
	}
	return opts, true
}

// selector is Selector for one filter, or for several values of one label.
func selector(resource string, filters []Filter) metav1.ListOptions {
	opts, _ := filters[0].Selector(resource)
	if len(filters) > 1 {
		values := make([]string, len(filters))
		for i, f := range filters {
			values[i] = f.Value
		}
		opts.LabelSelector = filters[0].Field.label + " in (" + strings.Join(values, ",") + ")"
	}
	return opts
}

func passesAny(filters []Filter, obj metav1.Object) bool {
	values := filters[0].Field.Of(obj)
	return slices.ContainsFunc(filters, func(f Filter) bool { return f == All || slices.Contains(values, f.Value) })
}
