package migration_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// onEachRelease runs a test against each played KubeVirt, or against the real one.
func onEachRelease(t *testing.T, test func(*rig, kubevirt.Release)) {
	t.Parallel()
	releases := kubevirt.Releases
	if crds.VirtController() != "" {
		release, err := kubevirt.DefaultRelease()
		if err != nil {
			t.Fatal(err)
		}
		releases = []kubevirt.Release{release}
	}
	for _, release := range releases {
		t.Run(string(release), func(t *testing.T) {
			t.Parallel()
			test(emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{Release: release}), release)
		})
	}
}

// plainClaim is cheaper than one of Longhorn's, and guarded all the same.
func (r *rig) plainClaim(name string) []string {
	return []string{r.CreateClaim(testbed.Claim{Name: name, Shared: true}).Name}
}

// awaitUnreportedFailure waits until virt-controller has failed the migration with no
// word from a handler, and returns the reason for which belay must then wait.
func (r *rig) awaitUnreportedFailure(m *kubevirt.Migration, release kubevirt.Release) belay.Reason {
	r.t.Helper()
	r.Until("KubeVirt to let go of the migration", func() bool { object := m.Object(); return object == nil || len(object.Finalizers) == 0 })
	if release == kubevirt.V1_7 {
		if state := m.State(); state.Failed {
			r.t.Fatalf("1.7 leaves the state to the handlers; got %+v", state)
		}
		return migration.ReasonAwaitingSource
	}
	r.Until("virt-controller to mark the state as failed", func() bool { return m.State().Failed })
	return migration.ReasonGuestUnlocated
}

func TestTheRealControllerMakesThePods(t *testing.T) {
	if crds.VirtController() == "" {
		t.Skip("virt-controller is played: set BELAY_VIRT_CONTROLLER to run against a real one")
	}
	r := newRig(t)
	if command := r.vm.Launcher().Spec.Containers[0].Command; !slices.Contains(command, "/usr/bin/virt-launcher-monitor") {
		t.Errorf("the launcher runs %q", command)
	}
}

// The guest has switched, and both handlers are silent. Then kubelet evicts the target's
// hotplug pod, for which virt-controller fails the migration.
func TestAnUnreportedFailureSparesTheTarget(t *testing.T) {
	onEachRelease(t, func(r *rig, release kubevirt.Release) {
		r.withVM(kubevirt.VMOptions{Hotplug: r.plainClaim("hot")})
		m := r.migrate(kubevirt.BeforeReport)
		r.kv.SilenceHandler(r.source)
		r.kv.SilenceHandler(r.target)
		p := r.process(migration.Options{}, allRoles...)
		must(p.Abort(r.ctx, keyOf(m), "it hangs"))(r)

		// The guest has the disk open, so it stays mounted.
		r.Hold(standin.Unmount, isTarget(m))
		pods := r.vm.Pods()
		hotplug := pods[slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return isTarget(m)(pod) && pod.UID != m.TargetPod().UID })]
		r.patch(standin.Pods, hotplug.Namespace, hotplug.Name, `{"status":{"phase":"Failed","reason":"Evicted"}}`, "status")

		r.stepUntil(p, m, "belay to wait for a report", blockedBy(r.awaitUnreportedFailure(m, release)))
		r.expectTouched(kubevirt.VMIMs)
		if token := r.token(m); token.Settled() || r.vm.RunsOn() != r.target {
			r.t.Errorf("the outcome is %q, and %s", token.Outcome, r.vm)
		}
	})
}

// The guest has switched to a node that is then cut off. Someone force-deletes the
// target's pod, and the node is fenced. The VMI still names the source.
func TestAnUnreportedFailureIsNoAbort(t *testing.T) {
	onEachRelease(t, func(r *rig, release kubevirt.Release) {
		r.withVM(kubevirt.VMOptions{Claims: r.plainClaim("root"), RunStrategy: kubevirt.Once})
		m := r.migrate(kubevirt.BeforeReport)
		p := r.process(migration.Options{}, allRoles...)
		must(p.Step(r.ctx, keyOf(m)))(r)
		restore := r.kv.SilenceHandler(r.source)
		r.Machine(r.target).CutOff()
		r.Must(r.Kube.CoreV1().Pods(r.Namespace).Delete(r.ctx, m.TargetPod().Name, *metav1.NewDeleteOptions(0)))
		reason := r.awaitUnreportedFailure(m, release)
		r.kill(r.target)
		r.attest(r.target)

		r.stepUntil(p, m, "belay to wait for a report", blockedBy(reason))
		r.expectTouched()
		r.start(p)
		restore()
		r.awaitOutcome(m, cancellation.Lost)
	})
}

