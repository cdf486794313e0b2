package drivers_test

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/agent"
	"github.com/belay-k8s/belay/fencing/medik8s"
	"github.com/belay-k8s/belay/fencing/redfish"
	"github.com/belay-k8s/belay/fencing/seeder"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/e2e/drivers/rig"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
	playedmedik8s "github.com/belay-k8s/belay/internal/testbed/standin/medik8s"
	playedseeder "github.com/belay-k8s/belay/internal/testbed/standin/seeder"
)

// source is a way to the victim's power, and the driver for it.
type source struct {
	roles  []string
	fencer func(belay.Host) (fencing.Fencer, error)
	// fail kills the BMC behind the source, if it has one.
	fail func()
	// timeout is that of its stage in an escalation.
	timeout time.Duration
}

func (s *scene) secret(name string, data map[string][]byte) types.NamespacedName {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: data}
	if _, err := s.Kube.CoreV1().Secrets(s.EvidenceNamespace).Create(s.Context(), secret, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
		s.Must(err)
	}
	return types.NamespacedName{Namespace: s.EvidenceNamespace, Name: name}
}

func (s *scene) account() types.NamespacedName {
	return s.secret("account", map[string][]byte{"username": []byte(bmc.Username), "password": []byte(bmc.Password)})
}

func (s *scene) startBMC(machine bmc.Machine, uuid string) *bmc.BMC {
	b := bmc.Start(machine, bmc.Options{UUID: uuid})
	s.OnClose(b.Close)
	return b
}

func (s *scene) ownBMC() *bmc.BMC { return s.startBMC(s.hardware, s.hardware.node.SystemUUID()) }

func (s *scene) redfish() source { return s.redfishAt(s.ownBMC()) }

// redfishAt takes the BMCs of the first nodes.
func (s *scene) redfishAt(bmcs ...*bmc.BMC) source {
	endpoints, secret := map[string]redfish.BMC{}, s.secret("bmc", bmcs[0].SecretData())
	for i, b := range bmcs {
		endpoints[s.Nodes[i]] = redfish.BMC{Endpoint: b.URL(), Secret: secret}
	}
	return source{
		roles:  []string{"fencer-power"},
		fencer: func(host belay.Host) (fencing.Fencer, error) { return redfish.New(host, endpoints, redfish.Options{}) },
		fail:   func() { bmcs[0].SetFault(bmc.Unreachable) },
	}
}

func (s *scene) agentAt(device agent.Device) source {
	if device.Secret.Name == "" {
		device.Secret = s.account()
	}
	return source{roles: []string{"fencer-power"}, fencer: func(host belay.Host) (fencing.Fencer, error) {
		return agent.New(host, map[string][]agent.Device{s.victim: {device}}, agent.Options{})
	}}
}

// script returns a fence agent, which runs in a folder of its own.
func (s *scene) script(body string) (device agent.Device, dir string) {
	dir = s.t.TempDir()
	device.Agent = filepath.Join(dir, "fence_script")
	s.Must(os.WriteFile(device.Agent, []byte("#!/bin/sh\ncd \"$(dirname \"$0\")\"\n"+body), 0o700))
	return device, dir
}

// agent asks for "off" with one file, and reads the power from another.
func (s *scene) agent() source {
	device, dir := s.script(`read -r action; cat >/dev/null
case $action in
action=off) touch wanted-off ;;
action=on) rm -f wanted-off ;;
*) if [ -e off ]; then echo Status: OFF; exit 2; fi ;;
esac`)
	s.background(func(ctx context.Context) (err error) {
		for err == nil && s.Sleep(ctx, 5*time.Second) == nil {
			switch _, absent := os.Stat(filepath.Join(dir, "wanted-off")); {
			case absent == nil && s.hardware.Powered():
				s.hardware.PowerOff()
				err = os.WriteFile(filepath.Join(dir, "off"), nil, 0o600)
			case absent != nil && !s.hardware.Powered():
				err = os.Remove(filepath.Join(dir, "off"))
				s.hardware.PowerOn()
			}
		}
		return err
	})
	return s.agentAt(device)
}

