package teardown

import (
	"context"
	"slices"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/kubevirt"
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
	backend, err := longhorn.New(host, longhorn.Options{Namespace: opts.LonghornNamespace})
	if err != nil {
		return nil, err
	}
	return &reader{client: client, volumes: volumes, longhorn: backend, evidence: opts.Evidence}, nil
}

func (r *reader) fenced(ctx context.Context, node string) (bool, error) {
	if r.evidence == nil {
		return false, nil
	}
	evidence, err := r.evidence.Evidence(ctx, node)
	return evidence != nil && err == nil, err
}

// silent returns those of the nodes that are neither Ready nor fenced.
func (r *reader) silent(ctx context.Context, nodes []string) (map[string]bool, error) {
	silent := map[string]bool{}
	for _, name := range kubevirt.SortedNames(nodes) {
		node, err := kube.Nodes.Get(ctx, r.client, "", name)
		if err != nil {
			return nil, err
		}
		if kube.NodeReady(node) {
			continue
		}
		fenced, err := r.fenced(ctx, name)
		if err != nil {
			return nil, err
		}
		silent[name] = !fenced
	}
	return silent, nil
}

// attachedClaims returns, by claim, what keeps its volume on any node.
func (r *reader) attachedClaims(ctx context.Context, namespace string, names ...string) (map[string][]belay.Blocker, error) {
	claims, err := r.volumes.Claims(ctx, namespace, names...)
	if err != nil || len(volume.Bound(claims)) == 0 {
		return nil, err
	}
	all, err := kube.Attachments.List(ctx, r.client, "", nil)
	if err != nil {
		return nil, err
	}
	attached := map[string][]belay.Blocker{}
	for _, claim := range claims {
		if claim.State != volume.ClaimBound {
			continue
		}
		if attached[claim.Name], err = r.attached(ctx, claim.Volume, all); err != nil {
			return nil, err
		}
	}
	return attached, nil
}

// attached returns what keeps the volume on any node. Longhorn's blockers come
// first, as a manager that is down explains the rest.
func (r *reader) attached(ctx context.Context, v volume.Volume, all []*storagev1.VolumeAttachment) ([]belay.Blocker, error) {
	state, err := r.backend(ctx, v)
	if err != nil {
		return nil, err
	}
	blockers := leftInLonghorn(state)
	for _, object := range all {
		if pv := object.Spec.Source.PersistentVolumeName; pv == nil || *pv != v.PV {
			continue
		}
		attachment, err := r.attachment(ctx, v, object.Spec.NodeName)
		if err != nil {
			return nil, err
		}
		blockers = append(blockers, attachment.Blockers()...)
	}
	return blockers, nil
}

func (r *reader) attachment(ctx context.Context, v volume.Volume, node string) (volume.Attachment, error) {
	found, err := r.volumes.Attachments(ctx, node, v)
	if err != nil {
		return volume.Attachment{}, err
	}
	attachment := found[0]
	if !attachment.NodeReady {
		attachment.Fenced, err = r.fenced(ctx, node)
	}
	return attachment, err
}

// backend reads a volume in Longhorn. To another driver's, it is not installed.
func (r *reader) backend(ctx context.Context, v volume.Volume) (longhorn.State, error) {
	if v.Driver != longhorn.Driver {
		return longhorn.State{Presence: longhorn.NotInstalled}, nil
	}
	return r.longhorn.Read(ctx, v.Handle)
}

// leftInLonghorn returns what remains of any workload's use of the volume.
func leftInLonghorn(state longhorn.State) []belay.Blocker {
	var blockers []belay.Blocker
	for _, node := range kubevirt.SortedNames(append(state.Published(), state.Node, state.CurrentNode)) {
		blockers = append(blockers, state.Detached(node)...)
	}
	return slices.Concat(blockers, state.NoMigration())
}
