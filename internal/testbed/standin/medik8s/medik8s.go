// Package medik8s plays FenceAgentsRemediation, SelfNodeRemediation and
// NodeHealthCheck, as their source has them behave. Remediations and templates
// live in the world's workload namespace.
package medik8s

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Kind is a kind of remediation.
type Kind struct {
	Name                string
	Resource, Templates schema.GroupVersionResource
	// Taint is the key of the operator's own NoSchedule taint.
	Taint string

	operator, finalizer string
}

// The two kinds.
var (
	FenceAgents = newKind("FenceAgentsRemediation", "fenceagentsremediation", "fence-agents-remediation", "far")
	SelfNode    = newKind("SelfNodeRemediation", "selfnoderemediation", "self-node-remediation", "snr")
)

func newKind(name, singular, operator, short string) Kind {
	group := schema.GroupVersion{Group: operator + ".medik8s.io", Version: "v1alpha1"}
	return Kind{
		Name: name, Resource: group.WithResource(singular + "s"), Templates: group.WithResource(singular + "templates"),
		Taint: "remediation.medik8s.io/" + operator, operator: operator, finalizer: group.Group + "/" + short + "-finalizer",
	}
}

// Annotations on remediations, and on nodes whose watchdog is armed.
const (
	AnnotationNode     = "remediation.medik8s.io/node-name"
	AnnotationTimedOut = "remediation.medik8s.io/nhc-timed-out"
	AnnotationCapable  = "is-reboot-capable.self-node-remediation.medik8s.io"
)

var outOfService = corev1.Taint{Key: corev1.TaintNodeOutOfService, Value: "nodeshutdown", Effect: corev1.TaintEffectNoExecute}

// Machine is what an operator reboots.
type Machine interface {
	Powered() bool
	PowerOff()
	PowerOn()
}

// CreateTemplate stores a template with the spec of the remediations to be made.
func (k Kind) CreateTemplate(w *standin.World, name string, spec map[string]any) error {
	template := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"template": map[string]any{"spec": spec}}}}
	template.SetGroupVersionKind(k.Templates.GroupVersion().WithKind(k.Name + "Template"))
	template.SetName(name)
	_, err := w.As(k.operator).Dynamic.Resource(k.Templates).Namespace(w.Namespace).Create(w.Context(), template, metav1.CreateOptions{})
	return err
}

// operator is what the two remediation controllers share.
type operator struct {
	standin.Clients
	kind         Kind
	world        *standin.World
	remediations dynamic.ResourceInterface
}

func newOperator(w *standin.World, kind Kind) operator {
	clients := w.As(kind.operator)
	return operator{Clients: clients, kind: kind, world: w, remediations: clients.Dynamic.Resource(kind.Resource).Namespace(w.Namespace)}
}

// run reconciles each remediation, and stores its status afterwards.
func (o *operator) run(reconcile func(context.Context, *remediation) (time.Duration, error)) error {
	runner := o.world.NewRunner(o.kind.operator, func(ctx context.Context, name string) (time.Duration, error) {
		object, err := o.remediations.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return 0, ignoreNotFound(err)
		}
		r := &remediation{Unstructured: object}
		stored, _, _ := unstructured.NestedMap(object.Object, "status")
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(stored, &r.status); err != nil {
			return 0, err
		}
		again, err := reconcile(ctx, r)
		if err != nil {
			return 0, err
		}
		if r.Object["status"], err = runtime.DefaultUnstructuredConverter.ToUnstructured(&r.status); err != nil {
			return 0, err
		}
		_, err = o.remediations.UpdateStatus(ctx, r.Unstructured, metav1.UpdateOptions{})
		return again, ignoreNotFound(err)
	})
	_, err := o.world.Watch(o.kind.Resource, func(event standin.Event) { runner.Add(event.Object.GetName()) })
	return err
}

type remediation struct {
	*unstructured.Unstructured
	status struct {
		Conditions          []metav1.Condition `json:"conditions,omitempty"`
		Phase               string             `json:"phase,omitempty"`
		TimeAssumedRebooted *metav1.Time       `json:"timeAssumedRebooted,omitempty"`
		LastError           string             `json:"lastError,omitempty"`
	}
}

func (r *remediation) node() string {
	if name, ok := r.GetAnnotations()[AnnotationNode]; ok {
		return name
	}
	return r.GetName()
}

func (r *remediation) deleting() bool { return r.GetDeletionTimestamp() != nil }

func (r *remediation) timedOut() bool {
	_, ok := r.GetAnnotations()[AnnotationTimedOut]
	return ok
}

func (r *remediation) spec(path ...string) string {
	value, _, _ := unstructured.NestedString(r.Object, append([]string{"spec"}, path...)...)
	return value
}

func (r *remediation) is(condition string) bool {
	return meta.IsStatusConditionTrue(r.status.Conditions, condition)
}

func (r *remediation) set(status metav1.ConditionStatus, reason string, conditions ...string) {
	for _, condition := range conditions {
		if !meta.IsStatusConditionPresentAndEqual(r.status.Conditions, condition, status) {
			meta.SetStatusCondition(&r.status.Conditions, metav1.Condition{Type: condition, Status: status, Reason: reason})
		}
	}
}

func (o *operator) holds(r *remediation) bool {
	return slices.Contains(r.GetFinalizers(), o.kind.finalizer)
}

func (o *operator) setFinalizer(ctx context.Context, r *remediation, held bool) error {
	finalizers := slices.DeleteFunc(r.GetFinalizers(), func(name string) bool { return name == o.kind.finalizer })
	if held {
		finalizers = append(finalizers, o.kind.finalizer)
	}
	r.SetFinalizers(finalizers)
	updated, err := o.remediations.Update(ctx, r.Unstructured, metav1.UpdateOptions{})
	if err == nil {
		r.Unstructured = updated
	}
	return err
}

func (o *operator) ownTaint() corev1.Taint {
	return corev1.Taint{Key: o.kind.Taint, Effect: corev1.TaintEffectNoSchedule}
}

// setTaint matches by key and effect, whoever added the taint.
func (o *operator) setTaint(ctx context.Context, name string, taint corev1.Taint, present bool) error {
	node, err := o.Kube.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	same := func(other corev1.Taint) bool { return other.MatchTaint(&taint) }
	if err != nil || slices.ContainsFunc(node.Spec.Taints, same) == present {
		return err
	}
	node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, same)
	if present {
		taint.TimeAdded = new(metav1.Now())
		node.Spec.Taints = append(node.Spec.Taints, taint)
	}
	_, err = o.Kube.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{})
	return err
}

func (o *operator) podsOn(ctx context.Context, node string) ([]corev1.Pod, error) {
	pods, err := o.Kube.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + node})
	return pods.Items, err
}

// deletePods is the strategy ResourceDeletion, which leaves VolumeAttachments alone.
func (o *operator) deletePods(ctx context.Context, node string) error {
	pods, err := o.podsOn(ctx, node)
	for _, pod := range pods {
		if err := o.Kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewDeleteOptions(0)); ignoreNotFound(err) != nil {
			return err
		}
	}
	return err
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
