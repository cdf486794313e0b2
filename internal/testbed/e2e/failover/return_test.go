package failover_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// The node comes back between one write of a step and the next, so only a live
// read can stop the rest of the plan.
func TestTheNodeComesBack(t *testing.T) {
	t.Parallel()
	notes := func(text string) func(testbed.Write) bool {
		return func(w testbed.Write) bool { return w.Resource == configMaps && says(w, text) }
	}
	for _, tc := range []struct {
		after string
		match func(testbed.Write) bool
		// powered means that no power-off may have been sent yet.
		powered, vm, long bool
	}{
		{after: "the token is opened", match: func(w testbed.Write) bool { return w.Is("create", standin.Leases) }, powered: true, long: true},
		{after: "the lock is taken", match: func(w testbed.Write) bool { return w.Namespace == lockNamespace }, powered: true, long: true},
		{after: "the token is committed", match: func(w testbed.Write) bool { return says(w, `"Committed"`) }, powered: true, long: true},
		{after: "the fencer's turn is noted", match: notes("attempts"), powered: true},
		{after: "the evidence is stored", match: notes("readyHeartbeatTime"), long: true},
		{after: "the workloads are noted", match: notes("workloads"), long: true},
		{after: "the taint", match: isTaint},
		{after: "the taint, under a VM", match: isTaint, vm: true, long: true},
		{after: "the launcher is deleted", match: func(w testbed.Write) bool { return w.Is("delete", standin.Pods) }, vm: true},
		{after: "the pod is deleted", match: func(w testbed.Write) bool { return w.Is("delete", standin.Pods) }, long: true},
		{after: "the node is cleared", match: notes("cleared"), vm: true, long: true},
	} {
		t.Run("after "+tc.after, func(t *testing.T) {
			if tc.long {
				testbed.Long(t)
			}
			r := newRig(t)
			if tc.vm {
				r.withVM(kubevirt.V1_7)
			} else {
				r.withStatefulSet()
			}
			p := r.process(powerOff)
			var back atomic.Bool
			p.client.After(func(w testbed.Write) error {
				if back.Load() && isForce(w) {
					t.Errorf("after the node came back: %v", w)
				}
				if !w.OK() || !tc.match(w) || back.Swap(true) {
					return nil
				}
				return r.revive()
			})
			p.start()
			r.cutOff(r.victim)
			r.Until("the node to come back", back.Load)
			r.awaitBackInService()
			r.AwaitGone(standin.Leases, lockNamespace, "node-"+r.victim)
			if tc.powered {
				r.expectNoReset()
			}
		})
	}
}

// The node boots between the source's second answer and the storing of it.
func TestAReadingOlderThanASignOfLifeIsNoEvidence(t *testing.T) {
	r := newRig(t).withStatefulSet()
	slow := &overtaken{switchboard: r.fencer("slow")}
	r.earnBelief(reading(slow))
	p := r.process(reading(slow))
	r.Machine(r.victim).PowerOff()
	r.MarkUnknown(r.victim)
	r.Until("the second reading", func() bool {
		must(p.Step(r.ctx, r.victim))(r)
		return slow.revived
	})
	r.expectNothingReleased()
}

type overtaken struct {
	*switchboard
	firstOff time.Time
	revived  bool
}

func (o *overtaken) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	got, _ := o.switchboard.Status(ctx, target)
	if got.State == fencing.Off && o.firstOff.IsZero() {
		o.firstOff = time.Now()
	}
	if got.State != fencing.Off || time.Since(o.firstOff) < lookAfter/6 {
		return got, nil
	}
	o.revived = true
	return got, o.rig.revive()
}

// Left in place, the record would hold again once the successor was deleted too.
func TestADeletedNodesEvidenceDoesNotOutlastItsSuccessor(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	r.Machine(r.victim).PowerOff()
	r.Must(r.Kube.CoreV1().Nodes().Delete(r.ctx, r.victim, metav1.DeleteOptions{}))
	must(r.store.Attest(r.ctx, r.victim, fencing.Attestation{Reason: "it is in the skip", NodeDeleted: true}))(r)
	r.run(readOnly)
	r.awaitHeartbeats(r.Nodes[1], 2)
	if r.evidence() == nil {
		t.Fatal("the evidence went while other controllers may need it")
	}
	r.Machine(r.victim).PowerOn()
	r.AwaitGone(configMaps, r.EvidenceNamespace, r.victim)
}

// NoExecute on a node that lives evicts its CSI plugin, and then nothing can unmount.
func TestF13ANodeIsNeverTaintedWhileReadyNorWithNoExecute(t *testing.T) {
	r := newRig(t).withStatefulSet()
	p := r.run(readOnly)
	r.Machine(r.victim).PowerOff()
	tainted := r.change(standin.Nodes, r.victim, corev1.TaintNodeOutOfService)
	r.awaitVerified()
	r.expectOrder(r.change(standin.Nodes, r.victim, "Ready.status=Unknown"), tainted)
	for _, taint := range r.node().Spec.Taints {
		if taint.Key == corev1.TaintNodeOutOfService && taint.Effect != corev1.TaintEffectNoSchedule {
			t.Errorf("%s wrote the taint %v", p.client.Name, taint)
		}
	}
}

func TestF16OnlyOurTaintIsLiftedOnceTheNodeIsClean(t *testing.T) {
	r := newRig(t).withStatefulSet()
	stale := must(r.Kube.StorageV1().VolumeAttachments().Create(r.ctx, &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: r.Name + "-stale", Finalizers: []string{"example.com/slow"}},
		Spec: storagev1.VolumeAttachmentSpec{
			Attacher: "slow.example.com", NodeName: r.victim, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: ptr.To("stale")},
		},
	}, metav1.CreateOptions{}))(r)
	r.Must(r.Kube.StorageV1().VolumeAttachments().Delete(r.ctx, stale.Name, metav1.DeleteOptions{}))
	theirs := corev1.Taint{Key: "example.com/repair", Effect: corev1.TaintEffectNoSchedule}
	r.Must(r.taint(theirs))
	p := r.run(readOnly)
	r.Machine(r.victim).PowerOff()
	r.awaitMoved()
	p.stop()

	// The taint itself says whose it is, so even the notes may be lost.
	r.Must(r.Kube.CoreV1().ConfigMaps(r.EvidenceNamespace).Delete(r.ctx, "failover."+r.victim, metav1.DeleteOptions{}))
	r.Must(r.revive())
	// A node that is unready or late, with a pod left, loses the taint at once.
	r.Until("the node to be Ready", func() bool { return isReady(r.node()) })
	p = r.run(config{Options: failover.Options{LookAfter: time.Hour}})
	expectText(r, p.awaitBlocker(volume.ReasonDetaching), stale.Name)
	if !r.outOfService() {
		t.Error("the taint was lifted from a node that is not clean")
	}

	must(r.Kube.StorageV1().VolumeAttachments().Patch(r.ctx, stale.Name, types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{}))(r)
	r.awaitBackInService()
	if taints := r.node().Spec.Taints; !slices.Contains(taints, theirs) {
		t.Errorf("the taints are %v", taints)
	}
}
