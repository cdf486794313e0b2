package storage_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/storage"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/disks"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

var (
	expansion  = kind{"storage-expansion", standin.Claims, "PersistentVolumeClaim", "expansion"}
	clone      = kind{"storage-clone", standin.Claims, "PersistentVolumeClaim", "clone"}
	configMaps = corev1.SchemeGroupVersion.WithResource("configmaps")
)

const (
	patchVolume = "patch persistentvolumes"
	deleteClaim = "delete persistentvolumeclaims"
	createClaim = "create persistentvolumeclaims"
	recordKey   = "cancellation.harvesterhci.io/claim"
)

// diskRig has no nodes, and a bound claim "disk" of 1Gi.
type diskRig struct {
	*rig
	disks *disks.Disks
	// source is the volume of "disk", and volume the subject's.
	source, volume string
}

func newDiskRig(t *testing.T, k kind, name string) *diskRig {
	if crds.VirtController() != "" {
		t.Skip("no virt-controller takes part")
	}
	r := &diskRig{rig: newRig(t, k, name, -1)}
	var err error
	r.disks, err = disks.Start(r.World, k.resource == disks.Images)
	r.Must(err)
	r.source = r.createClaim("disk", "null")
	r.awaitBound("disk")
	return r
}

func (r *diskRig) createClaim(name, dataSource string) (volume string) {
	r.create(standin.Claims, `{"kind": "PersistentVolumeClaim", "metadata": {"name": %q, "labels": {"app": "db"}}, "spec": {"storageClassName": %q,
		"accessModes": ["ReadWriteMany"], "volumeMode": "Block", "resources": {"requests": {"storage": "1Gi"}}, "dataSource": %s}}`, name, r.disks.Class, dataSource)
	return "pvc-" + string(r.get(standin.Claims, r.Namespace, name).GetUID())
}

func (r *diskRig) awaitBound(claim string) {
	r.t.Helper()
	r.Until(claim+" to be bound", func() bool { return field(r.get(standin.Claims, r.Namespace, claim), "status", "phase") == "Bound" })
}

func (r *diskRig) settle() {
	r.t.Helper()
	r.Eventually("the storage to come to rest", func() error { return r.disks.Settle(r.ctx) })
}

// intact is nil if the subject is bound to its volume, which is as it was before any abort.
func (r *diskRig) intact() error {
	claim, volume := r.get(standin.Claims, r.Namespace, r.name), r.get(standin.PersistentVolumes, "", r.volume)
	if claim == nil || volume == nil || claim.GetDeletionTimestamp() != nil || field(claim, "status", "phase") != "Bound" || claim.GetLabels()["app"] != "db" ||
		field(volume, "spec", "claimRef", "uid") != string(claim.GetUID()) || field(volume, "spec", "persistentVolumeReclaimPolicy") != "Delete" ||
		volume.GetAnnotations()[recordKey] != "" || r.get(longhorn.Volumes, r.LonghornNamespace, r.volume) == nil {
		return fmt.Errorf("the claim is %v, and its volume %v", claim, volume)
	}
	return nil
}

func (r *diskRig) ticketGone() error {
	if tickets := field(r.get(longhorn.Attachments, r.LonghornNamespace, r.source), "spec", "attachmentTickets"); strings.Contains(tickets, "controller") {
		return fmt.Errorf("the source has the tickets %s", tickets)
	}
	return nil
}

// expanding asks for 2Gi, and lets that come as far as a move.
func expanding(t *testing.T, held disks.Move) (_ *diskRig, release func()) {
	r := newDiskRig(t, expansion, "disk")
	r.volume, release = r.source, r.disks.Hold(held)
	r.check = func(outcome cancellation.Outcome) error {
		size, asked := field(r.get(longhorn.Volumes, r.LonghornNamespace, r.volume), "spec", "size"), field(r.get(standin.Claims, r.Namespace, r.name), "spec", "resources", "requests", "storage")
		if aborted := size == "1073741824" && asked == "1Gi"; aborted != (outcome == cancellation.Aborted) {
			return fmt.Errorf("the volume has %s bytes, and the claim asks for %s", size, asked)
		}
		return r.intact()
	}
	_, err := r.Watch(standin.PersistentVolumes, func(event standin.Event) {
		if volume := event.Object.(*corev1.PersistentVolume); volume.Status.Phase == corev1.VolumeReleased && volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
			t.Error("the volume has no claim, and is not retained")
		}
	})
	r.Must(err)
	r.patch(standin.Claims, r.Namespace, r.name, `{"spec": {"resources": {"requests": {"storage": "2Gi"}}}}`)
	r.settle()
	return r, release
}

