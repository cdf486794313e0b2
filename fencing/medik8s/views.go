package medik8s

import (
	"cmp"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
)

const (
	// labelOutage marks belay's own requests with the silence that they are for.
	labelOutage = "fencing.harvesterhci.io/outage"

	annotationNode     = "remediation.medik8s.io/node-name"
	annotationTimedOut = "remediation.medik8s.io/nhc-timed-out"

	conditionSucceeded      = "Succeeded"
	conditionDisabled       = "Disabled"
	conditionAgentSucceeded = "FenceAgentActionSucceeded"
)

// operator is what differs between the kinds.
type operator struct {
	name         string
	strength     fencing.Strength
	remediations kube.Resource[remediation]
	templates    kube.Resource[template]
	// capable is the annotation, if any, that a node must have.
	capable string
	// fenced returns the reading of a remediation that has not failed, if it has
	// ended the node's boot.
	fenced func(r *remediation, node string) (fencing.Reading, bool)
}

var operators = map[Kind]operator{
	FenceAgents: newOperator(FenceAgents, operator{name: "fence-agents-remediation", strength: fencing.Observed, fenced: agentFenced}),
	SelfNode: newOperator(SelfNode, operator{
		name: "self-node-remediation", strength: fencing.Assumed, fenced: watchdogFenced,
		capable: "is-reboot-capable.self-node-remediation.medik8s.io",
	}),
}

func newOperator(kind Kind, o operator) operator {
	group, singular := schema.GroupVersion{Group: o.name + ".medik8s.io", Version: "v1alpha1"}, strings.ToLower(string(kind))
	o.remediations = kube.Resource[remediation]{GVR: group.WithResource(singular + "s"), Kind: string(kind)}
	o.templates = kube.Resource[template]{GVR: group.WithResource(singular + "templates"), Kind: string(kind) + "Template"}
	return o
}

// remediation is either kind.
type remediation struct {
	metav1.ObjectMeta `json:"metadata"`
	// Spec is copied from a template whole, with fields that belay does not know.
	Spec   runtime.RawExtension `json:"spec"`
	Status struct {
		Conditions []metav1.Condition `json:"conditions,omitempty"`
		// The rest is SelfNodeRemediation's.
		Phase               string       `json:"phase,omitempty"`
		TimeAssumedRebooted *metav1.Time `json:"timeAssumedRebooted,omitempty"`
		LastError           string       `json:"lastError,omitempty"`
	} `json:"status"`
}

type template struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Template struct {
			Spec runtime.RawExtension `json:"spec"`
		} `json:"template"`
	} `json:"spec"`
}

func (r *remediation) node() string { return cmp.Or(r.Annotations[annotationNode], r.Name) }

func (r *remediation) ours() bool { return r.Labels[labelOutage] != "" }

func (r *remediation) timedOut() bool {
	_, ok := r.Annotations[annotationTimedOut]
	return ok
}

func (r *remediation) is(condition string, status metav1.ConditionStatus) bool {
	return meta.IsStatusConditionPresentAndEqual(r.Status.Conditions, condition, status)
}
