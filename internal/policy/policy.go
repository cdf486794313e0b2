// Package policy finds out which of belay's admission policies the API server enforces.
// It asks with dry-run writes, which are judged like real ones and store nothing: that a
// policy's objects exist does not show that it is bound, denies, or has been loaded.
package policy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// Names that the files in examples/manifests/policies share with the code.
const (
	// LabelBarred is on a VMI, and holds the UID of the migration that may publish no ports.
	LabelBarred = "cancellation.harvesterhci.io/barred-migration"
	// AnnotationProbe makes a dry run a probe.
	AnnotationProbe = "cancellation.harvesterhci.io/probe"
	// Answer is how every policy refuses its probe.
	Answer = "The policy is in force."

	labelStamp = "cancellation.harvesterhci.io/stamp"
)

// Policy is a ValidatingAdmissionPolicy, with the binding of the same name.
type Policy struct {
	Name string
	// Purpose says what it refuses, for people.
	Purpose string
	// OnRequest means that the default manifests leave it out.
	OnRequest bool

	// selects are the labels without which it looks at no object.
	selects map[string]string
	// takesTokens means that it has Leases for parameters, one of its own name among them.
	takesTokens bool
}

// The policies.
var (
	Bar           = Policy{Name: "belay-migration-bar", Purpose: "the ports of an aborted migration", selects: map[string]string{LabelBarred: ""}}
	Gate          = Policy{Name: "belay-migration-gate", Purpose: "a migration before the last is verified", takesTokens: true}
	Stamps        = Policy{Name: "belay-stamped-objects", Purpose: "an object stamped with a cancelled token", takesTokens: true, selects: map[string]string{labelStamp: ""}}
	RoleTokens    = Policy{Name: "belay-role-tokens", Purpose: "other Leases to the role tokens"}
	RoleAttest    = Policy{Name: "belay-role-attest", Purpose: "anything but attestations to the role attest"}
	TaintGuard    = Policy{Name: "belay-taint-guard", Purpose: "the out-of-service taint without evidence", OnRequest: true}
	LauncherGuard = Policy{
		Name: "belay-launcher-guard", Purpose: "force-deleting a launcher without evidence", OnRequest: true,
		selects: map[string]string{kubevirt.LabelComponent: kubevirt.ComponentLauncher},
	}

	All = []Policy{Bar, Gate, Stamps, RoleTokens, RoleAttest, TaintGuard, LauncherGuard}
)

// State is what a probe showed.
type State string

// The states.
const (
	InForce State = "InForce"
	// Off is a policy that is absent, unbound or bound only to warn, as all are before Kubernetes 1.30.
	Off State = "Off"
	// Stale is a policy that is installed, but for which the API server reads no tokens.
	Stale State = "Stale"
	// Unknown means that the probe failed.
	Unknown State = "Unknown"
)

// Status is one policy's state on the API server that answered.
type Status struct {
	Policy
	State State
	// Detail says why the state is Stale or Unknown.
	Detail string
}

// Probe returns the status of each of All. It needs the role tokens.
func Probe(ctx context.Context, host belay.Host, tokenNamespace string) []Status {
	client, unusable := kube.NewClient(host)
	found, _ := kube.Each(All, func(p Policy) (Status, error) {
		state, err := Unknown, unusable
		if err == nil {
			state, err = p.probe(kube.Live(ctx), client, tokenNamespace)
		}
		if err != nil {
			return Status{Policy: p, State: state, Detail: err.Error()}, nil
		}
		return Status{Policy: p, State: state}, nil
	})
	return found
}

// An API server stops its watch of Leases with the last policy that takes them, and does
// not start it again for the next.
var errStale = errors.New("the API server still judges by the tokens of an earlier installation: restart it")

// probe tries to create a Lease that every policy matches, besides what it is for.
func (p Policy) probe(ctx context.Context, client *kube.Client, namespace string) (State, error) {
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Namespace: namespace, Name: p.Name + "-probe", Labels: p.selects, Annotations: map[string]string{AnnotationProbe: ""},
	}}
	if p.takesTokens {
		parameter, err := kube.Leases.Get(ctx, client, namespace, p.Name)
		if err != nil {
			return Unknown, err
		}
		if parameter == nil {
			return Off, nil
		}
		lease.Annotations[AnnotationProbe] = string(parameter.UID)
	}
	switch _, err := kube.Leases.DryRunCreate(ctx, client, lease); {
	case err == nil:
		return Off, nil
	case p.said(err, Answer):
		return InForce, nil
	case p.said(err, staleAnswer):
		return Stale, errStale
	default:
		return Unknown, err
	}
}

// staleAnswer is for a probe that names a later Lease than the one that the policy was given.
const staleAnswer = "The policy's tokens are stale."

// said reports whether the error is this policy's refusal, in those words. A policy that
// is broken refuses too, in others.
func (p Policy) said(err error, words string) bool {
	return kube.IsDenied(err) && strings.Contains(err.Error(), fmt.Sprintf("ValidatingAdmissionPolicy '%s'", p.Name)) && strings.HasSuffix(err.Error(), words)
}

// Guarded reports whether both guards are in force. It needs the right to create Leases
// in the namespace.
func Guarded(ctx context.Context, client *kube.Client, namespace string) bool {
	off, _ := kube.Each([]Policy{TaintGuard, LauncherGuard}, func(p Policy) (bool, error) {
		state, err := p.probe(ctx, client, namespace)
		return err != nil || state != InForce, nil
	})
	return !slices.Contains(off, true)
}
