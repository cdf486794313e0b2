package failover

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

func (c *Controller) readPods(ctx context.Context, node string) ([]*corev1.Pod, error) {
	return kube.Pods.List(ctx, c.client, "", kube.OnNode(node))
}

// readVolumesOn reads attachments and tickets, after the pods, in the order in which
// they let go.
func (c *Controller) readVolumesOn(ctx context.Context, s *snapshot) error {
	attachments, err := c.volumes.Node(ctx, s.name)
	if err != nil {
		return err
	}
	r := &s.remains
	for _, a := range attachments {
		if a.SetEvidence(s.evidence); a.Locked {
			r.ticketLocks = append(r.ticketLocks, a.Volume.Handle)
		} else {
			r.attachments = append(r.attachments, a)
		}
	}
	none, err := c.readTickets(ctx, s)
	if none && err == nil {
		return c.checkLonghornNamespace(ctx)
	}
	return kube.UnlessAbsent(err)
}

// readTickets also reports whether Longhorn's namespace has no volume at all.
func (c *Controller) readTickets(ctx context.Context, s *snapshot) (none bool, _ error) {
	r := &s.remains
	r.tickets, r.handovers = nil, nil
	volumes, err := lh.Attachments.List(ctx, c.client, c.client.LonghornNamespace, kube.All)
	if len(volumes) == 0 {
		return true, err
	}
	for _, v := range volumes {
		for id, t := range v.Spec.Tickets {
			if t.Type == longhorn.TicketCSI && t.NodeID == s.name {
				r.tickets = append(r.tickets, ticket{id: id, object: lh.Attachments.RefTo(v)})
			}
		}
	}
	slices.SortFunc(r.tickets, func(a, b ticket) int { return strings.Compare(a.id, b.id) })
	if !slices.ContainsFunc(r.pods, func(pod *corev1.Pod) bool { return usualFate(pod) == deleteLast }) {
		return false, nil
	}
	engines, err := lh.Engines.List(ctx, c.client, c.client.LonghornNamespace, kube.All)
	r.handovers = handovers(s.name, engines)
	return false, err
}

// checkLonghornNamespace fails if Longhorn serves a volume from another namespace,
// where an empty list of tickets would mean nothing.
func (c *Controller) checkLonghornNamespace(ctx context.Context) error {
	pvs, err := kube.Volumes.List(ctx, c.client, "", kube.All)
	for _, pv := range pvs {
		if v, _ := volume.FromPV(pv); v.Driver == longhorn.Driver {
			_, err = c.longhorn.Read(ctx, v.Handle)
			break
		}
	}
	return err
}

func handovers(node string, engines []*lh.Engine) (volumes []belay.Ref) {
	servedElsewhere := map[string]bool{}
	for _, e := range engines {
		if e.Spec.NodeID != node && e.Status.CurrentState == "running" {
			servedElsewhere[e.Spec.VolumeName] = true
		}
	}
	for _, e := range engines {
		if e.Spec.NodeID == node && e.Spec.Active && e.DeletionTimestamp == nil && servedElsewhere[e.Spec.VolumeName] {
			volumes = append(volumes, lh.Volumes.Ref(e.Namespace, e.Spec.VolumeName))
		}
	}
	return volumes
}

// readMigrations finds the migrations through the launchers that are about to be
// deleted, so that a token's content aims nothing.
func (c *Controller) readMigrations(ctx context.Context, pods []*corev1.Pod) ([]migration, error) {
	vmis := map[types.NamespacedName]bool{}
	for _, pod := range pods {
		owner := metav1.GetControllerOfNoCopy(pod)
		if owner != nil && owner.Kind == kubevirt.VMIs.Kind && !kube.PodStopped(pod) {
			vmis[types.NamespacedName{Namespace: pod.Namespace, Name: owner.Name}] = true
		}
	}
	if len(vmis) == 0 {
		return nil, nil
	}
	all, err := kubevirt.Migrations.List(ctx, c.client, "", kube.All)
	var found []migration
	for _, m := range all {
		if !m.Final() && vmis[types.NamespacedName{Namespace: m.Namespace, Name: m.Spec.VMIName}] {
			found = append(found, migration{ref: kubevirt.Migrations.RefTo(m), uid: m.UID})
		}
	}
	return found, kube.UnlessAbsent(err)
}
