package sim

import (
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

var attachmentNames = map[string]string{
	"a": longhorn.TicketID(volumeName, "a"), "b": longhorn.TicketID(volumeName, "b"), "c": longhorn.TicketID(volumeName, "c"),
}

func attachmentName(n *node) string { return attachmentNames[n.name] }

func (o *object) meta(namespace string, labels map[string]string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Namespace: namespace, Name: o.name, UID: o.uid, ResourceVersion: strconv.Itoa(o.version), Labels: labels,
		CreationTimestamp: metav1.NewTime(o.created), DeletionTimestamp: o.deleted,
	}
}

// stored returns the objects of a resource, each with its view.
func (w *world) stored(resource string) (found []*object) {
	add := func(o *object, render func() metav1.Object) {
		if o.gone {
			return
		}
		if o.view == nil {
			o.view = render()
		}
		found = append(found, o)
	}
	for _, n := range w.nodes {
		switch resource {
		case nodes:
			add(&n.object, n.render)
		case longhornNodes:
			add(&n.longhorn, n.renderLonghorn)
		case pods:
			add(&n.manager, n.renderManager)
		case attachments:
			if n.attachment != nil {
				add(&n.attachment.object, n.renderAttachment)
			} else if n.lock != nil {
				add(&n.lock.object, n.lock.render)
			}
		}
	}
	switch resource {
	case pods:
		for _, p := range w.pods {
			add(&p.object, p.render)
		}
	case migrations:
		for _, m := range w.migrations {
			add(&m.object, m.render)
		}
	case vmis:
		if w.vmi != nil {
			add(&w.vmi.object, w.vmi.render)
		}
	case engines:
		for _, e := range w.disk.engines {
			add(&e.object, e.render)
		}
	case replicas:
		for _, e := range w.disk.engines {
			add(&e.replica, e.renderReplica)
		}
	case volumes:
		add(&w.disk.object, w.renderVolume)
	case tickets:
		add(&w.disk.tickets, w.renderTickets)
	case claims:
		found = append(found, claim)
	case persistentVolumes:
		found = append(found, persistentVolume)
	}
	return found
}

// The resources, by group and name.
var (
	nodes, pods, attachments  = nameOf(kube.Nodes), nameOf(kube.Pods), nameOf(kube.Attachments)
	claims, persistentVolumes = nameOf(kube.Claims), nameOf(kube.Volumes)
	vms, vmis, migrations     = nameOf(kubevirt.VMs), nameOf(kubevirt.VMIs), nameOf(kubevirt.Migrations)
	volumes, tickets          = nameOf(lh.Volumes), nameOf(lh.Attachments)
	engines, replicas         = nameOf(lh.Engines), nameOf(lh.Replicas)
	longhornNodes             = nameOf(lh.Nodes)
)

func nameOf[T any](r kube.Resource[T]) string { return r.GVR.GroupResource().String() }

// The claim and its volume never change, so every world shares them.
var (
	claim = constant(&corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: Namespace, Name: claimName}, Spec: corev1.PersistentVolumeClaimSpec{VolumeName: volumeName},
	})
	persistentVolume = constant(&corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: volumeName}, Spec: corev1.PersistentVolumeSpec{
		ClaimRef:               &corev1.ObjectReference{Namespace: Namespace, Name: claimName},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: longhorn.Driver, VolumeHandle: volumeName}},
	}})
)

func constant(view metav1.Object) *object {
	o := &object{name: view.GetName(), view: view}
	o.unstructured()
	return o
}

func (n *node) readiness() corev1.ConditionStatus {
	if n.notReady {
		return corev1.ConditionFalse
	}
	return corev1.ConditionTrue
}

func (n *node) render() metav1.Object {
	view := &corev1.Node{ObjectMeta: n.meta("", nil)}
	view.Annotations = map[string]string{kubevirt.AnnotationHeartbeat: n.heartbeat.Format(time.RFC3339)}
	view.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: n.readiness()}}
	if n.inUse {
		view.Status.VolumesInUse = []corev1.UniqueVolumeName{"kubernetes.io/csi/" + longhorn.Driver + "^" + volumeName}
	}
	if n.tainted {
		view.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoSchedule}}
	}
	return view
}

func (n *node) renderLonghorn() metav1.Object {
	view := &lh.Node{ObjectMeta: n.longhorn.meta(longhorn.DefaultNamespace, nil)}
	view.Status.Conditions = lh.Conditions{{Type: "Ready", Status: string(n.readiness())}}
	return view
}