// realAgent is ClusterLabs' own for Redfish.
func (s *scene) realAgent() source {
	testbed.Long(s.t) // each reading starts Python
	rig.Need(s.t, "fence_redfish")
	address, err := url.Parse(s.ownBMC().URL())
	s.Must(err)
	return s.agentAt(agent.Device{
		Agent: "fence_redfish", Parameters: map[string]string{"ip": address.Hostname(), "ipport": address.Port(), "ssl_insecure": "1"},
	})
}

func (s *scene) seeder() source { return s.seederWith(time.Second) }

func (s *scene) seederWith(settle time.Duration) source {
	var dead atomic.Bool
	played, err := playedseeder.Start(s.World, func(string) playedseeder.Machine {
		if dead.Load() {
			return nil
		}
		return s.hardware
	})
	s.Must(err)
	s.Must(played.Enrol(s.victim))
	return source{
		roles: []string{"fencer-seeder"}, fail: func() { dead.Store(true) },
		fencer: func(host belay.Host) (fencing.Fencer, error) {
			return seeder.New(host, seeder.Options{Namespace: s.TokenNamespace, Settle: settle})
		},
	}
}

const template = "template"

// remediator takes an empty template for one that only adopts.
func (s *scene) remediator(kind medik8s.Kind, template string) source {
	return source{roles: []string{"fencer-medik8s"}, fencer: func(host belay.Host) (fencing.Fencer, error) {
		return medik8s.New(host, kind, s.Namespace, medik8s.Options{Template: template})
	}}
}

// agentSpec and selfNode's template have the operators delete only the pods, so
// that a volume moves in time only by belay's doing.
func agentSpec() map[string]any {
	return map[string]any{"agent": "fence_ipmilan", "remediationStrategy": "ResourceDeletion", "sharedparameters": map[string]any{"--ip": "{{.NodeName}}"}}
}

func (s *scene) fenceAgents() source { return s.fenceAgentsAfter(func() {}) }

// fenceAgentsAfter runs the operator, whose agent first calls wait.
func (s *scene) fenceAgentsAfter(wait func()) source {
	var dead atomic.Bool
	s.Must(playedmedik8s.FenceAgents.CreateTemplate(s.World, template, agentSpec()))
	s.Must(playedmedik8s.StartFenceAgents(s.World, func(string) playedmedik8s.Machine {
		if wait(); dead.Load() {
			return nil
		}
		return s.hardware
	}))
	source := s.remediator(medik8s.FenceAgents, template)
	source.fail = func() { dead.Store(true) }
	return source
}

func (s *scene) selfNode() source {
	s.patchNode(s.victim, fmt.Sprintf(`{"metadata":{"annotations":{%q:"true"}}}`, playedmedik8s.AnnotationCapable))
	s.Must(playedmedik8s.SelfNode.CreateTemplate(s.World, template, map[string]any{"remediationStrategy": "ResourceDeletion"}))
	s.Must(playedmedik8s.StartSelfNode(s.World, func(string) playedmedik8s.Machine { return s.hardware }))
	return s.remediator(medik8s.SelfNode, template)
}

// startHealthCheck plays NodeHealthCheck, which acts three seconds after a node
// turns unready: about when belay does.
func (s *scene) startHealthCheck() {
	s.Must(playedmedik8s.StartHealthCheck(s.World, playedmedik8s.HealthCheck{Kind: playedmedik8s.FenceAgents, Template: template, LeaseNamespace: lockNamespace}))
}

// adopter leaves the fencing to NodeHealthCheck.
func (s *scene) adopter() source {
	s.fenceAgents()
	s.startHealthCheck()
	return s.remediator(medik8s.FenceAgents, "")
}
