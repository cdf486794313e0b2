package drivers_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
)

// A node that is cut off runs its guest on. Each driver stops it once, the guest
// moves, and the node is back in service with a new boot ID.
func TestFailoverThroughEachDriver(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		setup    func(*scene) source
		method   string
		state    fencing.State
		strength fencing.Strength
	}{
		"redfish":       {(*scene).redfish, "redfish", fencing.Off, fencing.Observed},
		"agent":         {(*scene).agent, "agent", fencing.Off, fencing.Observed},
		"fence_redfish": {(*scene).realAgent, "agent", fencing.Off, fencing.Observed},
		"kubevirt":      {(*scene).kubeVirt, "kubevirt", fencing.Off, fencing.Observed},
		"seeder":        {(*scene).seeder, "seeder", fencing.Off, fencing.Observed},
		"fence agents":  {(*scene).fenceAgents, "fence-agents-remediation", fencing.Rebooted, fencing.Observed},
		"adopted":       {(*scene).adopter, "fence-agents-remediation", fencing.Rebooted, fencing.Observed},
		"self node":     {(*scene).selfNode, "self-node-remediation", fencing.Rebooted, fencing.Assumed},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, 3)
			source := c.setup(s)
			s.withGuest().controller(config{
				Options: failover.Options{PowerOff: true},
				store:   fencing.StoreOptions{AllowAssumed: c.strength == fencing.Assumed},
			}, source).run()

			s.isolate(s.victim)
			s.awaitMoved()
			s.wantEvidence(c.method, c.state, c.strength)

			s.Until("the victim to be powered on", s.hardware.Powered)
			s.finishBoot()
			s.awaitClosed()
			s.awaitNoRemediation()
			s.wantStops(1)
		})
	}
}

func TestEscalationFromADeadBMCToTheWatchdog(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 3).withGuest()
	dead, watchdog := s.redfish(), s.selfNode()
	dead.fail()
	dead.timeout = 500 * time.Millisecond
	s.isolate(s.victim)

	// Both are one process, restarted with another setting.
	cfg := config{Options: failover.Options{PowerOff: true, LockHolder: "belay"}}
	s.controller(cfg, dead, watchdog).stepUntilBlocked(failover.ReasonFencerFailed, failover.ReasonFencersExhausted, failover.ReasonAssumedNotAllowed)
	s.wantNothingForced()
	s.wantNoRemediation()
	s.wantStops(0)

	cfg.store.AllowAssumed = true
	s.controller(cfg, dead, watchdog).run()
	s.awaitMoved()
	s.wantEvidence("self-node-remediation", fencing.Rebooted, fencing.Assumed)
	s.wantStops(1)
}

// Seeder's job also ends when the BMC says PoweringOff.
func TestSeedersCompleteJobIsNoEvidenceAtOnce(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 1)
	source := s.seederWith(0)
	fencer, err := source.fencer(s.Host(source.roles...))
	s.Must(err)
	s.hardware.node.CutOff()
	s.Until("the job to be complete", func() bool {
		target := s.target()
		_ = fencer.PowerOff(s.Context(), target) // it may lose a race with seeder
		reading, _ := fencer.Status(s.Context(), target)
		if evidence.Stopped(reading.State) {
			t.Fatalf("got %+v", reading)
		}
		return strings.Contains(reading.Detail, "is complete")
	})
}

// Every controller of this package is checked for leaks. This one has a BMC that
// quotes the login, and an agent that quotes its input.
func TestNoCredentialLeaks(t *testing.T) {
	s := newScene(t, 3)
	careless := s.ownBMC()
	careless.SetFault(bmc.Busy)
	device, dir := s.script(`{ echo "started with" "$@"; env; } >>process; cat >&2; exit 1`)
	first, second := s.redfishAt(careless), s.agentAt(device)
	first.timeout, second.timeout = time.Millisecond, time.Millisecond
	c := s.controller(powerOff, first, second)
	s.isolate(s.victim)
	c.stepUntilBlocked(failover.ReasonFencerFailed, failover.ReasonFencersExhausted)
	s.hardware.node.Reconnect()
	c.stepUntil(s.victim, "the token to be settled", func(belay.Progress) bool { return c.emitted()["span"] != "" })

	process, err := os.ReadFile(filepath.Join(dir, "process"))
	s.Must(err)
	c.note("process", string(process))
	emitted := c.emitted()
	for channel, sign := range map[string]string{
		"result": "password=[redacted]", "write": "password=[redacted]", "log": "503", "Event": "503", "span": s.victim, "process": "started with\n",
	} {
		if !strings.Contains(emitted[channel], sign) {
			t.Errorf("no %s holds %q, so a leak there would go unseen:\n%s", channel, sign, emitted[channel])
		}
	}
}