// The target dies in the transfer while the source's handler is silent. From 1.8 on that
// handler never reports, and only its heartbeats show that the source has kept the guest.
func TestASourceThatOutlastsItsTargetHasTheGuest(t *testing.T) {
	testbed.Long(t)
	onEachRelease(t, func(r *rig, release kubevirt.Release) {
		r.withVM(kubevirt.VMOptions{Claims: r.plainClaim("root")}).run(migration.Options{})
		m := r.migrate(kubevirt.Transfer)
		r.token(m)
		restore := r.kv.SilenceHandler(r.source)
		r.Truth.Exit(m.TargetPod().UID, 1)
		r.awaitBlocker(m, r.awaitUnreportedFailure(m, release))
		restore()
		r.awaitToken(m, "is settled", func(token cancellation.Token) bool {
			r.kv.Skip(time.Minute)
			return token.Settled()
		})
		r.awaitAborted(m, cancellation.CauseFailed)
	})
}

// abortWithTPM cancels, between the handoff and the ports, the migration of a VM whose
// state claim only one node can mount.
func (r *rig) abortWithTPM() *kubevirt.Migration {
	r.t.Helper()
	claim := func(side string) string {
		return r.CreateClaim(testbed.Claim{Name: "persistent-state-for-vm1-" + side}).Name
	}
	next := claim("b")
	r.withVM(kubevirt.VMOptions{StateClaim: claim("a"), NextStateClaim: func(context.Context) (string, error) { return next, nil }})
	r.run(migration.Options{})
	m := r.migrate(kubevirt.BeforePorts)
	r.cancel(m)
	r.awaitBlocker(m, migration.ReasonAwaitingTarget)
	r.expectTouched(kubevirt.VMIMs)
	return m
}

func isRecovery(pod *corev1.Pod) bool { return strings.HasPrefix(pod.Name, kubevirt.RecoveryPrefix) }

func TestAnEarlyAbortWithATPMNeedsNoRecovery(t *testing.T) {
	onEachRelease(t, func(r *rig, _ kubevirt.Release) {
		// A recovery Job would stall the abort, as it does on any node but the source.
		r.Hold(standin.PodStart, isRecovery)
		m := r.abortWithTPM()
		m.Release()
		r.awaitAborted(m, cancellation.CauseRequested)
	})
}

// KubeVirt deletes the target's state claim, which goes before its volume is detached.
func TestTheVolumeOfAClaimThatHasGoneIsVerified(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{})
	m := r.abortWithTPM()
	claim, target := m.State().TargetStateClaim, m.TargetPod()
	r.Attacher.SetStopped(true)
	m.Release()
	// A target that exits before belay deletes it would keep the claim.
	r.Must(m.AwaitGone(r.ctx))
	must(r.Kubectl("-n", r.Namespace, "delete", "pod", target.Name, "--ignore-not-found"))(r)
	r.AwaitGone(standin.Claims, r.Namespace, claim)
	r.stepUntil(r.process(migration.Options{}, allRoles...), m, "belay to wait for the detach", blockedBy(volume.ReasonDetaching))
	r.Attacher.SetStopped(false)
	r.awaitAborted(m, cancellation.CauseRequested)
}

// The ports never come, and the target gives up by itself.
func TestTheRecoveryJobIsNamed(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{})
	m := r.abortWithTPM()
	release := r.Hold(standin.PodStart, isRecovery)
	// This is the blocker's remedy.
	for _, node := range []string{r.target, r.third} {
		r.patch(standin.Nodes, "", node, `{"spec":{"unschedulable":true}}`)
	}
	r.kv.Skip(280 * time.Second)
	job := r.awaitBlocker(m, migration.ReasonStateRecovery).Object
	r.Eventually("the Job that the blocker names", func() error {
		_, err := r.Kube.BatchV1().Jobs(job.Namespace).Get(r.ctx, job.Name, metav1.GetOptions{})
		return err
	})
	release()
	r.awaitAborted(m, cancellation.CauseRequested)
}
