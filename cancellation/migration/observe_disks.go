package migration

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// observeDisks reads Longhorn before Kubernetes. A ticket is written after its
// VolumeAttachment, so one whose VolumeAttachment is then missing is orphaned, and
// not an attach that is just starting.
func (p *pass) observeDisks(ctx context.Context) error {
	// The target pod may have come and gone unseen. Only what it left can then say
	// where it was.
	var attached nodesByVolume
	if p.locate() != guest.OnTarget && p.facts.target == "" {
		var err error
		if attached, err = p.attachedNodes(ctx); err != nil {
			return err
		}
	}
	claims, err := p.volumes.Claims(ctx, p.subject.Namespace, p.facts.claims...)
	if err != nil {
		return err
	}
	released, err := p.releasedVolumes(ctx, claims)
	if err != nil {
		return err
	}
	volumes := append(volume.Bound(claims), released...)
	states, err := p.longhorn.ReadVolumes(ctx, volumes...)
	if err != nil {
		return err
	}
	for _, v := range volumes {
		d := disk{Volume: v, placements: map[string]placement{}}
		if state := states[v]; state.Presence != longhorn.NotInstalled {
			d.longhorn = &state
		}
		p.disks = append(p.disks, d)
	}
	for _, node := range p.losingNodes(attached) {
		if err := p.observePlacements(ctx, node, volumes); err != nil {
			return err
		}
	}
	p.disksRead = true
	return p.observeLocks(ctx)
}

// losingNodes never includes one that may hold the guest, whatever the facts say.
func (s *snapshot) losingNodes(attached nodesByVolume) []string {
	var nodes []string
	at := s.locate()
	if at != guest.OnSource {
		nodes = append(nodes, s.facts.source)
	}
	if at != guest.OnTarget {
		nodes = append(nodes, s.facts.target)
	}
	if at != guest.OnTarget && s.facts.target == "" {
		for _, d := range s.disks {
			nodes = append(nodes, attached[d.PV]...)
			if d.longhorn != nil {
				nodes = append(nodes, d.longhorn.Nodes()...)
			}
		}
	}
	return slices.DeleteFunc(kubevirt.SortedNames(nodes), s.guest().MayBeOn)
}

func (p *pass) observePlacements(ctx context.Context, node string, volumes []volume.Volume) error {
	if len(volumes) == 0 {
		return nil
	}
	attachments, err := p.volumes.PodsOnly().Attachments(ctx, node, volumes...)
	if err != nil {
		return err
	}
	var others []*corev1.Pod
	if slices.ContainsFunc(attachments, func(a volume.Attachment) bool { return len(a.Pods) > 0 }) {
		if others, err = p.otherWorkloads(ctx, node); err != nil {
			return err
		}
	}
	evidence := p.evidence(ctx, node)
	for i, attachment := range attachments {
		attachment.SetEvidence(evidence)
		p.disks[i].placements[node] = placement{Attachment: attachment, taken: slices.ContainsFunc(others, func(pod *corev1.Pod) bool {
			return slices.Contains(kube.PodClaims(pod), attachment.Volume.Claim.Name)
		})}
	}
	return nil
}

// otherWorkloads returns the pods on the node that mean to stay, and are no
// remains of this migration. A hotplug pod whose launcher has gone is such remains.
func (p *pass) otherWorkloads(ctx context.Context, node string) ([]*corev1.Pod, error) {
	pods, err := kube.Pods.List(ctx, p.client, p.subject.Namespace, kube.OnNode(node))
	losing := p.guest().LosingPods()
	return slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool {
		orphan := kubevirt.IsHotplug(pod) && !slices.ContainsFunc(pods, func(launcher *corev1.Pod) bool {
			return launcher.UID == kubevirt.ControllerUID(pod) && !kube.PodStopped(launcher)
		})
		return orphan || kube.PodStopped(pod) || pod.DeletionTimestamp != nil || p.ours(pod) ||
			slices.ContainsFunc(losing, func(loser *corev1.Pod) bool { return loser.UID == pod.UID })
	}), err
}
