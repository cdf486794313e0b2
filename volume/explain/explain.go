// Package explain says what is stuck: in a whole cluster, or about one claim, VM,
// migration, backup or node.
//
// [Explainer.Status] lists causes, and leaves out what is merely under way. The other
// answers are each a [Tree] that follows pod, claim, PersistentVolume, VolumeAttachment,
// ticket, engine and replica. In a tree, what is under way shows as a blocker too.
//
// It writes nothing, and works in a cluster where no belay controller runs, with or
// without KubeVirt, Longhorn and Harvester.
package explain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// Options configure an [Explainer].
type Options struct {
	// Backends are storage systems other than Longhorn.
	Backends []volume.Backend
	// Evidence says which nodes are fenced. Without it, none is.
	Evidence fencing.Reader

	// After is how long an error may last before it is a finding. A step that reports
	// none gets five times as long. The default is a minute.
	After time.Duration
	// Now returns the cluster's time. The default is the host's clock.
	Now func() time.Time
	// Omitted are the namespaces that the host's client leaves out without an error, as
	// one that reads a support bundle does. They count as hidden, not as empty.
	Omitted []string

	// Tokens, if set, has [Explainer.Status] cover tokens.
	Tokens *cancellation.Manager
	// EvidenceNamespace is where a failover keeps what it knows of its fencers. The
	// default is "belay-fencing".
	EvidenceNamespace string
	// NodesWithFencers should each have a fencer that is believed, as should any node that
	// once had one.
	NodesWithFencers []string
}

// Explainer answers questions about a cluster. It is safe for concurrent use.
type Explainer struct {
	client   *kube.Client
	longhorn *longhorn.Backend
	opts     Options
}

// New returns an Explainer. It does no I/O. The role belay-explain, in
// examples/manifests/rbac, holds what it needs. With fewer rights, an answer names
// what was hidden from it.
func New(host belay.Host, opts Options) (*Explainer, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	if opts.After < 0 {
		return nil, errors.New("explain.Options.After is negative")
	}
	opts.After, opts.EvidenceNamespace = cmp.Or(opts.After, time.Minute), cmp.Or(opts.EvidenceNamespace, evidence.DefaultNamespace)
	if opts.Now == nil {
		opts.Now = client.Clock.Now
	}
	e := &Explainer{client: client, opts: opts}
	if e.longhorn, err = longhorn.New(host, longhorn.Options{}); err != nil {
		return nil, err
	}
	if _, err := e.newInspector(nil); err != nil {
		return nil, err
	}
	return e, nil
}

// subject reads the object that was asked about. That one must not be hidden.
func subject[T any](s *snapshot, kind kube.Resource[T], key types.NamespacedName) (*T, error) {
	problems := slices.Concat(validation.IsDNS1123Label(key.Namespace), validation.IsDNS1123Subdomain(key.Name))
	if len(problems) > 0 {
		return nil, fmt.Errorf("%q is not the namespace and name of a %s: %s", key, kind.Kind, strings.Join(problems, "; "))
	}
	return kind.Get(s.ctx, s.client, key.Namespace, key.Name)
}

func (s *snapshot) finish(tree *Tree) (*Tree, error) {
	if s.err != nil {
		return nil, s.err
	}
	tree.Hidden = s.unseen()
	return tree, nil
}

func (s *snapshot) notFound(ref belay.Ref) (*Tree, error) {
	return nil, cmp.Or(s.err, error(&apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusNotFound, Reason: metav1.StatusReasonNotFound, Message: ref.String() + ": not found",
	}}))
}

// Explain explains an object by its kind: a VirtualMachine, a VirtualMachineInstance or its
// migration, a PersistentVolumeClaim, a Node, a node's Drain, or Harvester's VirtualMachineBackup
// or VirtualMachineRestore.
//
// Here and in the methods for one kind, the error satisfies apierrors.IsNotFound if the
// object does not exist, and nothing of it is left.
func (e *Explainer) Explain(ctx context.Context, object belay.Ref) (*Tree, error) {
	switch key := (types.NamespacedName{Namespace: object.Namespace, Name: object.Name}); object.Kind {
	case kubevirt.VMs.Kind, kubevirt.VMIs.Kind:
		return e.VM(ctx, key)
	case kubevirt.Migrations.Kind:
		return e.Migration(ctx, key)
	case kube.Claims.Kind:
		return e.Claim(ctx, key)
	case kube.Nodes.Kind:
		return e.Node(ctx, key.Name)
	case kindDrain:
		return e.explainDrain(ctx, key.Name)
	case harvester.Backups.Kind:
		return e.explainBackup(ctx, key)
	case harvester.Restores.Kind:
		return e.explainRestore(ctx, key)
	}
	return nil, fmt.Errorf("objects of the kind %q cannot be explained", object.Kind)
}

// Claim explains a PersistentVolumeClaim.
func (e *Explainer) Claim(ctx context.Context, claim types.NamespacedName) (*Tree, error) {
	s := e.snapshot(ctx)
	if _, err := subject(s, kube.Claims, claim); err != nil {
		return nil, err
	}
	reports := s.inspect(claim.Namespace, claim.Name)
	if len(reports) == 0 || reports[0].Claim.State == volume.ClaimMissing && len(reports[0].Users) == 0 {
		return s.notFound(kube.Claims.Ref(claim.Namespace, claim.Name))
	}
	return s.finish(s.volumeTree(reports[0], reports[0].Blockers()))
}

