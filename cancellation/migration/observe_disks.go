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

// observeDisks reads Kubernetes before Longhorn, whose state follows a VolumeAttachment
// and outlasts it. So a node that is clean in both has really been left.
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
	volumes, err := p.volumes.Volumes(ctx, p.subject.Namespace, p.facts.claims...)
	if err != nil {
		return err
	}
	for _, v := range volumes {
		p.disks = append(p.disks, disk{Volume: v, placements: map[string]placement{}})
	}
	if err := p.observePlacements(ctx, p.losingNodes(attached), volumes); err != nil {
		return err
	}
	states, err := p.longhorn.ReadVolumes(ctx, volumes...)
	if err != nil {
		return err
	}
	for i, v := range volumes {
		if state := states[v]; state.Presence != longhorn.NotInstalled {
			p.disks[i].longhorn = &state
		}
	}
	// A ticket is orphaned only if its VolumeAttachment is missing after it was seen.
	// Otherwise it may be that of an attach that is just starting.
	again := slices.DeleteFunc(p.losingNodes(attached), func(node string) bool {
		return !slices.ContainsFunc(p.disks, func(d disk) bool {
			on, read := d.placements[node]
			return !read || on.Object == nil && d.longhorn != nil && d.longhorn.HasTicket(node)
		})
	})
	if err := p.observePlacements(ctx, again, volumes); err != nil {
		return err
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

func (p *pass) observePlacements(ctx context.Context, nodes []string, volumes []volume.Volume) error {
	for _, node := range nodes {
		if err := p.observePlacementsOn(ctx, node, volumes); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) observePlacementsOn(ctx context.Context, node string, volumes []volume.Volume) error {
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
	pods, err := kube.Pods.List(ctx, p.client, p.subject.Namespace, kube.RunningOn(node))
	losing := p.guest().LosingPods()
	return slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool {
		orphan := kubevirt.IsHotplug(pod) && !slices.ContainsFunc(pods, func(launcher *corev1.Pod) bool {
			return launcher.UID == kubevirt.ControllerUID(pod)
		})
		return orphan || pod.DeletionTimestamp != nil || p.ours(pod) ||
			slices.ContainsFunc(losing, func(loser *corev1.Pod) bool { return loser.UID == pod.UID })
	}), err
}
