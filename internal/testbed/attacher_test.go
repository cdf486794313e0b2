package testbed_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// flaky fails every other call.
type flaky struct {
	standin.Driver
	calls atomic.Int32
}

func (f *flaky) Publish(ctx context.Context, volume *corev1.PersistentVolume, node string) error {
	if f.calls.Add(1)%2 == 1 {
		return errors.New("cannot publish")
	}
	return f.Driver.Publish(ctx, volume, node)
}

func (f *flaky) Unpublish(ctx context.Context, volume *corev1.PersistentVolume, node string) error {
	if f.calls.Add(1)%2 == 1 {
		return errors.New("cannot unpublish")
	}
	return f.Driver.Unpublish(ctx, volume, node)
}

func TestAttacherReportsErrorsAndRetries(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	cell.SetDriver(testbed.PlainDriver, &flaky{Driver: cell.Driver(testbed.PlainDriver)})
	claim := cell.CreateClaim(testbed.Claim{Name: "data"})
	attachment := claim.Attachment(cell.Nodes[0])
	cell.RunPod(cell.NewPod("app", cell.Nodes[0], claim.Name))
	deletePod(cell, "app", metav1.DeleteOptions{})
	inOrder(t, cell,
		[2]string{attachment, "status.attachError.message=cannot publish"},
		[2]string{attachment, "status.attached=true"},
		[2]string{attachment, "status.detachError.message=cannot unpublish"},
		[2]string{attachment, "GONE"},
	)
}

func TestStrippedFinalizerSkipsUnpublish(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	node := cell.Nodes[0]
	claim := cell.CreateClaim(testbed.Claim{Name: "data"})
	cell.RunPod(cell.NewPod("app", node, claim.Name))
	_, err := cell.Kube.StorageV1().VolumeAttachments().Patch(t.Context(), claim.Attachment(node),
		types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	cell.Must(err)
	deletePod(cell, "app", metav1.DeleteOptions{})
	cell.AwaitGone(standin.VolumeAttachments, "", claim.Attachment(node))
	if served := cell.Truth.Served(claim.Handle); !slices.Equal(served, []string{node}) {
		t.Errorf("the volume is served on %v, want it orphaned on %s", served, node)
	}
}

func TestVolumeOutlivesItsAttachments(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	claim := cell.CreateClaim(testbed.Claim{Name: "data"})
	cell.RunPod(cell.NewPod("app", cell.Nodes[0], claim.Name))
	cell.Must(cell.Kube.CoreV1().PersistentVolumes().Delete(t.Context(), claim.Volume, metav1.DeleteOptions{}))
	cell.Must(cell.Kube.CoreV1().PersistentVolumeClaims(cell.Namespace).Delete(t.Context(), claim.Name, metav1.DeleteOptions{}))
	deletePod(cell, "app", metav1.DeleteOptions{})
	inOrder(t, cell, [2]string{claim.Attachment(cell.Nodes[0]), "GONE"}, [2]string{claim.Volume, "GONE"})
}
