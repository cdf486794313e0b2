package drivers_test

import (
	"testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/agent"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/e2e/drivers/rig"
)

func (s *scene) outlet(pdu *rig.PDU, plug string) source {
	return s.agentAt(agent.Device{
		Agent: "fence_apc_snmp", Parameters: pdu.Parameters(plug, "2c"), Outlet: true,
		Secret: s.secret("pdu", map[string][]byte{"community": []byte(rig.Community)}),
	})
}

func TestAnOutletThatDoesNotExistGivesNoEvidence(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 3)
	missing := s.outlet(rig.StartPDU(t), "9")
	fencer, err := missing.fencer(s.Host(missing.roles...))
	s.Must(err)
	if reading, err := fencer.Status(s.Context(), s.target()); reading.State != fencing.Off {
		t.Fatalf("the agent no longer says off for it: %+v, %v", reading, err)
	}
	s.withGuest().controller(powerOff, missing).stepUntil(s.victim, "a look at the healthy node", func(p belay.Progress) bool { return p.Done })

	s.isolate(s.victim)
	s.controller(powerOff, missing).stepUntilBlocked(belay.ReasonFencingRequired, failover.ReasonSourceUnverified)
	s.wantNothingForced()
}

func TestAnOutletThatReadOnGivesEvidence(t *testing.T) {
	testbed.Long(t)
	s, pdu := newScene(t, 3), rig.StartPDU(t)
	c := s.withGuest().controller(config{}, s.outlet(pdu, "1"))
	c.earnBelief()
	s.hardware.node.PowerOff()
	pdu.Switch(t, false)
	c.run()
	s.awaitMoved()
	s.wantEvidence("agent", fencing.Off, fencing.Observed)
}