func (n *node) renderManager() metav1.Object {
	view := &corev1.Pod{ObjectMeta: n.manager.meta(longhorn.DefaultNamespace, map[string]string{lh.LabelApp: lh.AppManager})}
	view.Spec.NodeName, view.Status.Conditions = n.name, []corev1.PodCondition{{Type: corev1.PodReady, Status: n.readiness()}}
	return view
}

func (n *node) renderAttachment() metav1.Object {
	view := &storagev1.VolumeAttachment{ObjectMeta: n.attachment.meta("", nil)}
	view.Spec.Attacher, view.Spec.NodeName, view.Spec.Source.PersistentVolumeName = longhorn.Driver, n.name, ptr.To(volumeName)
	view.Status.Attached = n.attachment.attached
	return view
}

func (p *pod) render() metav1.Object {
	view := &corev1.Pod{ObjectMeta: p.meta(Namespace, map[string]string{kubevirt.LabelCreatedBy: string(p.vmi.uid)})}
	view.OwnerReferences = []metav1.OwnerReference{{Kind: kubevirt.VMIs.Kind, Name: VM, UID: p.vmi.uid, Controller: ptr.To(true)}}
	if m := p.migration; m != nil {
		view.Labels[kubevirt.LabelMigrationUID], view.Annotations = string(m.uid), map[string]string{kubevirt.AnnotationMigrationName: m.name}
	}
	view.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claimName}}}}
	view.Spec.NodeName, view.Status.Phase = p.node.String(), corev1.PodPhase(p.phase)
	return view
}

func (v *vmi) render() metav1.Object {
	view := &kubevirt.VMI{ObjectMeta: v.meta(Namespace, nil)}
	if v.barred != "" {
		view.Labels = map[string]string{policy.LabelBarred: v.barred}
	}
	view.Spec.Volumes = []kubevirt.Volume{{PersistentVolumeClaim: kubevirt.Claim{ClaimName: claimName}}}
	view.Status = kubevirt.VMIStatus{Phase: v.phase, NodeName: v.node.String(), MigrationState: v.state}
	return view
}

func (m *migration) render() metav1.Object {
	view := &kubevirt.Migration{ObjectMeta: m.meta(Namespace, map[string]string{kubevirt.LabelVMIName: VM})}
	view.Annotations, view.Spec.VMIName = m.annotations, VM
	view.Status.Phase, view.Status.MigrationState = m.phase, m.state
	return view
}

func (w *world) renderVolume() metav1.Object {
	d := &w.disk
	view := &lh.Volume{ObjectMeta: d.meta(longhorn.DefaultNamespace, nil)}
	view.Spec.AccessMode, view.Spec.Migratable, view.Spec.NodeID, view.Spec.MigrationNodeID = "rwx", true, d.node.String(), d.next.String()
	status := &view.Status
	status.CurrentNodeID, status.CurrentMigrationNodeID = d.current.String(), d.currentNext.String()
	status.State, status.Robustness = "detached", "unknown"
	if d.current != nil {
		status.State = "attached"
	}
	if d.current != nil && !d.current.notReady {
		status.OwnerID, status.Robustness = d.current.name, "healthy"
	}
	return view
}

func (w *world) renderTickets() metav1.Object {
	view := &lh.Attachment{ObjectMeta: w.disk.tickets.meta(longhorn.DefaultNamespace, nil)}
	view.Annotations = w.disk.annotations
	view.Spec.Tickets, view.Status.Tickets = map[string]lh.Ticket{}, map[string]lh.TicketStatus{}
	for _, n := range w.nodes {
		if n.ticket {
			view.Spec.Tickets[attachmentName(n)] = lh.Ticket{Type: longhorn.TicketCSI, NodeID: n.name}
		}
		if n.answered {
			view.Status.Tickets[attachmentName(n)] = lh.TicketStatus{Satisfied: n.satisfied}
		}
	}
	return view
}

var ofVolume = map[string]string{lh.LabelVolume: volumeName}

func (e *engine) render() metav1.Object {
	view := &lh.Engine{ObjectMeta: e.meta(longhorn.DefaultNamespace, ofVolume)}
	view.Spec.NodeID, view.Spec.Active, view.Status.CurrentState = e.node.String(), e.active, "stopped"
	if e.node != nil && e.node.notReady {
		view.Status.CurrentState = "unknown"
	} else if e.running || e.node != nil && e.node.off {
		view.Status.CurrentState = "running"
	}
	return view
}

func (e *engine) renderReplica() metav1.Object {
	view := &lh.Replica{ObjectMeta: e.replica.meta(longhorn.DefaultNamespace, ofVolume)}
	view.DeletionTimestamp, view.Spec.Active, view.Spec.EngineName = e.deleted, e.active, e.name
	return view
}
