package volume_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	belaylonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/volume"
)

func TestAReleaseLetsKubernetesDetachAndVerifiesInLonghorn(t *testing.T) {
	f := onLonghorn(t)
	f.runGuest(f.source)
	f.untilBlocked(belay.ReasonPodRunning, f.release(f.source, f.eager()))
	f.untilDone("the other node", f.release(f.target, f.eager()))

	release := f.release(f.source, volume.ReleaseOptions{})
	f.lh.HangManagers()
	f.deletePod(f.source)
	f.gone(standin.VolumeAttachments, f.attachmentName(f.source))
	f.untilBlocked(belaylonghorn.ReasonStillAttached, release)

	f.Must(f.lh.StartManagers(f.ctx))
	f.untilDone("the release", release)
	if served := f.Truth.Served(f.handle); len(served) > 0 {
		t.Errorf("released, but served on %v", served)
	}
	f.assertWrites()
}

func TestADeadNodeIsReleasedOnlyWithEvidenceAndWithoutItsPod(t *testing.T) {
	f := onLonghorn(t)
	f.runGuest(f.source)
	release := f.release(f.source, f.eager())
	f.Machine(f.source).PowerOff()
	f.MarkUnknown(f.source)
	f.untilBlocked(belay.ReasonFencingRequired, release)

	f.attest(f.source, false)
	f.untilBlocked(belay.ReasonPodRunning, release)
	f.forcePod(f.source)
	f.untilBlocked(volume.ReasonTaintMissing, f.release(f.source, volume.ReleaseOptions{}))
	if dry, err := f.release(f.source, volume.ReleaseOptions{DeleteAttachments: true, DryRun: true})(); err != nil || len(dry.Actions) != 1 {
		t.Errorf("a dry run: %+v, %v", dry, err)
	}
	f.assertWrites()

	f.untilDone("the release", release)
	f.assertWrites(deleteAttachment)
	f.runGuest(f.target)
	f.Must(f.lh.AwaitRolledBack(f.ctx, f.handle, f.target))
}

func TestAnAttachmentRecreatedJustBeforeItsDeletionStays(t *testing.T) {
	f := onPlainDriver(t)
	f.Attacher.SetStopped(true)
	attachments := f.Kube.StorageV1().VolumeAttachments()
	// Kubernetes leaves alone an attachment that it did not make.
	stray := &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: f.attachmentName(f.source)},
		Spec: storagev1.VolumeAttachmentSpec{
			Attacher: f.driver, NodeName: f.source, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: ptr.To(f.Unique("pv-data"))},
		},
	}
	create := func() error {
		_, err := attachments.Create(f.ctx, stray, metav1.CreateOptions{})
		return err
	}
	f.Must(create())
	f.untilBlocked(volume.ReasonDetachPending, f.release(f.source, f.eager()))
	f.assertWrites()
	f.Machine(f.source).PowerOff()
	f.MarkUnknown(f.source)
	f.attest(f.source, false)
	replace := true
	f.client.Before(func(testbed.Write) error {
		if !replace {
			return nil
		}
		replace = false
		return errors.Join(attachments.Delete(f.ctx, stray.Name, metav1.DeleteOptions{}), create())
	})

	release := f.release(f.source, f.eager())
	if progress, err := release(); err != nil || replace || progress.Done || len(progress.Actions) > 0 {
		t.Errorf("a lost race: %+v, %v", progress, err)
	}
	f.assertWrites()
	// The new attachment may be younger than the first evidence, which then does not cover it.
	f.attest(f.source, false)
	f.untilDone("the release, judged afresh", release)
	f.assertWrites(deleteAttachment)
}

func TestF13AMissingNodePluginIsNamed(t *testing.T) {
	f := onPlainDriver(t)
	f.runGuest(f.source)
	// What the kubelet leaves once a taint has evicted the plugin.
	_, err := f.Kube.StorageV1().CSINodes().Create(f.ctx, &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: f.source}}, metav1.CreateOptions{})
	f.Must(err)
	unmount := f.Hold(standin.Unmount, standin.OnNode(f.source))
	f.patch(f.find(standin.Nodes, "", f.source), `{"spec":{"taints":[{"key":"example.com/retire","effect":"NoExecute"}]}}`)
	f.Await("the eviction", func(e testbed.Entry) bool { return e.Is(standin.Pods, f.source) && e.Deleting() })
	f.createPod(f.pod(f.target))

	release := f.release(f.source, f.eager())
	if blocker := f.untilBlocked(volume.ReasonPluginMissing, release); blocker.Object.Name != f.source || !strings.Contains(blocker.Remedy, "NoExecute") {
		t.Errorf("blocked by %v", blocker)
	}
	f.untilSeen(volume.ReasonPluginMissing)
	f.untilSeen(volume.ReasonAttaching)
	f.assertWrites()

	unmount()
	f.AwaitPod(f.Namespace, f.target, corev1.PodRunning)
	f.untilDone("the release", release)
}

