package teardown

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// reader reads nodes and storage, for the controller and the guards alike.
type reader struct {
	client   *kube.Client
	volumes  *volume.Reader
	longhorn *longhorn.Backend
	evidence fencing.Reader
}

func newReader(host belay.Host, opts GuardOptions) (*reader, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	volumes, err := volume.NewReader(host)
	if err != nil {
		return nil, err
	}
	backend, err := longhorn.New(host, longhorn.Options{})
	if err != nil {
		return nil, err
	}
	return &reader{client: client, volumes: volumes, longhorn: backend, evidence: opts.Evidence}, nil
}

func (r *reader) fenced(ctx context.Context, node string) (*fencing.Evidence, error) {
	if r.evidence == nil {
		return nil, nil
	}
	return r.evidence.Evidence(ctx, node)
}

// silent returns those of the pods' nodes, and of the others, that are neither
// Ready nor fenced since their pods were made.
func (r *reader) silent(ctx context.Context, left pods, others ...string) (map[string]bool, error) {
	silent, nodes := map[string]bool{}, slices.Clone(others)
	for _, pod := range left {
		nodes = append(nodes, pod.Spec.NodeName)
	}
	for _, name := range kubevirt.SortedNames(nodes) {
		node, err := kube.Nodes.Get(ctx, r.client, "", name)
		if err != nil {
			return nil, err
		}
		if kube.NodeReady(node) {
			continue
		}
		evidence, err := r.fenced(ctx, name)
		if err != nil {
			return nil, err
		}
		silent[name] = evidence == nil || slices.ContainsFunc(left, func(pod *corev1.Pod) bool {
			return pod.Spec.NodeName == name && !evidence.Covers(pod.CreationTimestamp.Time)
		})
	}
	return silent, nil
}

// attachedClaims returns, by claim, what keeps its volume on any node.
func (r *reader) attachedClaims(ctx context.Context, namespace string, names ...string) (map[string][]belay.Blocker, error) {
	claims, err := r.volumes.Claims(ctx, namespace, names...)
	if err != nil {
		return nil, err
	}
	byVolume, err := r.attached(ctx, volume.Bound(claims)...)
	attached := map[string][]belay.Blocker{}
	for v, blockers := range byVolume {
		attached[v.Claim.Name] = blockers
	}
	return attached, err
}

// attached returns what keeps each volume on any node. Longhorn's blockers come first,
// as a manager that is down explains the rest.
func (r *reader) attached(ctx context.Context, volumes ...volume.Volume) (map[volume.Volume][]belay.Blocker, error) {
	attachments, err := r.volumes.Attached(ctx, volumes...)
	if err != nil {
		return nil, err
	}
	states, err := r.longhorn.ReadVolumes(ctx, volumes...)
	blockers := map[volume.Volume][]belay.Blocker{}
	for v, state := range states {
		blockers[v] = leftInLonghorn(state)
	}
	evidence := map[string]*fencing.Evidence{}
	for _, a := range attachments {
		if _, asked := evidence[a.Node]; !asked && !a.NodeReady && err == nil {
			evidence[a.Node], err = r.fenced(ctx, a.Node)
		}
		a.SetEvidence(evidence[a.Node])
		blockers[a.Volume] = append(blockers[a.Volume], a.Blockers()...)
	}
	return blockers, err
}

// leftInLonghorn returns what remains of any workload's use of the volume.
func leftInLonghorn(state longhorn.State) []belay.Blocker {
	var blockers []belay.Blocker
	for _, node := range kubevirt.SortedNames(append(state.Published(), state.Node, state.CurrentNode)) {
		blockers = append(blockers, state.Detached(node)...)
	}
	return slices.Concat(blockers, state.NoMigration())
}
