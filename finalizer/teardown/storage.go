package teardown

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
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
	silent := map[string]bool{}
	for _, name := range kubevirt.SortedNames(append(left.nodes(), others...)) {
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
	volumes := volume.Bound(claims)
	if err != nil || len(volumes) == 0 {
		return nil, err
	}
	all, err := kube.Attachments.List(ctx, r.client, "", nil)
	if err != nil {
		return nil, err
	}
	byPV, err := r.attached(ctx, all, volumes...)
	if err != nil {
		return nil, err
	}
	attached := map[string][]belay.Blocker{}
	for _, claim := range claims {
		if claim.State == volume.ClaimBound {
			attached[claim.Name] = byPV[claim.Volume.PV]
		}
	}
	return attached, nil
}

// attached returns, by PersistentVolume, what keeps each volume on any node.
// Longhorn's blockers come first, as a manager that is down explains the rest.
func (r *reader) attached(ctx context.Context, all []*storagev1.VolumeAttachment, volumes ...volume.Volume) (map[string][]belay.Blocker, error) {
	states, err := r.backends(ctx, volumes...)
	if err != nil {
		return nil, err
	}
	blockers, onNode := map[string][]belay.Blocker{}, map[string][]volume.Volume{}
	var nodes []string
	for _, v := range volumes {
		blockers[v.PV] = leftInLonghorn(states[v.PV])
		for _, object := range all {
			if pv, node := object.Spec.Source.PersistentVolumeName, object.Spec.NodeName; pv != nil && *pv == v.PV {
				onNode[node], nodes = append(onNode[node], v), append(nodes, node)
			}
		}
	}
	for _, node := range kubevirt.SortedNames(nodes) {
		attachments, err := r.attachments(ctx, node, onNode[node]...)
		if err != nil {
			return nil, err
		}
		for _, attachment := range attachments {
			pv := attachment.Volume.PV
			blockers[pv] = append(blockers[pv], attachment.Blockers()...)
		}
	}
	return blockers, nil
}

// attachments takes at least one volume.
func (r *reader) attachments(ctx context.Context, node string, volumes ...volume.Volume) ([]volume.Attachment, error) {
	found, err := r.volumes.Attachments(ctx, node, volumes...)
	if err != nil || found[0].NodeReady {
		return found, err
	}
	evidence, err := r.fenced(ctx, node)
	for i := range found {
		found[i].SetEvidence(evidence)
	}
	return found, err
}

// backends reads the volumes in Longhorn, by PersistentVolume. To another
// driver's, it is not installed.
func (r *reader) backends(ctx context.Context, volumes ...volume.Volume) (map[string]longhorn.State, error) {
	states := map[string]longhorn.State{}
	var handles []string
	for _, v := range volumes {
		if v.Driver == longhorn.Driver {
			handles = append(handles, v.Handle)
		} else {
			states[v.PV] = longhorn.State{Presence: longhorn.NotInstalled}
		}
	}
	if len(handles) == 0 {
		return states, nil
	}
	byHandle, err := r.longhorn.ReadAll(ctx, handles...)
	if err != nil {
		return nil, err
	}
	for _, v := range volumes {
		if v.Driver == longhorn.Driver {
			states[v.PV] = byHandle[v.Handle]
		}
	}
	return states, nil
}

// leftInLonghorn returns what remains of any workload's use of the volume.
func leftInLonghorn(state longhorn.State) []belay.Blocker {
	var blockers []belay.Blocker
	for _, node := range kubevirt.SortedNames(append(state.Published(), state.Node, state.CurrentNode)) {
		blockers = append(blockers, state.Detached(node)...)
	}
	return slices.Concat(blockers, state.NoMigration())
}
