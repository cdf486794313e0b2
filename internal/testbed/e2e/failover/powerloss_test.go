package failover_test

import (
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// change returns the first change to an object that reads like this.
func (r *rig) change(resource schema.GroupVersionResource, name, text string) testbed.Entry {
	r.t.Helper()
	return r.Await(name+" to show "+text, func(e testbed.Entry) bool {
		return e.Is(resource, name) && strings.Contains(strings.Join(e.Changes(), " "), text)
	})
}

func (r *rig) expectOrder(entries ...testbed.Entry) {
	r.t.Helper()
	if !slices.IsSortedFunc(entries, func(a, b testbed.Entry) int { return int(a.Revision) - int(b.Revision) }) {
		r.t.Errorf("these did not happen in this order: %v", entries)
	}
}

func TestPowerLoss(t *testing.T) {
	t.Parallel()
	for _, release := range []kubevirt.Release{kubevirt.V1_7, kubevirt.V1_1} {
		t.Run(string(release), func(t *testing.T) {
			r := newRig(t).withVM(release)
			launcher := r.vm.Launcher().Name
			p := r.run(readOnly)

			r.Machine(r.victim).PowerOff()
			r.awaitMoved()
			r.awaitVerified()

			if evidence := r.evidence(); evidence == nil || evidence.Method != "redfish" || evidence.Strength != fencing.Observed {
				t.Errorf("the evidence is %v", evidence)
			}
			unknown := r.change(standin.Nodes, r.victim, "Ready.status=Unknown")
			if unknown.Writer() != p.client.Name {
				t.Errorf("Kubernetes noticed first: %v", unknown)
			}
			r.expectOrder(
				unknown,
				r.change(standin.Nodes, r.victim, "out-of-service"),
				r.change(standin.Pods, launcher, "GONE"),
				r.change(longhorn.Attachments, r.disks[0].Handle, longhorn.TicketID(r.disks[0].Handle, r.victim)+".nodeID= "),
				r.change(standin.Pods, longhorn.InstanceManagerPod(r.victim), "GONE"),
			)
			p.awaitEvent(launcher, "ForceDeleted")
			if resets := r.bmcs[r.victim].Resets(); len(resets) > 0 {
				t.Errorf("the BMC was sent %v", resets)
			}
		})
	}
}
