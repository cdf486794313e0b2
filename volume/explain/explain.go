// Package explain says what blocks a claim, a VM, a migration or a node.
//
// It is a snapshot, made of several reads: what is merely under way shows as a
// blocker too, so ask twice before acting. It writes nothing, reads no token, and
// works in a cluster where no belay controller runs, with or without KubeVirt and
// Longhorn.
//
// Each answer is a [Tree] that follows pod, claim, PersistentVolume,
// VolumeAttachment, ticket, engine and replica, to print or to marshal.
package explain

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// ErrNotFound means that the object asked about does not exist, and that nothing
// of it is left.
var ErrNotFound = errors.New("not found")

// Options configure an [Explainer].
type Options struct {
	// Backends are storage systems other than Longhorn.
	Backends []volume.Backend
	// Evidence says which nodes are fenced. Without it, none is.
	Evidence fencing.Reader
}

// Explainer answers questions about a cluster. It is safe for concurrent use.
type Explainer struct {
	client    *kube.Client
	inspector *volume.Inspector
	evidence  fencing.Reader
}

// New returns an Explainer. It does no I/O. The role belay-explain, in
// examples/manifests/rbac, holds what it needs.
func New(host belay.Host, opts Options) (*Explainer, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	backend, err := longhorn.New(host, longhorn.Options{})
	if err != nil {
		return nil, err
	}
	backends := append([]volume.Backend{backend}, opts.Backends...)
	inspector, err := volume.NewInspector(host, volume.InspectOptions{Backends: backends, Evidence: opts.Evidence})
	if err != nil {
		return nil, err
	}
	return &Explainer{client: client, inspector: inspector, evidence: opts.Evidence}, nil
}

// Claim explains a PersistentVolumeClaim.
func (e *Explainer) Claim(ctx context.Context, claim types.NamespacedName) (*Tree, error) {
	ref := kube.Claims.Ref(claim.Namespace, claim.Name)
	if err := checkName(ref); err != nil {
		return nil, err
	}
	reports, err := e.inspector.Claims(ctx, claim.Namespace, claim.Name)
	if err != nil {
		return nil, err
	}
	report := reports[0]
	if report.Claim.State == volume.ClaimMissing && len(report.Users) == 0 {
		return nil, notFound(ref)
	}
	return volumeTree(report, report.Blockers()), nil
}

// Node explains what keeps volumes on a node, as a drain would meet it: a pod
// that uses a volume there is a blocker. The Node may have been deleted.
func (e *Explainer) Node(ctx context.Context, name string) (*Tree, error) {
	ref := kube.Nodes.Ref("", name)
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		return nil, fmt.Errorf("%q is not a node's name: %s", name, problems[0])
	}
	node, err := kube.Nodes.Get(ctx, e.client, "", name)
	if err != nil {
		return nil, err
	}
	reports, err := e.inspector.All(ctx)
	if err != nil {
		return nil, err
	}
	tree := &Tree{Object: ref, Status: nodeStatus(node)}
	for _, report := range reports {
		if a, found := report.On(name); found {
			tree.Children = append(tree.Children, volumeTree(report, append(report.Blockers(), a.Blockers()...)))
		}
	}
	if node == nil && len(tree.Children) == 0 {
		return nil, notFound(ref)
	}
	return tree, nil
}

func checkName(ref belay.Ref) error {
	problems := slices.Concat(validation.IsDNS1123Label(ref.Namespace), validation.IsDNS1123Subdomain(ref.Name))
	if len(problems) > 0 {
		return fmt.Errorf("%q is not the namespace and name of a %s: %s", ref.Namespace+"/"+ref.Name, ref.Kind, strings.Join(problems, "; "))
	}
	return nil
}

func notFound(ref belay.Ref) error { return fmt.Errorf("%s: %w", ref, ErrNotFound) }