func TestF14NoLengthOfTimeReleasesAMountedVolume(t *testing.T) {
	f := onPlainDriver(t)
	clock := clocktesting.NewFakeClock(time.Now())
	f.host.Clock = clock
	f.RunPod(f.pod(f.source))
	unmount := f.Hold(standin.Unmount, standin.OnNode(f.source))
	f.forcePod(f.source)
	release := f.release(f.source, f.eager())
	f.untilBlocked(volume.ReasonStillMounted, release)
	clock.Step(24 * time.Hour)
	f.untilBlocked(volume.ReasonStillMounted, release)

	f.Machine(f.source).CutOff()
	f.MarkUnknown(f.source)
	clock.Step(24 * time.Hour)
	f.untilBlocked(belay.ReasonFencingRequired, release)

	// Kubernetes takes the taint for proof, and detaches. That is still no release.
	f.patch(f.find(standin.Nodes, "", f.source), `{"spec":{"taints":[{"key":"`+corev1.TaintNodeOutOfService+`","effect":"NoSchedule"}]}}`)
	f.gone(standin.VolumeAttachments, f.attachmentName(f.source))
	f.untilBlocked(belay.ReasonFencingRequired, release)

	f.Machine(f.source).Reconnect()
	unmount()
	f.untilDone("the release", release)
	f.assertWrites()
}

// unsure is a driver that neither detaches nor says that it has.
type unsure struct{ standin.Driver }

func (unsure) Unpublish(context.Context, *corev1.PersistentVolume, string) error {
	return errors.New("the node is unknown")
}

func TestF17AnAttachmentOfADeletedNodeGoesOnlyWithProofAtEveryLayer(t *testing.T) {
	f := onLonghorn(t)
	f.runGuest(f.source)
	attachment := f.attachment(f.source)
	f.patch(attachment, `{"metadata":{"finalizers":["`+"external-attacher/driver-longhorn-io"+`","`+theirs+`"]}}`)
	f.SetDriver(f.driver, unsure{f.Driver(f.driver)})
	f.Machine(f.source).PowerOff()
	f.forcePod(f.source)
	f.remove(f.find(standin.Nodes, "", f.source))

	sweep, releaser := f.sweep(f.eager()), f.releaser(volume.ReleaseOptions{})
	strip := func() (belay.Progress, error) { return releaser.RemoveFinalizer(f.ctx, attachment.Name) }
	f.untilBlocked(volume.ReasonNodeGone, sweep)
	f.untilBlocked(belay.ReasonFencingRequired, sweep)
	f.assertWrites()

	f.attest(f.source, true)
	if blocker := f.untilBlocked(volume.ReasonDetachFailing, sweep); !strings.Contains(blocker.Message, "the node is unknown") {
		t.Errorf("the driver's error is not shown: %v", blocker)
	}
	_, err := f.Kube.StorageV1().VolumeAttachments().Patch(f.ctx, attachment.Name, types.MergePatchType, []byte(`{"status":{"attached":false}}`), metav1.PatchOptions{}, "status")
	f.Must(err)
	f.untilBlocked(belaylonghorn.ReasonTicketRemains, strip)

	// The storage detaches after all. Each other condition is now taken away in turn.
	f.Must(f.lh.Unpublish(f.ctx, f.handle, f.source))
	f.untilDone("the guard", f.verdict(attachment, "external-attacher/driver-longhorn-io"))
	var unreadable atomic.Bool
	f.client.Intercept(func(r *http.Request) error {
		if unreadable.Load() && strings.Contains(r.URL.Path, "longhorn.io") {
			return errors.New("no answer from Longhorn")
		}
		return nil
	})
	unreadable.Store(true)
	if progress, err := strip(); err == nil || progress.Done {
		t.Errorf("with the backend unreadable: %+v, %v", progress, err)
	}
	unreadable.Store(false)
	f.Must(f.evidence(f.Host(testbed.Admin)).Revoke(f.ctx, f.source))
	f.untilBlocked(belay.ReasonFencingRequired, strip)
	f.attest(f.source, true)
	f.untilBlocked(volume.ReasonDetachFailing, sweep)
	f.assertWrites(deleteAttachment)

	f.untilDone("the finalizer's removal", strip)
	if left := f.get(attachment.Resource, "", attachment.Name).GetFinalizers(); !slices.Equal(left, []string{theirs}) || len(f.overrides(attachment)) != 1 {
		t.Errorf("finalizers %q, and Events %q", left, f.overrides(attachment))
	}
}