func TestAnExpansionIsAbortedAndCanBeRepeated(t *testing.T) {
	t.Parallel()
	r, release := expanding(t, disks.AcceptSize)
	r.create(configMaps, `{"kind": "ConfigMap", "metadata": {"name": "snapshot",
		"ownerReferences": [{"apiVersion": "v1", "kind": "PersistentVolumeClaim", "name": "disk", "uid": %q}]}}`, r.get(standin.Claims, r.Namespace, r.name).GetUID())
	r.rehearse("delete its claim")
	r.annotate()
	r.run()
	r.awaitOutcome(cancellation.Aborted, "is still 1Gi")
	r.expectWrites(patchVolume, deleteClaim, patchVolume, createClaim, patchVolume)
	if owned := r.get(configMaps, r.Namespace, "snapshot"); owned == nil || len(owned.GetOwnerReferences()) > 0 {
		t.Errorf("what the claim owned is now %v", owned)
	}

	r.patch(standin.Claims, r.Namespace, r.name, `{"spec": {"resources": {"requests": {"storage": "3Gi"}}}}`)
	r.awaitToken(1, false, "a second token", func(token cancellation.Token) bool { return token.State == cancellation.Active })
	release()
	r.expect(r.awaitToken(1, false, "the second outcome", cancellation.Token.Settled), cancellation.Completed, "")
	if _, err := r.abort(); !errors.Is(err, cancellation.ErrNothingToAbort) {
		t.Errorf("an abort afterwards gave %v", err)
	}
}

// Between one process's reads of the claim and of its volume, another takes the claim away.
func TestAHalfMadeAbortIsNotTakenForFinishedWork(t *testing.T) {
	t.Parallel()
	r, _ := expanding(t, disks.AcceptSize)
	r.mustAbort()
	slow := r.Client(r.role, "tokens")
	_, process, err := r.process(slow.Host(), storage.Options{})
	r.Must(err)
	overtake := sync.OnceFunc(func() {
		r.Eventually("the volume to be reserved for a new claim", func() error {
			if field(r.get(standin.PersistentVolumes, "", r.volume), "spec", "claimRef", "uid") == "" {
				return nil
			}
			progress, err := r.belay.Step(r.ctx, r.key())
			return fmt.Errorf("%+v, %w", progress, err)
		})
	})
	slow.Intercept(func(request *http.Request) error {
		if strings.Contains(request.URL.Path, "/persistentvolumes/") {
			overtake()
		}
		return nil
	})
	if progress, err := process.Step(r.ctx, r.key()); progress.Done || err != nil {
		t.Fatalf("with the claim gone, got %+v, %v", progress, err)
	}
	r.stepTo(cancellation.Aborted, "is still 1Gi")
}

func TestAnExpansionIsAbortedTooLate(t *testing.T) {
	t.Parallel()
	r, grow := expanding(t, disks.Grow)
	report := r.disks.Hold(disks.ResizeClaim)
	r.mustAbort()
	r.stepToBlocker(storage.ReasonAwaited, "Longhorn has accepted")
	grow()
	r.stepToBlocker("OperationCommitted", "has grown")
	report()
	r.stepTo(cancellation.Completed, "too late: it has grown to 2Gi")
	r.expectWrites(patchVolume)
}

// The writes are the cancel, the record, the deletion, the reservation, the new claim and the policy.
func TestAnExpansionRunsOnBeforeEachWrite(t *testing.T) {
	interleave(t, 6, 3, func(t *testing.T) (*rig, func() cancellation.Outcome) {
		r, release := expanding(t, disks.AcceptSize)
		return r.rig, func() cancellation.Outcome {
			// A request that was on its way lands, with or without a claim.
			r.Must(r.disks.Accept(r.ctx, r.volume, resource.MustParse("2Gi")))
			release()
			r.settle()
			return cancellation.Completed
		}
	})
}