func (s *snapshot) subjectNode(name string) (*corev1.Node, error) {
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		return nil, fmt.Errorf("%q is not a node's name: %s", name, problems[0])
	}
	return kube.Nodes.Get(s.ctx, s.client, "", name)
}

// Node explains what keeps volumes on a node, as a drain would meet it: a pod that uses
// a volume there is a blocker. If the node is cordoned, it adds what holds up
// its drain. The Node may have been deleted.
func (e *Explainer) Node(ctx context.Context, name string) (*Tree, error) {
	s := e.snapshot(ctx)
	node, err := s.subjectNode(name)
	if err != nil {
		return nil, err
	}
	tree := &Tree{Object: kube.Nodes.Ref("", name), Status: nodeStatus(node)}
	for _, report := range s.survey() {
		if a, found := report.On(name); found {
			blockers := s.blockersOf(report)
			if s.seesUsers(report) {
				blockers = append(blockers, a.Blockers()...)
			}
			tree.Children = append(tree.Children, s.volumeTree(report, blockers))
		}
	}
	if node == nil && len(tree.Children) == 0 {
		return s.notFound(tree.Object)
	}
	if node != nil {
		s.addDrain(tree, node)
	}
	return s.finish(tree)
}

// explainDrain explains what holds up the emptying of a node: its VMs' migrations, disruption
// budgets, and what Longhorn keeps there. A node that is not cordoned, tainted or on
// its way into maintenance has nothing.
func (e *Explainer) explainDrain(ctx context.Context, name string) (*Tree, error) {
	s := e.snapshot(ctx)
	node, err := s.subjectNode(name)
	if err != nil {
		return nil, err
	}
	if node == nil {
		return s.notFound(kube.Nodes.Ref("", name))
	}
	tree := &Tree{Object: drain{node: node}.ref(), Status: "node " + nodeStatus(node)}
	if d, leaving := s.drainOf(node); leaving && len(d.pods()) > 0 {
		tree.explain(s, s.nodeCauses(name))
	}
	s.addDrain(tree, node)
	return s.finish(tree)
}

func (s *snapshot) addDrain(tree *Tree, node *corev1.Node) {
	d, leaving := s.drainOf(node)
	if !leaving && !slices.ContainsFunc(s.guestsOn("", node.Name), func(g guest) bool { return g.vmi.Marked() }) {
		return
	}
	for _, w := range d.waits("", leaving && d.upgrade == nil) {
		at := slices.IndexFunc(tree.Children, func(child *Tree) bool { return child.Object == w.object })
		if at < 0 {
			at = len(tree.Children)
			tree.add(w.object)
		}
		branch := tree.Children[at]
		// A drain's tree also shows what is merely under way, or of unknown age.
		for _, c := range w.causes {
			if (c.depth == working || c.depth == waiting) && c.Reason != "" && (c.Reason != ReasonNoProgress || c.since.IsZero()) {
				branch.show(c.Blocker)
			}
		}
		branch.explain(s, w.causes)
	}
}

// explainBackup explains a VirtualMachineBackup of Harvester's, down to Longhorn's uploads.
func (e *Explainer) explainBackup(ctx context.Context, key types.NamespacedName) (*Tree, error) {
	s := e.snapshot(ctx)
	b, err := subject(s, harvester.Backups, key)
	if err != nil {
		return nil, err
	}
	if b == nil {
		return s.notFound(harvester.Backups.Ref(key.Namespace, key.Name))
	}
	tree := &Tree{Object: harvester.Backups.RefTo(b), Status: progress(b, b.WasReady())}
	for _, v := range b.Status.Volumes {
		if snapshot := named(s, harvester.Snapshots, b.Namespace, v.Name); snapshot != nil {
			branch := tree.add(harvester.Snapshots.RefTo(snapshot), progress(snapshot, snapshot.Status.ReadyToUse))
			if upload := s.uploadOf(snapshot, v.LonghornBackup); upload != nil {
				branch.add(lh.Backups.RefTo(upload), upload.Status.State)
			}
		}
	}
	tree.explain(s, s.backupCauses(b))
	return s.finish(tree)
}

// explainRestore explains a VirtualMachineRestore of Harvester's.
func (e *Explainer) explainRestore(ctx context.Context, key types.NamespacedName) (*Tree, error) {
	s := e.snapshot(ctx)
	r, err := subject(s, harvester.Restores, key)
	if err != nil {
		return nil, err
	}
	if r == nil {
		return s.notFound(harvester.Restores.Ref(key.Namespace, key.Name))
	}
	tree := &Tree{Object: harvester.Restores.RefTo(r), Status: progress(r, r.Status.Complete)}
	tree.explain(s, s.restoreCauses(r))
	return s.finish(tree)
}

func progress(obj metav1.Object, finished bool) string {
	return phrase(when(finished, "finished"), when(!finished, "unfinished"), when(obj.GetDeletionTimestamp() != nil, deleting))
}
