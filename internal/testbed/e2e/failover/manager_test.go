package failover_test

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// A ticket comes after the step has seen none. With the instance manager gone, Longhorn
// would attach the volume to the dead node again and again.
func TestTheTicketsAreReadJustBeforeAnInstanceManagerGoes(t *testing.T) {
	r := newRig(t)
	r.lh = must(longhorn.Start(r.World, longhorn.Options{}))(r)
	handle := must(r.lh.CreateVolume(r.ctx, "root", longhorn.VolumeOptions{ReplicaNodes: r.Nodes[2:]}))(r).Handle
	r.Machine(r.victim).PowerOff()
	r.MarkUnknown(r.victim)
	r.attest()

	p := r.process(config{})
	var came atomic.Bool
	p.client.Intercept(func(request *http.Request) error {
		// The engines are the last that a step reads.
		if strings.HasSuffix(request.URL.Path, "/engines") && came.CompareAndSwap(false, true) {
			return r.lh.AddTicket(r.ctx, handle, longhorn.NewTicket(longhorn.TicketID(handle, r.victim), longhorn.TicketCSI, r.victim, false))
		}
		return nil
	})
	p.client.Before(func(w testbed.Write) error {
		if w.Is("delete", standin.Pods) {
			if s, err := r.lh.Read(r.ctx, handle); err != nil || len(s.CSINodes()) > 0 || !came.Load() {
				t.Errorf("%v, with the tickets of %v (%v)", w, s.CSINodes(), err)
			}
		}
		return nil
	})
	r.Until("the instance manager to be deleted", func() bool {
		must(p.Step(r.ctx, r.victim))(r)
		return len(r.writes(func(w testbed.Write) bool {
			return w.Name == longhorn.InstanceManagerPod(r.victim) && w.Verb == "delete"
		})) > 0
	})
}
