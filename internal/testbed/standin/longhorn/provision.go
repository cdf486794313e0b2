package longhorn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

const (
	provisioner          = "csi-provisioner"
	provisionerFinalizer = "external-provisioner.volume.kubernetes.io/finalizer"
)

// VolumeOptions describe a volume. By default it is a migratable ReadWriteMany
// block volume, as Harvester's are, with replicas on the first three nodes.
type VolumeOptions struct {
	// Handle is the Longhorn volume's name. The default is the PV's name.
	Handle string
	// Namespace is the claim's. The default is the world's.
	Namespace string
	// ReadWriteOnce makes a volume that cannot migrate.
	ReadWriteOnce bool
	// ReplicaNodes get one replica each. One replica halves the writes that a
	// volume costs.
	ReplicaNodes []string
	// RevisionCounter turns on what Longhorn leaves off by default. It needs Options.DataPlane.
	RevisionCounter bool
	// Retain keeps the PV and the volume when the claim is deleted.
	Retain bool
	// EditClaim may add labels, annotations or owners, or change the volume mode.
	EditClaim func(*corev1.PersistentVolumeClaim)
}

// Disk names a volume at each layer.
type Disk struct{ Claim, PV, Handle string }

// order is what the volume controller needs to know of a new volume.
type order struct {
	replicaNodes []string
	kubernetes   KubernetesStatus
}

// CreateVolume provisions a claim of that name, and returns once it is Bound and
// its volume is ready to attach. It may be called from many goroutines.
func (l *Longhorn) CreateVolume(ctx context.Context, claim string, opts VolumeOptions) (Disk, error) {
	disk := Disk{Claim: claim, PV: l.w.Unique("pv-" + claim)}
	disk.Handle, opts.Namespace = cmp.Or(opts.Handle, disk.PV), cmp.Or(opts.Namespace, l.w.Namespace)
	if len(opts.ReplicaNodes) == 0 {
		opts.ReplicaNodes = l.w.Nodes[:min(3, len(l.w.Nodes))]
	}
	l.mu.Lock()
	l.orders[disk.Handle] = order{opts.ReplicaNodes, KubernetesStatus{PVName: disk.PV, PVStatus: "Bound", Namespace: opts.Namespace, PVCName: claim}}
	l.mu.Unlock()

	spec := VolumeSpec{Size: "1073741824", AccessMode: "rwx", Migratable: true, NumberOfReplicas: len(opts.ReplicaNodes), DataEngine: "v1", Frontend: "blockdev"}
	spec.RevisionCounterDisabled = l.opts.DataPlane && !opts.RevisionCounter
	if opts.ReadWriteOnce {
		spec.AccessMode, spec.Migratable = "rwo", false
	}
	meta := metav1.ObjectMeta{Name: disk.Handle, Labels: map[string]string{VolumeLabel: disk.Handle}, Finalizers: []string{Finalizer}}
	_, err := l.volumes.create(ctx, meta, spec)
	if err == nil {
		err = l.bind(ctx, disk, opts)
	}
	if err == nil {
		err = l.Await(ctx, disk.Handle, func(s State) bool {
			return s.Volume != nil && s.Volume.Status.State != "" && len(s.Engines) > 0 && s.Engines[0].Status.CurrentState != "" &&
				!slices.ContainsFunc(s.Replicas, func(r *Replica) bool { return r.Status.CurrentState == "" })
		})
	}
	if err != nil {
		return disk, fmt.Errorf("create a volume for claim %s: %w", claim, err)
	}
	return disk, nil
}

// bind creates the claim and then a PV that names it, as a provisioner would.
func (l *Longhorn) bind(ctx context.Context, disk Disk, opts VolumeOptions) error {
	core := l.w.As(provisioner).Kube.CoreV1()
	size := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: disk.Claim},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}, VolumeMode: ptr.To(corev1.PersistentVolumeBlock),
			Resources: corev1.VolumeResourceRequirements{Requests: size}, StorageClassName: ptr.To(""),
		},
	}
	if opts.ReadWriteOnce {
		claim.Spec.AccessModes[0] = corev1.ReadWriteOnce
	}
	if opts.EditClaim != nil {
		opts.EditClaim(claim)
	}
	claims := core.PersistentVolumeClaims(opts.Namespace)
	claim, err := claims.Create(ctx, claim, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: disk.PV, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": Driver}},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: claim.Spec.Resources.Requests, AccessModes: claim.Spec.AccessModes, VolumeMode: claim.Spec.VolumeMode,
			ClaimRef:                      &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: Driver, VolumeHandle: disk.Handle}},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimRetain,
		},
	}
	if !opts.Retain {
		pv.Spec.PersistentVolumeReclaimPolicy, pv.Finalizers = corev1.PersistentVolumeReclaimDelete, []string{provisionerFinalizer}
	}
	if _, err := core.PersistentVolumes().Create(ctx, pv, metav1.CreateOptions{}); err != nil {
		return err
	}
	informer, err := l.w.Informer(standin.Claims)
	if err != nil {
		return err
	}
	return wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, func(context.Context) (bool, error) {
		seen, err := informer.Lister().ByNamespace(claim.Namespace).Get(claim.Name)
		return err == nil && seen.(*corev1.PersistentVolumeClaim).Status.Phase == corev1.ClaimBound, nil
	})
}

