package disks

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

const cloneTicket = "volume-clone-controller"

func (d *Disks) volumeMoves(ctx context.Context, offer offer) error {
	core := d.client.Kube.CoreV1()
	claims, claimsErr := core.PersistentVolumeClaims(d.world.Namespace).List(ctx, metav1.ListOptions{})
	pvs, pvsErr := core.PersistentVolumes().List(ctx, metav1.ListOptions{LabelSelector: standin.CellLabel + "=" + d.world.Name})
	volumes, volumesErr := d.list(ctx, longhorn.Volumes, d.world.LonghornNamespace)
	attachments, err := d.list(ctx, longhorn.Attachments, d.world.LonghornNamespace)
	if err := errors.Join(claimsErr, pvsErr, volumesErr, err); err != nil {
		return err
	}
	handles, bound := map[string]string{}, map[string]*corev1.PersistentVolume{}
	for i := range pvs.Items {
		pv := &pvs.Items[i]
		if bound[pv.Name] = pv; pv.Status.Phase == corev1.VolumeReleased && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete && pv.DeletionTimestamp == nil {
			offer(DeleteVolume, func() error {
				return errors.Join(d.delete(ctx, longhorn.Volumes, volumes[pv.Name]), d.delete(ctx, longhorn.Attachments, attachments[pv.Name]), d.delete(ctx, standin.PersistentVolumes, pv))
			})
		}
	}
	for _, claim := range claims.Items {
		handles[claim.Name] = claim.Spec.VolumeName
	}
	for i := range claims.Items {
		claim := &claims.Items[i]
		name := "pvc-" + string(claim.UID)
		if pv := bound[claim.Spec.VolumeName]; pv != nil && claim.Status.Phase == corev1.ClaimBound && volumes[pv.Name] != nil {
			d.resize(ctx, offer, claim, pv, volumes[pv.Name])
		} else if claim.Spec.VolumeName == "" && volumes[name] == nil && claim.DeletionTimestamp == nil && claim.Annotations["volume.kubernetes.io/storage-provisioner"] == longhorn.Driver {
			offer(CreateVolume, func() error { return d.createVolume(ctx, claim, handles) })
		}
	}
	for _, claim := range d.provisioning {
		offer(Provision, func() error { return d.provision(ctx, claim) })
	}
	d.clone(ctx, offer, volumes, attachments)
	return nil
}

func (d *Disks) createVolume(ctx context.Context, claim *corev1.PersistentVolumeClaim, handles map[string]string) error {
	name, source := "pvc-"+string(claim.UID), ""
	if from := claim.Spec.DataSource; from != nil {
		source = "vol://" + handles[from.Name]
	}
	d.provisioning[claim.UID] = claim
	return errors.Join(
		d.create(ctx, longhorn.Volumes, d.world.LonghornNamespace, `{"kind": "Volume", "metadata": {"name": %q}, "spec": {"size": "%d", "dataSource": %q}}`,
			name, claim.Spec.Resources.Requests.Storage().Value(), source),
		d.create(ctx, longhorn.Attachments, d.world.LonghornNamespace, `{"kind": "VolumeAttachment", "metadata": {"name": %[1]q}, "spec": {"volume": %[1]q}}`, name))
}

// provision does not wait for a clone's copy, and neither does Longhorn's driver.
func (d *Disks) provision(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	name := "pvc-" + string(claim.UID)
	_, err := d.client.Kube.CoreV1().PersistentVolumes().Create(ctx, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Labels: map[string]string{standin.CellLabel: d.world.Name}, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": longhorn.Driver},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: claim.Spec.Resources.Requests, AccessModes: claim.Spec.AccessModes, VolumeMode: claim.Spec.VolumeMode, StorageClassName: d.Class,
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			ClaimRef:                      &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: longhorn.Driver, VolumeHandle: name}},
		},
	}, metav1.CreateOptions{})
	if err == nil {
		delete(d.provisioning, claim.UID)
	}
	return err
}