func TestAnExpansionsAbortLeavesWhatIsNotItsOwn(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	start := func(t *testing.T) *diskRig {
		t.Parallel()
		r, _ := expanding(t, disks.AcceptSize)
		return r
	}
	t.Run("a claim in use", func(t *testing.T) {
		r := start(t)
		_, err := r.Kube.CoreV1().Pods(r.Namespace).Create(r.ctx, r.NewPod("db", "", "disk"), metav1.CreateOptions{})
		r.Must(err)
		r.create(kubevirt.VMs, `{"kind": "VirtualMachine", "metadata": {"name": "vm1"},
			"spec": {"template": {"spec": {"domain": {"devices": {}}, "volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "disk"}}]}}}}`)
		r.mustAbort()
		r.stepToBlocker(storage.ReasonRefused, "this pod uses")
		r.Must(r.Kube.CoreV1().Pods(r.Namespace).Delete(r.ctx, "db", metav1.DeleteOptions{}))
		r.stepToBlocker(storage.ReasonRefused, "this VM names")
		r.expectWrites()
		r.Must(r.Dynamic.Resource(kubevirt.VMs).Namespace(r.Namespace).Delete(r.ctx, "vm1", metav1.DeleteOptions{}))
		r.stepTo(cancellation.Aborted, "")
	})
	t.Run("a claim that could not be made again", func(t *testing.T) {
		r := start(t)
		hooks, err := r.Admit(standin.Webhook{
			Name: "validator.harvesterhci.io", Rules: []registrationv1.RuleWithOperations{standin.Rule("", standin.Claims.Resource, registrationv1.Create)},
			Handle: func(context.Context, *standin.Request) error { return errors.New("the storage class is reserved") },
		})
		r.Must(err)
		r.mustAbort()
		r.stepToBlocker(belay.ReasonWebhookDenied, "reserved")
		hooks.SetDown(true)
		r.stepToBlocker(belay.ReasonWebhookUnavailable, "")
		r.expectWrites()
	})
	t.Run("another claim of its name", func(t *testing.T) {
		r := start(t)
		r.mustAbort()
		_, err := r.belay.Step(r.ctx, r.key())
		r.Must(err)
		r.AwaitGone(standin.Claims, r.Namespace, "disk")
		r.disks.Hold(disks.CreateVolume)
		r.createClaim("disk", "null")
		r.stepToBlocker(storage.ReasonRefused, "has taken the name")
		r.Must(r.Kube.CoreV1().PersistentVolumeClaims(r.Namespace).Delete(r.ctx, "disk", metav1.DeleteOptions{}))
		r.stepTo(cancellation.Aborted, "")
	})
	t.Run("the volume that a forged token names", func(t *testing.T) {
		r := start(t)
		theirs := r.createClaim("theirs", "null")
		r.awaitBound("theirs")
		r.check = nil
		subject := cancellation.Subject{APIVersion: "v1", Kind: r.kind.kind, Namespace: r.Namespace, Name: "gone", UID: "forged"}.Operation("expansion", 1)
		_, err := r.tokens.Open(r.ctx, cancellation.Spec{Subject: subject, Facts: map[string]string{"volume": theirs, "size": "1Gi"}})
		r.Must(err)
		r.name = "gone"
		r.stepTo(cancellation.Aborted, "")
		r.expectWrites()
	})
	t.Run("a policy of Retain", func(t *testing.T) {
		r := start(t)
		r.patch(standin.PersistentVolumes, "", r.volume, `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`)
		r.check = nil
		r.with(storage.Options{Timeout: time.Second}).stepTo(cancellation.Aborted, "is still 1Gi")
		if policy := field(r.get(standin.PersistentVolumes, "", r.volume), "spec", "persistentVolumeReclaimPolicy"); policy != "Retain" {
			t.Errorf("the policy is %s", policy)
		}
	})
}

// cloning makes the claim "copy", and lets that come as far as a move.
func cloning(t *testing.T, held disks.Move, later ...disks.Move) (_ *diskRig, release func()) {
	r := newDiskRig(t, clone, "copy")
	for _, move := range later {
		r.disks.Hold(move)
	}
	release = r.disks.Hold(held)
	r.volume = r.createClaim("copy", `{"kind": "PersistentVolumeClaim", "name": "disk"}`)
	r.check = func(outcome cancellation.Outcome) error {
		if outcome == cancellation.Completed {
			return r.intact()
		}
		if r.get(standin.Claims, r.Namespace, r.name) != nil || r.get(standin.PersistentVolumes, "", r.volume) != nil || r.get(longhorn.Volumes, r.LonghornNamespace, r.volume) != nil {
			return errors.New("the clone remains")
		}
		return r.ticketGone()
	}
	r.Until("the binder to ask for a volume", func() bool { return len(r.get(standin.Claims, r.Namespace, "copy").GetAnnotations()) > 0 })
	if held != disks.CreateVolume && held != disks.Provision {
		r.awaitBound("copy")
	}
	r.settle()
	return r, release
}

