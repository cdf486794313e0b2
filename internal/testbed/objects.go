package testbed

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// PlainDriver is a CSI driver that accepts everything.
const PlainDriver = "plain.csi.belay.test"

// Claim describes a bound claim in the cell's workload namespace. Only Name is
// required.
type Claim struct {
	Name string
	// Driver defaults to PlainDriver.
	Driver string
	// Volume is the PersistentVolume's name, and Handle its volumeHandle. By
	// default they differ. Both must be unique: see World.Unique.
	Volume, Handle string
	// Shared asks for ReadWriteMany in block mode, as a migratable disk has.
	Shared bool
	// Attributes are the CSI volumeAttributes.
	Attributes map[string]string
}

// Attachment returns the name of the claim's VolumeAttachment on a node.
func (c Claim) Attachment(node string) string {
	return standin.AttachmentName(c.Handle, c.Driver, node)
}

// CreateClaim creates a claim and its volume, waits until they are bound, and
// returns the description with its defaults filled in.
func (c *Cell) CreateClaim(claim Claim) Claim {
	c.t.Helper()
	claim.Driver = cmp.Or(claim.Driver, PlainDriver)
	claim.Volume = cmp.Or(claim.Volume, c.Unique("pv-"+claim.Name))
	claim.Handle = cmp.Or(claim.Handle, c.Unique("vol-"+claim.Name))
	access, mode := corev1.ReadWriteOnce, corev1.PersistentVolumeFilesystem
	if claim.Shared {
		access, mode = corev1.ReadWriteMany, corev1.PersistentVolumeBlock
	}
	size := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	volumes, claims := c.Kube.CoreV1().PersistentVolumes(), c.Kube.CoreV1().PersistentVolumeClaims(c.Namespace)

	_, err := volumes.Create(c.Context(), &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: claim.Volume, Labels: map[string]string{standin.CellLabel: c.Name}},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: size, AccessModes: []corev1.PersistentVolumeAccessMode{access}, VolumeMode: &mode,
			ClaimRef: &corev1.ObjectReference{Namespace: c.Namespace, Name: claim.Name},
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: claim.Driver, VolumeHandle: claim.Handle, VolumeAttributes: claim.Attributes},
			},
		},
	}, metav1.CreateOptions{})
	c.Must(err)
	// A claim that the binder sees before its volume waits for a resync.
	c.Until("the binder to see volume "+claim.Volume, func() bool {
		volume, err := volumes.Get(c.Context(), claim.Volume, metav1.GetOptions{})
		return c.Bed.opts.APIServerOnly || err == nil && volume.Status.Phase != corev1.VolumePending
	})
	_, err = claims.Create(c.Context(), &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: claim.Name},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{access}, VolumeMode: &mode, VolumeName: claim.Volume,
			StorageClassName: ptr.To(""), Resources: corev1.VolumeResourceRequirements{Requests: size},
		},
	}, metav1.CreateOptions{})
	c.Must(err)
	c.Until("claim "+claim.Name+" to be bound", func() bool {
		created, err := claims.Get(c.Context(), claim.Name, metav1.GetOptions{})
		return c.Bed.opts.APIServerOnly || err == nil && created.Status.Phase == corev1.ClaimBound
	})
	return claim
}

// NewPod returns a pod of the workload namespace that mounts claims, not yet
// created. An empty node leaves the choice to the scheduler.
func (c *Cell) NewPod(name, node string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: c.Namespace},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "main", Image: "none"}}},
	}
	for i, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
			Name:         fmt.Sprint("volume-", i),
			VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}},
		})
	}
	return pod
}

// AsGuest makes the ground truth guard a pod as it does a VM's guest.
func AsGuest(pod *corev1.Pod) *corev1.Pod {
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, standin.GuestAnnotation, "true")
	return pod
}

// RunPod creates a pod and returns it once it is Running.
func (c *Cell) RunPod(pod *corev1.Pod) *corev1.Pod {
	c.t.Helper()
	created, err := c.Kube.CoreV1().Pods(pod.Namespace).Create(c.Context(), pod, metav1.CreateOptions{})
	c.Must(err)
	return c.AwaitPod(created.Namespace, created.Name, corev1.PodRunning)
}

// AwaitPod returns a pod once it is in a phase.
func (c *Cell) AwaitPod(namespace, name string, phase corev1.PodPhase) (pod *corev1.Pod) {
	c.t.Helper()
	c.Eventually(fmt.Sprintf("pod %s to be %s", name, phase), func() (err error) {
		if pod, err = c.Kube.CoreV1().Pods(namespace).Get(c.Context(), name, metav1.GetOptions{}); err == nil && pod.Status.Phase != phase {
			err = fmt.Errorf("it is %s on node %q", pod.Status.Phase, pod.Spec.NodeName)
		}
		return err
	})
	return pod
}
