package drivers_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/fencing/instance"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// infra is a second cell with one host, whose VM is the victim's hardware.
type infra struct {
	*testbed.Cell
	vm *kubevirt.VM
}

var guestVMs = labels.Set{"cluster": "guest"}

func (s *scene) newInfra() infra {
	cell := testbed.NewCell(s.t, testbed.CellOptions{Nodes: 1, Scale: s.Scale})
	kv, err := kubevirt.Start(cell.World, kubevirt.Options{Heartbeat: testbed.Patience})
	s.Must(err)
	// Only the victim's VM has to run.
	for i, strategy := range []string{kubevirt.Always, kubevirt.Halted}[:min(2, len(s.Nodes))] {
		vm, err := kv.CreateVM(s.Context(), kubevirt.VMOptions{Name: fmt.Sprint("vm-", i), RunStrategy: strategy, Labels: guestVMs})
		s.Must(err)
		stored, err := s.Dynamic.Resource(kubevirt.VMs).Namespace(vm.Namespace).Get(s.Context(), vm.Name, metav1.GetOptions{})
		s.Must(err)
		s.patchNode(s.Nodes[i], fmt.Sprintf(`{"spec":{"providerID":"harvester://%s"}}`, stored.GetUID()))
	}
	var switching sync.Mutex
	cell.Truth.OnChange(func() {
		switching.Lock()
		defer switching.Unlock()
		if runs := len(cell.Truth.Guests()) > 0; runs && !s.hardware.Powered() {
			s.hardware.PowerOn()
		} else if !runs && s.hardware.Powered() {
			s.hardware.PowerOff()
		}
	})
	// Here, ending a running guest is the job.
	s.t.Cleanup(func() {
		for _, violation := range slices.DeleteFunc(cell.Truth.TakeViolations(), func(v string) bool { return strings.Contains(v, "deleted the pod of guest") }) {
			s.t.Error(violation)
		}
	})
	return infra{cell, kv.VM("vm-0")}
}

func (in infra) source(namespace string, evidence fencing.Reader) source {
	client := in.Client("fencer-kubevirt")
	return source{roles: []string{"fencer-kubevirt"}, fail: func() { client.Intercept(unreachable) }, fencer: func(guest belay.Host) (fencing.Fencer, error) {
		provider, err := instance.NewKubeVirt(guest, client.Host(), namespace, instance.KubeVirtOptions{
			Hosts: labels.Set{standin.CellLabel: in.Name}, HostEvidence: evidence, VMs: guestVMs,
		})
		if err != nil {
			return nil, err
		}
		return instance.New(provider)
	}}
}

func (s *scene) kubeVirt() source {
	in := s.newInfra()
	return in.source(in.Namespace, nil)
}

func TestGoneInstancesNodeIsDeletedOnRequest(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 3).withGuest()
	in := s.newInfra()
	deleting := config{Options: failover.Options{DeleteGoneNodes: true}}
	s.controller(config{}, in.source(in.Namespace, nil)).earnBelief()
	s.isolate(s.victim)

	// The VM is not found in the wrong namespace either, and runs.
	s.controller(deleting, in.source(in.TokenNamespace, nil)).stepUntilBlocked(failover.ReasonFencerFailed, belay.ReasonFencingRequired)
	s.wantNothingForced()

	s.Must(in.vm.Delete(s.Context()))
	in.AwaitGone(kubevirt.VMs, in.vm.Namespace, in.vm.Name)
	source := in.source(in.Namespace, nil)
	s.controller(config{}, source).stepUntil(s.victim, "the failover", func(p belay.Progress) bool { return p.Done })
	s.awaitMoved()
	s.wantEvidence("kubevirt", fencing.Gone, fencing.Observed)
	s.target() // the Node is still there

	s.controller(deleting, source).run()
	s.AwaitGone(standin.Nodes, "", s.victim)
}

// Whatever is deleted, a host that is cut off runs its guests on.
func TestVMOnALostHostIsOffOnlyOnceTheHostIsFenced(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 1)
	in := s.newInfra()
	host, launcher := in.Nodes[0], in.vm.Launcher()
	source := in.source(in.Namespace, s.store)
	fencer, err := source.fencer(s.Host(source.roles...))
	s.Must(err)
	want := func(state fencing.State, when string) {
		t.Helper()
		if got, err := fencer.Status(s.Context(), s.target()); got.State != state || err != nil {
			t.Fatalf("%s: got %+v, %v; want %s", when, got, err, state)
		}
	}
	in.Machine(host).CutOff()
	in.MarkUnknown(host)
	s.Eventually("the VM to be halted", func() error { return fencer.PowerOff(s.Context(), s.target()) })
	want(fencing.Stopping, "halted")

	s.Must(s.Kube.CoreV1().Pods(launcher.Namespace).Delete(s.Context(), launcher.Name, *metav1.NewDeleteOptions(0)))
	in.AwaitGone(kubevirt.VMIs, in.vm.Namespace, in.vm.Name)
	want(fencing.Unknown, "with its launcher force-deleted")

	s.Must(s.Kube.CoreV1().Nodes().Delete(s.Context(), host, metav1.DeleteOptions{}))
	want(fencing.Unknown, "with its host's Node deleted")
	s.wantStops(0)

	in.Machine(host).PowerOff()
	_, err = s.store.Attest(s.Context(), host, fencing.Attestation{Reason: "unplugged", NodeDeleted: true})
	s.Must(err)
	want(fencing.Off, "with its host attested")
}
