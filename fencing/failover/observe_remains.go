package failover

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
)

func (c *Controller) readPods(ctx context.Context, node string) ([]*corev1.Pod, error) {
	return kube.Pods.Select(ctx, c.client, "", metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String()})
}

// readVolumesOn reads attachments and tickets, after the pods, in the order in which
// they let go.
func (c *Controller) readVolumesOn(ctx context.Context, s *snapshot) error {
	objects, err := kube.Attachments.List(ctx, c.client, "", nil)
	if err != nil {
		return err
	}
	r := &s.remains
	r.ticketLocks = ticketLocks(s.name, objects)
	if r.attachments, err = c.readAttachments(ctx, *s, objects); err != nil {
		return err
	}
	volumes, err := lh.Attachments.List(ctx, c.client, c.client.LonghornNamespace, nil)
	if err != nil {
		return unlessAbsent(err)
	}
	if len(volumes) == 0 {
		return c.checkLonghornNamespace(ctx)
	}
	for _, v := range volumes {
		for id, t := range v.Spec.Tickets {
			if t.Type == longhorn.TicketCSI && t.NodeID == s.name {
				r.tickets = append(r.tickets, ticket{id: id, object: lh.Attachments.RefTo(v)})
			}
		}
	}
	slices.SortFunc(r.tickets, func(a, b ticket) int { return strings.Compare(a.id, b.id) })
	if len(s.pods(deleteLast)) == 0 {
		return nil
	}
	engines, err := lh.Engines.List(ctx, c.client, c.client.LonghornNamespace, nil)
	r.handovers = handovers(s.name, engines)
	return err
}

// checkLonghornNamespace fails if Longhorn serves a volume from another namespace,
// where an empty list of tickets would mean nothing.
func (c *Controller) checkLonghornNamespace(ctx context.Context) error {
	pvs, err := kube.Volumes.List(ctx, c.client, "", nil)
	for _, pv := range pvs {
		if v, _ := volume.FromPV(pv); v.Driver == longhorn.Driver {
			_, err = c.longhorn.ReadAll(ctx, v.Handle)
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

func (c *Controller) readAttachments(ctx context.Context, s snapshot, objects []*storagev1.VolumeAttachment) ([]volume.Attachment, error) {
	var attachments []volume.Attachment
	for _, object := range objects {
		if object.Spec.NodeName == s.name {
			a := volume.Attachment{
				Node: s.name, Object: object, NodeReady: kube.NodeReady(s.node), NodeGone: s.node == nil,
				OutOfService: s.node != nil && outOfService(s.node),
			}
			a.SetEvidence(s.evidence)
			if pv := object.Spec.Source.PersistentVolumeName; pv != nil {
				a.Volume.PV = *pv
			}
			attachments = append(attachments, a)
		}
	}
	users := map[types.NamespacedName][]*corev1.Pod{}
	for _, pod := range s.remains.pods {
		for _, name := range kube.PodClaims(pod) {
			if claim := (types.NamespacedName{Namespace: pod.Namespace, Name: name}); !kube.PodStopped(pod) {
				users[claim] = append(users[claim], pod)
			}
		}
	}
	// The PersistentVolumes only tell which attachments are wanted or mounted.
	if len(attachments) == 0 || len(users) == 0 && s.evidence != nil && s.node != nil {
		return attachments, nil
	}
	pvs, err := kube.Volumes.List(ctx, c.client, "", nil)
	volumes := map[string]volume.Volume{}
	for _, pv := range pvs {
		volumes[pv.Name], _ = volume.FromPV(pv)
	}
	for i := range attachments {
		a := &attachments[i]
		if v, ok := volumes[a.Volume.PV]; ok {
			a.Volume, a.InUse = v, v.InUseOn(s.node)
		}
		for _, pod := range users[a.Volume.Claim] {
			a.Pods = append(a.Pods, kube.Pods.RefTo(pod))
		}
	}
	return attachments, err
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
	all, err := kubevirt.Migrations.List(ctx, c.client, "", nil)
	var found []migration
	for _, m := range all {
		if !m.Final() && vmis[types.NamespacedName{Namespace: m.Namespace, Name: m.Spec.VMIName}] {
			found = append(found, migration{ref: kubevirt.Migrations.RefTo(m), uid: m.UID})
		}
	}
	return found, unlessAbsent(err)
}
