package drivers_test

import (
	"errors"
	"net/http"
	"testing"
	"time"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/fencingtest"
)

// Package power runs the same suite for the drivers that need no cluster.
func TestContract(t *testing.T) {
	t.Parallel()
	for name, setup := range map[string]func(*scene) source{
		"fence-agents-remediation": (*scene).fenceAgents,
		"self-node-remediation":    (*scene).selfNode,
		"seeder":                   (*scene).seeder,
		"kubevirt":                 (*scene).kubeVirt,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fencingtest.Run(t, func(t *testing.T) fencingtest.Rig {
				s := newScene(t, 1)
				source := setup(s)
				client := s.Client(source.roles...)
				if source.fail == nil {
					source.fail = func() { client.Intercept(unreachable) }
				}
				s.hardware.node.CutOff()
				return fencingtest.Rig{
					NewFencer: func() (fencing.Fencer, error) { return source.fencer(client.Host()) },
					Target:    s.target,
					Running:   s.hardware.Powered,
					Stops:     s.hardware.Stops,
					Revive:    func() { s.finishBoot(); s.hardware.node.CutOff() },
					Break:     source.fail,
					Poll:      200 * time.Millisecond,
				}
			})
		})
	}
}

func unreachable(*http.Request) error { return errors.New("the API server is out of reach") }