// provision gives a new volume its attachment object, engine and replicas.
func (l *Longhorn) provision(ctx context.Context, s State, owner string) error {
	v := s.Volume
	l.mu.Lock()
	order, ordered := l.orders[v.Name]
	l.mu.Unlock()
	if !ordered {
		order.replicaNodes = l.w.Nodes[:min(v.Spec.NumberOfReplicas, len(l.w.Nodes))]
	}
	if s.Attachment == nil {
		if err := l.createAttachment(ctx, v); err != nil {
			return err
		}
	}
	engine := v.Name + "-e-0"
	if len(s.Engines) == 0 {
		if _, err := l.createEngine(ctx, v, engine, true); err != nil {
			return err
		}
	}
	for _, node := range order.replicaNodes[min(len(s.Replicas), len(order.replicaNodes)):] {
		err := l.createReplica(ctx, v, ReplicaSpec{
			InstanceSpec: InstanceSpec{VolumeName: v.Name, NodeID: node, DesireState: stopped, Active: true},
			EngineName:   engine, DataDirectoryName: v.Name + "-" + rand.String(8), HealthyAt: now(),
		})
		if err != nil {
			return err
		}
	}
	_, err := l.volumes.setStatus(ctx, v, VolumeStatus{OwnerID: owner, State: detached, Robustness: unknown, KubernetesStatus: order.kubernetes})
	return err
}

func (l *Longhorn) createAttachment(ctx context.Context, v *Volume) error {
	_, err := l.attachments.create(ctx, childOf(v, v.Name, ""), AttachmentSpec{Volume: v.Name, Tickets: map[string]Ticket{}})
	return err
}

// tearDown deletes all that a deleted volume has, its PV and claim included.
func (l *Longhorn) tearDown(ctx context.Context, s State) error {
	status := s.Volume.Status
	status.State = deleting
	v, err := l.volumes.setStatus(ctx, s.Volume, status)
	if err != nil {
		return err
	}
	var errs []error
	for _, e := range s.Engines {
		errs = append(errs, l.engines.remove(ctx, e))
	}
	for _, r := range s.Replicas {
		errs = append(errs, l.replicas.remove(ctx, r))
	}
	core, bound := l.w.As(Manager).Kube.CoreV1(), status.KubernetesStatus
	if bound.PVName != "" {
		errs = append(errs, ignoreNotFound(core.PersistentVolumes().Delete(ctx, bound.PVName, metav1.DeleteOptions{})))
	}
	if bound.PVCName != "" && bound.LastPVCRefAt == "" {
		errs = append(errs, ignoreNotFound(core.PersistentVolumeClaims(bound.Namespace).Delete(ctx, bound.PVCName, metav1.DeleteOptions{})))
	}
	if s.Attachment != nil {
		errs = append(errs, l.attachments.remove(ctx, s.Attachment))
	}
	if err := errors.Join(errs...); err != nil || len(s.Engines)+len(s.Replicas) > 0 {
		return err
	}
	return l.volumes.release(ctx, v)
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func (l *Longhorn) onPersistentVolume(event standin.Event) {
	pv := event.Object.(*corev1.PersistentVolume)
	if pv.Spec.CSI != nil && pv.Spec.CSI.Driver == Driver && pv.Status.Phase == corev1.VolumeReleased {
		l.provisioner.Add(pv.Name)
	}
}

// reclaim is the CSI provisioner's part: once a released PV is attached nowhere,
// it deletes the volume and then the PV.
func (l *Longhorn) reclaim(ctx context.Context, name string) (time.Duration, error) {
	const again = 100 * time.Millisecond
	object, err := l.kubeVolumes.Get(name)
	if err != nil || !slices.ContainsFunc(l.w.Nodes, l.serving) {
		return 0, nil
	}
	pv := object.(*corev1.PersistentVolume).DeepCopy()
	if pv.Status.Phase != corev1.VolumeReleased {
		return 0, nil
	}
	v := l.volumes.get(pv.Spec.CSI.VolumeHandle)
	if v != nil && v.Status.KubernetesStatus.LastPVCRefAt == "" {
		status := v.Status
		status.KubernetesStatus.PVStatus, status.KubernetesStatus.LastPVCRefAt = string(pv.Status.Phase), now()
		if v, err = l.volumes.setStatus(ctx, v, status); err != nil {
			return 0, err
		}
	}
	switch {
	case pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete:
		return 0, nil
	case l.hasAttachment(name):
		return again, nil
	case v != nil:
		return again, l.volumes.remove(ctx, v)
	}
	pvs := l.w.As(provisioner).Kube.CoreV1().PersistentVolumes()
	if pv.DeletionTimestamp == nil {
		return 0, ignoreNotFound(pvs.Delete(ctx, name, metav1.DeleteOptions{}))
	}
	if i := slices.Index(pv.Finalizers, provisionerFinalizer); i >= 0 {
		pv.Finalizers = slices.Delete(pv.Finalizers, i, i+1)
		_, err = pvs.Update(ctx, pv, metav1.UpdateOptions{})
	}
	return 0, ignoreNotFound(err)
}

func (l *Longhorn) hasAttachment(pv string) bool {
	all, _ := l.kubeAttachments.List(labels.Everything())
	for _, object := range all {
		if ptr.Deref(object.(*storagev1.VolumeAttachment).Spec.Source.PersistentVolumeName, "") == pv {
			return true
		}
	}
	return false
}