func (d *Disks) clone(ctx context.Context, offer offer, volumes, attachments objects) {
	state := func(volume *unstructured.Unstructured) string { return text(volume, "status", "cloneStatus", "state") }
	set := func(volume *unstructured.Unstructured, state string) error {
		return d.patch(ctx, longhorn.Volumes, volume, fmt.Sprintf(`{"status": {"cloneStatus": {"state": %q}}}`, state), "status")
	}
	for name, volume := range volumes {
		source, cloned := strings.CutPrefix(text(volume, "spec", "dataSource"), "vol://")
		switch {
		case cloned && state(volume) == "":
			offer(BeginCopy, func() error {
				return errors.Join(d.addTicket(ctx, source, cloneTicket, name), set(volume, "initiated"))
			})
		case state(volume) == "initiated":
			offer(FinishCopy, func() error { return set(volume, "completed") })
		}
	}
	d.dropTickets(ctx, offer, attachments, cloneTicket, func(name string) bool { return state(volumes[name]) == "initiated" })
}

func (d *Disks) addTicket(ctx context.Context, volume, kind, name string) error {
	return d.patch(ctx, longhorn.Attachments, &metav1.ObjectMeta{Namespace: d.world.LonghornNamespace, Name: volume},
		fmt.Sprintf(`{"spec": {"attachmentTickets": {%[1]q: {"id": %[1]q, "type": %[2]q, "nodeID": "node-1"}}}}`, kind+"-"+name, kind))
}

func (d *Disks) dropTickets(ctx context.Context, offer offer, attachments objects, kind string, needed func(name string) bool) {
	for _, attachment := range attachments {
		tickets, _, _ := unstructured.NestedMap(attachment.Object, "spec", "attachmentTickets")
		for id := range tickets {
			if name, ok := strings.CutPrefix(id, kind+"-"); ok && !needed(name) {
				offer(DropTicket, func() error {
					return d.patch(ctx, longhorn.Attachments, attachment, fmt.Sprintf(`{"spec": {"attachmentTickets": {%q: null}}}`, id))
				})
			}
		}
	}
}

// resize is the CSI resizer, which works only for a claim that asks for more than it has.
func (d *Disks) resize(ctx context.Context, offer offer, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume, volume *unstructured.Unstructured) {
	wanted := claim.Spec.Resources.Requests.Storage()
	size, _ := strconv.ParseInt(text(volume, "spec", "size"), 10, 64)
	switch {
	case wanted.Cmp(*claim.Status.Capacity.Storage()) <= 0:
	case size < wanted.Value():
		offer(AcceptSize, func() error { return d.Accept(ctx, pv.Name, *wanted) })
	case pv.Spec.Capacity.Storage().Cmp(*wanted) < 0:
		offer(Grow, func() error {
			return errors.Join(d.patch(ctx, longhorn.Volumes, volume, `{"status": {"expansionRequired": false}}`, "status"),
				d.patch(ctx, standin.PersistentVolumes, pv, fmt.Sprintf(`{"spec": {"capacity": {"storage": %q}}}`, wanted)))
		})
	default:
		offer(ResizeClaim, func() error {
			return d.patch(ctx, standin.Claims, claim, fmt.Sprintf(`{"status": {"capacity": {"storage": %q}}}`, wanted), "status")
		})
	}
}

// Accept is the arrival in Longhorn of the resizer's request, which may be a late one.
func (d *Disks) Accept(ctx context.Context, volume string, size resource.Quantity) error {
	obj := &metav1.ObjectMeta{Namespace: d.world.LonghornNamespace, Name: volume}
	return errors.Join(d.patch(ctx, longhorn.Volumes, obj, fmt.Sprintf(`{"spec": {"size": "%d"}}`, size.Value())),
		d.patch(ctx, longhorn.Volumes, obj, `{"status": {"expansionRequired": true}}`, "status"))
}
