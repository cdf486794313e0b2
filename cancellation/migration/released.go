package migration

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// releasedVolumes returns the volumes of claims that have gone, if they were still
// attached to either side. KubeVirt deletes the loser's claim for TPM and EFI state,
// which goes with its pod, before its volume is detached.
func (p *pass) releasedVolumes(ctx context.Context, claims []volume.Claim) ([]volume.Volume, error) {
	gone := map[types.NamespacedName]bool{}
	for _, claim := range claims {
		if claim.State == volume.ClaimMissing {
			gone[claim.NamespacedName] = true
		}
	}
	if len(gone) == 0 || p.token.Lease.Name == "" {
		return nil, nil
	}
	attached, err := p.attachedNodes(ctx)
	if err != nil {
		return nil, err
	}
	var names []string
	for name, nodes := range attached {
		claim, known := p.claimsOf.Get(name)
		key, _ := claim.(types.NamespacedName)
		if (!known || gone[key]) && (slices.Contains(nodes, p.facts.source) || slices.Contains(nodes, p.facts.target)) {
			names = append(names, name)
		}
	}
	found, err := kube.Each(kubevirt.SortedNames(names), func(name string) ([]volume.Volume, error) {
		pv, err := kube.Volumes.Get(ctx, p.client, "", name)
		if pv == nil || pv.Spec.ClaimRef == nil {
			return nil, err
		}
		claim := types.NamespacedName{Namespace: pv.Spec.ClaimRef.Namespace, Name: pv.Spec.ClaimRef.Name}
		p.claimsOf.Add(name, claim)
		if v, isCSI := volume.FromPV(pv); isCSI && gone[claim] {
			return []volume.Volume{v}, nil
		}
		return nil, nil
	})
	return slices.Concat(found...), err
}
