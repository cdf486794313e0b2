package belay

import (
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Progress is the result of one step. Waiting is not an error: a step that
// cannot finish yet says when to call it again, and what holds it up. A lost race is
// waiting too, and so are bad input and a refused request, which are blockers.
type Progress struct {
	// Done means that nothing is left to do, and that this was verified.
	Done bool `json:"done"`
	// RequeueAfter is the longest to wait before the next step. It is
	// positive unless Done, even beside an error. Step again whenever it is
	// positive: a failover is Done for a healthy node, which can die at any time.
	RequeueAfter time.Duration `json:"-"`
	// Actions are the writes that the step made or, in a dry run, would make.
	Actions []Action `json:"actions,omitempty"`
	// Blockers are what the operation waits for.
	Blockers []Blocker `json:"blockers,omitempty"`
}

// Action is one write to the cluster or to a power source.
type Action struct {
	// Verb is a short imperative, such as "delete" or "remove finalizer".
	Verb   string `json:"verb"`
	Object Ref    `json:"object"`
	// Detail says what the verb alone does not, such as why.
	Detail string `json:"detail,omitempty"`
}

func (a Action) String() string {
	if a.Detail == "" {
		return fmt.Sprintf("%s %s", a.Verb, a.Object)
	}
	return fmt.Sprintf("%s %s: %s", a.Verb, a.Object, a.Detail)
}

// Blocker is something that an operation waits for, and what to do about it.
type Blocker struct {
	Reason  Reason `json:"reason"`
	Object  Ref    `json:"object"`
	Message string `json:"message"`
	Remedy  string `json:"remedy"`
}

func (b Blocker) String() string {
	return fmt.Sprintf("%s: %s: %s", b.Reason, b.Object, b.Message)
}

// Condition renders the blocker as a true condition of type "Blocked", for
// meta.SetStatusCondition, which stamps its time.
func (b Blocker) Condition() metav1.Condition {
	return metav1.Condition{
		Type:    "Blocked",
		Status:  metav1.ConditionTrue,
		Reason:  string(b.Reason),
		Message: fmt.Sprintf("%s: %s Remedy: %s", b.Object, b.Message, b.Remedy),
	}
}

// Reason names a kind of blocker. It is a constant, fit for a metric's
// attribute, and has a line in the runbook. Each package declares its own
// beside these.
type Reason string

// Reasons that any workflow can give.
const (
	// ReasonFencingRequired: a node cannot confirm that it has stopped, and
	// there is no evidence that it has.
	ReasonFencingRequired Reason = "FencingRequired"
	// ReasonPodRunning: a pod has yet to stop.
	ReasonPodRunning Reason = "PodRunning"
	// ReasonForbidden: the host's RBAC does not allow a request.
	ReasonForbidden Reason = "Forbidden"
	// ReasonWebhookUnavailable: an admission webhook that covers a write does
	// not answer.
	ReasonWebhookUnavailable Reason = "WebhookUnavailable"
	// ReasonWebhookDenied: an admission webhook refused a write.
	ReasonWebhookDenied Reason = "WebhookDenied"
	// ReasonStepTimedOut: the API server is too slow for a read to justify a write.
	ReasonStepTimedOut Reason = "StepTimedOut"
	// ReasonInvalidInput: an annotation, setting or record cannot be understood.
	ReasonInvalidInput Reason = "InvalidInput"
)

// Ref names an object for people. Its text form, which is also its JSON form,
// is "Kind name" or "Kind namespace/name".
type Ref struct {
	// Kind carries the API group where the kind alone is ambiguous, as in
	// "VolumeAttachment.longhorn.io".
	Kind      string
	Namespace string
	Name      string
}

func (r Ref) String() string {
	name := r.Name
	if r.Namespace != "" {
		name = r.Namespace + "/" + name
	}
	return strings.TrimSpace(r.Kind + " " + name)
}

// MarshalText implements encoding.TextMarshaler.
func (r Ref) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler. It accepts any text, so
// that a record written by another tool still opens.
func (r *Ref) UnmarshalText(text []byte) error {
	kind, name, _ := strings.Cut(string(text), " ")
	*r = Ref{Kind: kind, Name: name}
	if namespace, rest, ok := strings.Cut(name, "/"); ok && namespace != "" {
		r.Namespace, r.Name = namespace, rest
	}
	return nil
}
