package drivers_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/fencing/medik8s"
	"github.com/belay-k8s/belay/internal/testbed"
	playedmedik8s "github.com/belay-k8s/belay/internal/testbed/standin/medik8s"
)

// remediations returns the names of those of both kinds.
func (s *scene) remediations() (names []string) {
	for _, kind := range []playedmedik8s.Kind{playedmedik8s.FenceAgents, playedmedik8s.SelfNode} {
		list, err := s.Dynamic.Resource(kind.Resource).Namespace(s.Namespace).List(s.Context(), metav1.ListOptions{})
		s.Must(err)
		for _, item := range list.Items {
			names = append(names, item.GetName())
		}
	}
	return names
}

func (s *scene) wantNoRemediation() {
	s.t.Helper()
	if names := s.remediations(); len(names) > 0 {
		s.t.Fatalf("there are the remediations %q", names)
	}
}

func (s *scene) awaitNoRemediation() {
	s.t.Helper()
	s.Until("the remediations to go", func() bool { return len(s.remediations()) == 0 })
}

// NodeHealthCheck would reboot the node that belay keeps off.
func TestHealthCheckFindsBelaysLock(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 3).withGuest()
	s.fenceAgents()
	own := s.ownBMC()
	for range 2 {
		s.controller(powerOff, s.redfishAt(own)).run()
	}
	s.isolate(s.victim)
	s.awaitMoved()
	s.startHealthCheck()
	s.Until("NodeHealthCheck to be turned away", func() bool { return strings.Contains(s.Journal.String(), "NodeHealthCheck finds the Lease") })
	s.wantNoRemediation()
	if resets := own.Resets(); len(resets) != 1 || s.hardware.Powered() {
		t.Errorf("the BMC got the resets %q; the machine is on: %t", resets, s.hardware.Powered())
	}
}

func TestBelayFindsTheHealthChecksLockAndReleases(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 3).withGuest()
	proceed := make(chan struct{})
	s.fenceAgentsAfter(func() {
		select {
		case <-proceed:
		case <-s.Context().Done():
		}
	})
	own := s.ownBMC()
	sources := []source{s.redfishAt(own), s.remediator(medik8s.FenceAgents, "")}
	controllers := []*controller{s.controller(powerOff, sources...), s.controller(powerOff, sources...)}
	s.startHealthCheck()
	s.isolate(s.victim)
	s.Until("NodeHealthCheck to act", func() bool { return len(s.remediations()) == 1 })
	for _, c := range controllers {
		c.run()
	}
	for _, c := range controllers {
		s.Until("the lock to be reported", func() bool { return strings.Contains(c.emitted()["Event"], playedmedik8s.HealthCheckHolder) })
	}
	s.wantNothingForced()

	close(proceed)
	s.awaitMoved()
	s.wantStops(1)
	if resets := own.Resets(); len(resets) != 0 {
		t.Errorf("the BMC got the resets %q", resets)
	}
}

func TestThreeThatRaceFenceOnce(t *testing.T) {
	s := newScene(t, 3).withGuest()
	source := s.fenceAgents()
	for range 2 {
		s.controller(powerOff, source).run()
	}
	s.startHealthCheck()
	s.isolate(s.victim)
	s.awaitMoved()
	if names := s.remediations(); len(names) != 1 {
		t.Errorf("there are the remediations %q, want one", names)
	}
	s.finishBoot()
	s.awaitClosed()
	s.awaitNoRemediation()
	s.wantStops(1)
}

// The node is up again before its remediation says that it was stopped. That is
// no evidence: the new boot may have started the guest.
func TestNodeBackBeforeItsRemediationEnds(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for name, setup := range map[string]func(*scene) source{"fence agents": (*scene).fenceAgents, "self node": (*scene).selfNode} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, 3).withGuest()
			s.hardware.onPower = s.finishBoot
			s.controller(config{failover.Options{PowerOff: true}, fencing.StoreOptions{AllowAssumed: true}}, setup(s)).run()
			s.isolate(s.victim)
			s.Until("the victim to reboot", func() bool { return s.hardware.Stops() > 0 })
			s.awaitClosed()
			s.awaitNoRemediation()
			s.Until("the guest to run", func() bool { return s.runsOn() != "" })
			s.wantNothingForced()
			s.wantStops(1)
		})
	}
}

