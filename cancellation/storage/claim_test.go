package storage

import (
	"context"
	"encoding/json"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/kube"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// retained is a claim of 1Gi that asks for 2Gi, whose volume has its record.
func retained(name string) *binding {
	size := func(text string) corev1.ResourceList {
		return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(text)}
	}
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: "disk", UID: "1", ResourceVersion: "7"}}
	claim.Spec.VolumeName, claim.Spec.Resources.Requests, claim.Status.Capacity, claim.Status.Phase = "pv", size("2Gi"), size("1Gi"), corev1.ClaimBound
	volume := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}
	volume.Spec.Capacity, volume.Spec.ClaimRef, volume.Spec.CSI = size("1Gi"), &corev1.ObjectReference{Name: "disk", UID: "1"}, &corev1.CSIPersistentVolumeSource{}
	backend := &longhorn.Volume{}
	backend.Spec.DataSource = "vol://source"
	return &binding{
		client: &kube.Client{}, operation: name, subject: cancellation.Subject{Name: "disk", UID: "1"}.Operation(name, 1), claim: claim, volume: volume, backend: backend,
		record: record{Operation: name, Policy: corev1.PersistentVolumeReclaimDelete, UID: "1", Version: "7", Claim: claim},
	}
}

// A volume whose policy is back at Delete goes with its claim, so the record must outlast
// any deletion that another process has confirmed.
func TestWhenARecordIsDropped(t *testing.T) {
	type edits = []func(*binding)
	var (
		done = func(b *binding) {
			b.backend.Status.ExpansionRequired, b.backend.Status.Clone.State = true, "copy-completed-awaiting-healthy"
		}
		changed = func(b *binding) { b.claim.ResourceVersion = "8" }
		deleted = func(b *binding) { changed(b); b.claim.DeletionTimestamp = &metav1.Time{} }
		gone    = func(b *binding) { b.claim, b.volume.Status.Phase = nil, corev1.VolumeReleased }
		free    = func(b *binding) { b.volume.Spec.ClaimRef.UID, b.volume.Status.Phase = "", corev1.VolumeAvailable }
		made    = func(b *binding) {
			b.successor = &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{UID: "2"}, Spec: corev1.PersistentVolumeClaimSpec{VolumeName: "pv"}}
		}
		taken = func(b *binding) { b.volume.Spec.ClaimRef.UID = "2" }
		bound = func(b *binding) {
			b.volume.Status.Phase, b.successor.Status.Phase = corev1.VolumeBound, corev1.ClaimBound
		}
	)
	const dropped, awaited = true, string(ReasonAwaited)
	for name, tc := range map[string]struct {
		edits   edits
		want    string
		dropped bool
	}{
		"too late, and the claim is as recorded": {edits{done}, "patch disk", !dropped},
		"too late, and the claim has changed":    {edits{done, changed}, "patch pv", dropped},
		"too late, and the claim is deleted":     {edits{done, deleted}, string(ReasonRemains), !dropped},
		"too late, and the claim has gone":       {edits{done, gone}, "patch pv", !dropped},
		"reserved":                               {edits{gone, free}, "create disk", !dropped},
		"made again":                             {edits{gone, free, made}, awaited, !dropped},
		"half bound":                             {edits{gone, made, taken}, awaited, !dropped},
		"bound":                                  {edits{gone, made, taken, bound}, "patch pv", dropped},
		"given away":                             {edits{done, gone, func(b *binding) { b.volume.Spec.ClaimRef.Name = "theirs" }}, string(ReasonRefused), !dropped},
	} {
		for _, op := range []string{expansionName, cloneName} {
			b := retained(op)
			for _, edit := range tc.edits {
				edit(b)
			}
			status := clone{binding: b}.status()
			if op == expansionName {
				status = expansion{b}.status("1Gi")
			}
			undo, err := status.Undo(context.Background())
			drops := len(undo.Writes) > 0 && undo.Writes[0].Detail == "to set its reclaim policy back to Delete"
			if got := summary(status, func() operation.Undo { return undo }); got != tc.want || drops != tc.dropped || err != nil {
				t.Errorf("%s, %s: got %q (%+v), %v", op, name, got, undo.Writes, err)
			}
		}
	}
}

// trimmed shows the objects as the view does.
type trimmed map[string]*unstructured.Unstructured

func (v trimmed) Find(_ context.Context, kind kube.Kind, _ string, _ kube.Filter) ([]metav1.Object, bool, error) {
	return []metav1.Object{kind.Trim(v[kind.GVR.Resource].DeepCopy())}, true, nil
}

// The abort lost its token after it had retained the volume, and the copy has finished since.
func TestAClonesRecordIsFoundThoughTheViewDropsIt(t *testing.T) {
	b := retained(cloneName)
	b.claim.Spec.VolumeName, b.claim.Spec.DataSource = "pvc-1", &corev1.TypedLocalObjectReference{Kind: kube.Claims.Kind}
	b.claim.Annotations = map[string]string{"volume.kubernetes.io/storage-provisioner": vt.Driver}
	text, err := json.Marshal(b.record)
	if err != nil {
		t.Fatal(err)
	}
	volume := vt.Object("v1", "PersistentVolume", "", "pvc-1", vt.Fields{"spec": vt.Fields{
		"persistentVolumeReclaimPolicy": "Retain", "claimRef": vt.Fields{"uid": "1"}, "csi": vt.Fields{"driver": vt.Driver, "volumeHandle": "pvc-1"},
	}})
	volume.SetAnnotations(map[string]string{annotationRecord: string(text)})
	backend := vt.Object("longhorn.io/v1beta2", "Volume", vt.Longhorn, "pvc-1", vt.Fields{})
	client, err := kube.NewClient(vt.Cluster{}.Client(volume, backend).Host())
	if err != nil {
		t.Fatal(err)
	}
	ctx, end := kube.Cached(context.Background(), trimmed{"persistentvolumes": volume, "volumes": backend})
	defer end()
	seen := operation.Seen[corev1.PersistentVolumeClaim]{Subject: b.subject, Object: b.claim}
	if status, err := observeClone(ctx, client, seen); err == nil && status.Finished != "" {
		t.Errorf("from the view, it %s", status.Finished)
	}
	if status, err := observeClone(context.Background(), client, seen); err != nil || status.Withdrawn == "" {
		t.Errorf("live reads gave %+v, %v", status, err)
	}
}

func TestWhichClaimsAStatefulSetMakes(t *testing.T) {
	set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Name: "db"}}
	set.Spec.VolumeClaimTemplates = []corev1.PersistentVolumeClaim{{ObjectMeta: metav1.ObjectMeta{Name: "data"}}}
	for name, want := range map[string]bool{"data-db-0": true, "data-db-12": true, "data-db-": false, "data-db-old-0": false, "logs-db-0": false, "0": false} {
		if got := makesClaim(set, name); got != want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestAnImageThatIsDeletedGetsNoToken(t *testing.T) {
	image := &harvester.Image{ObjectMeta: metav1.ObjectMeta{DeletionTimestamp: &metav1.Time{}}}
	if status, err := observeImport(context.Background(), nil, operation.Seen[harvester.Image]{Object: image}); status.Finished == "" || err != nil {
		t.Errorf("got %+v, %v", status, err)
	}
}