func TestACloneIsAbortedAtEveryPhase(t *testing.T) {
	t.Parallel()
	t.Run("before it has a volume", func(t *testing.T) {
		testbed.Long(t)
		t.Parallel()
		r, _ := cloning(t, disks.CreateVolume)
		r.mustAbort()
		r.stepTo(cancellation.Aborted, "")
		r.expectWrites(deleteClaim)
	})
	t.Run("before it is bound", func(t *testing.T) {
		testbed.Long(t)
		t.Parallel()
		r, bind := cloning(t, disks.Provision, disks.FinishCopy)
		r.mustAbort()
		r.stepToBlocker(storage.ReasonAwaited, "yet to bind")
		r.expectWrites()
		bind()
		r.stepTo(cancellation.Aborted, "")
	})
	t.Run("before the copy", func(t *testing.T) {
		testbed.Long(t)
		t.Parallel()
		r, _ := cloning(t, disks.BeginCopy)
		r.with(storage.Options{Timeout: time.Second}).stepTo(cancellation.Aborted, "")
	})
	t.Run("during the copy", func(t *testing.T) {
		t.Parallel()
		r, _ := cloning(t, disks.FinishCopy)
		deleteVolume, dropTicket := r.disks.Hold(disks.DeleteVolume), r.disks.Hold(disks.DropTicket)
		r.rehearse("delete its claim")
		r.mustAbort()
		r.stepToBlocker(storage.ReasonRemains, "Volume.longhorn.io")
		deleteVolume()
		r.awaitToken(0, true, "only the ticket to be left", func(token cancellation.Token) bool {
			return len(token.Blockers) == 1 && blockedBy(storage.ReasonRemains, "volume-clone-controller-"+r.volume)(token)
		})
		dropTicket()
		r.stepTo(cancellation.Aborted, "")
		r.expectWrites(patchVolume, deleteClaim, patchVolume)
	})
	t.Run("with a policy of Retain", func(t *testing.T) {
		testbed.Long(t)
		t.Parallel()
		r, _ := cloning(t, disks.FinishCopy)
		r.patch(standin.PersistentVolumes, "", r.volume, `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`)
		r.mustAbort()
		r.stepToBlocker(storage.ReasonRefused, "reclaim policy")
		r.expectWrites()
	})
	t.Run("afterwards", func(t *testing.T) {
		t.Parallel()
		r, _ := cloning(t, disks.DropTicket)
		for _, r.name = range []string{"copy", "disk"} {
			if _, err := r.abort(); !errors.Is(err, cancellation.ErrNothingToAbort) || len(r.client.Writes()) > 0 {
				t.Errorf("the abort of %s gave %v, and wrote %v", r.name, err, r.client.Writes())
			}
		}
	})
}

func TestAStatefulSetsClaimIsNotDeleted(t *testing.T) {
	t.Parallel()
	r, _ := cloning(t, disks.FinishCopy)
	r.create(appsv1.SchemeGroupVersion.WithResource("statefulsets"), `{"kind": "StatefulSet", "metadata": {"name": "db"}, "spec": {"replicas": 0,
		"selector": {"matchLabels": {"app": "db"}}, "template": {"metadata": {"labels": {"app": "db"}}, "spec": {"containers": [{"name": "db", "image": "db"}]}},
		"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}}]}}`)
	r.name = "data-db-0"
	r.createClaim(r.name, `{"kind": "PersistentVolumeClaim", "name": "disk"}`)
	r.awaitBound(r.name)
	r.mustAbort()
	r.stepToBlocker(storage.ReasonRefused, "this StatefulSet")
	r.expectWrites()
}

func TestAClonesRecordDoesNotOutlastItsToken(t *testing.T) {
	t.Parallel()
	t.Run("when a slow process writes it", func(t *testing.T) {
		t.Parallel()
		r, finish := cloning(t, disks.FinishCopy)
		slow := r.Client(r.role, "tokens")
		_, process, err := r.process(slow.Host(), storage.Options{})
		r.Must(err)
		arrived, resume, done := make(chan struct{}), make(chan struct{}), make(chan struct{})
		arrive := sync.OnceFunc(func() { close(arrived) })
		slow.Before(func(w testbed.Write) error {
			if w.Is("patch", standin.PersistentVolumes) {
				arrive()
				select {
				case <-resume:
				case <-r.ctx.Done():
				}
			}
			return nil
		})
		go func() {
			defer close(done)
			_, _ = process.Abort(r.ctx, r.key(), "by a slow process") // Its write is meant to fail.
		}()
		select {
		case <-arrived:
		case <-done:
			t.Fatal("the abort wrote no record")
		}
		finish()
		r.settle()
		r.stepTo(cancellation.Completed, "too late")
		close(resume)
		<-done
		r.Must(r.intact())
	})
	t.Run("when the claim no longer looks like a clone", func(t *testing.T) {
		testbed.Long(t)
		t.Parallel()
		r, _ := cloning(t, disks.FinishCopy)
		r.mustAbort()
		r.expectWrites(patchVolume)
		r.patch(standin.Claims, r.Namespace, r.name, `{"metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": null}}}`)
		r.stepTo(cancellation.Aborted, "")
	})
}

// The writes are the cancel, the record and the deletion. After those nobody can use the copy.
func TestACloneRunsOnBeforeEachWrite(t *testing.T) {
	interleave(t, 3, 3, func(t *testing.T) (*rig, func() cancellation.Outcome) {
		r, release := cloning(t, disks.FinishCopy)
		return r.rig, func() cancellation.Outcome {
			release()
			r.settle()
			return cancellation.Completed
		}
	})
}