// The node has mounted nothing, so Kubernetes finishes the release.
func TestNodeBackWhileItsVolumeIsStillAttached(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 3).withGuest()
	s.controller(powerOff, s.fenceAgents()).run()
	s.Attacher.SetStopped(true)
	s.isolate(s.victim)
	s.Await("the detach to be asked for", func(e testbed.Entry) bool { return e.Object.GetName() == s.disk.Attachment(s.victim) && e.Deleting() })
	s.finishBoot()
	s.awaitNoRemediation()
	s.Attacher.SetStopped(false)
	s.awaitMoved()
	s.awaitClosed()
	s.wantStops(1)
}

// Only the API server's clock tells a stranger's remediation from a stale one.
func TestRemediationOfAnEarlierBootIsNoEvidence(t *testing.T) {
	s := newScene(t, 1)
	source := s.fenceAgents()
	fencer, err := source.fencer(s.Host(source.roles...))
	s.Must(err)
	s.hardware.node.CutOff()
	// The node's clock is an hour slow, which makes any remediation look recent.
	s.Must(s.Kubelets.AgeLease(s.Context(), s.victim, time.Hour))
	silent := time.Now()
	s.Until("the next second", func() bool { return time.Now().Unix() > silent.Unix() })

	kind := playedmedik8s.FenceAgents
	byHand := &unstructured.Unstructured{Object: map[string]any{"spec": agentSpec()}}
	byHand.SetGroupVersionKind(kind.Resource.GroupVersion().WithKind(kind.Name))
	byHand.SetName(s.victim)
	_, err = s.Dynamic.Resource(kind.Resource).Namespace(s.Namespace).Create(s.Context(), byHand, metav1.CreateOptions{})
	s.Must(err)
	s.Eventually("the remediation to count", func() error {
		reading, err := fencer.Status(s.Context(), s.target())
		if reading.State != fencing.Rebooted {
			return errors.Join(errors.New(reading.Detail), err)
		}
		return nil
	})

	s.finishBoot()
	s.hardware.node.CutOff()
	s.Must(s.Kubelets.AgeLease(s.Context(), s.victim, time.Hour))
	if reading, err := fencer.Status(s.Context(), s.target()); reading.State != fencing.Unknown || !strings.Contains(reading.Detail, "older than") {
		t.Errorf("in the next boot: got %+v, %v", reading, err)
	}
	if err := fencer.PowerOff(s.Context(), s.target()); err == nil || !strings.Contains(err.Error(), "not belay's to delete") {
		t.Errorf("PowerOff: got %v", err)
	}
}

// An operator that has not let a remediation go still has its taint on the node.
func TestWithdrawalEndsOnlyWhenTheRemediationHasGone(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 3)
	kind := playedmedik8s.FenceAgents
	s.Must(kind.CreateTemplate(s.World, template, agentSpec()))
	c := s.controller(powerOff, s.remediator(medik8s.FenceAgents, template))
	s.isolate(s.victim)
	c.stepUntil(s.victim, "the remediation", func(belay.Progress) bool { return len(s.remediations()) == 1 })
	hold := func(finalizers string) {
		patch := []byte(`{"metadata":{"finalizers":` + finalizers + `}}`)
		_, err := s.Dynamic.Resource(kind.Resource).Namespace(s.Namespace).Patch(s.Context(), s.victim, types.MergePatchType, patch, metav1.PatchOptions{})
		s.Must(err)
	}
	hold(`["example.com/operator"]`)

	s.hardware.node.Reconnect()
	c.stepUntil(s.victim, "the blocker that names the operator", func(p belay.Progress) bool {
		return slices.ContainsFunc(p.Blockers, func(b belay.Blocker) bool { return strings.Contains(b.Remedy, "check that the operator runs") })
	})
	hold("null")
	c.run()
	s.awaitClosed()
}

func TestTemplateWhoseAgentReadsNoPowerIsNotUsed(t *testing.T) {
	s := newScene(t, 1)
	s.Must(playedmedik8s.FenceAgents.CreateTemplate(s.World, template, map[string]any{"agent": "fence_dummy"}))
	source := s.remediator(medik8s.FenceAgents, template)
	fencer, err := source.fencer(s.Host(source.roles...))
	s.Must(err)
	s.isolate(s.victim)
	s.Until("the template to be refused", func() bool {
		err := fencer.PowerOff(s.Context(), s.target())
		s.wantNoRemediation()
		return err != nil && strings.Contains(err.Error(), "only reads a file")
	})
}
