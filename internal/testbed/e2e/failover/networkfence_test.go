package failover_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/csiaddons"
)

// withCeph starts a StatefulSet on a Ceph volume, and a controller that has copied its node's address.
func (r *rig) withCeph() (*csiaddons.Addons, *process, standin.Guest) {
	ceph := must(csiaddons.Start(r.World))(r)
	r.data = testbed.Claim{Driver: csiaddons.Driver, Attributes: map[string]string{"clusterID": r.Name}}
	old := r.withStatefulSet().Truth.Guests()[0]
	p := r.process(config{Options: failover.Options{NetworkFenceClasses: []string{ceph.Class}, Fencers: stages()}}, "fencer-network")
	p.client.Before(r.forfeit(old))
	p.start()
	r.awaitCopied(ceph)
	return ceph, p, old
}

func (r *rig) awaitCopied(ceph *csiaddons.Addons) {
	r.Until("the address to be copied", func() bool {
		stored, err := r.Kube.CoreV1().ConfigMaps(r.EvidenceNamespace).Get(r.ctx, "storage-clients."+r.victim, metav1.GetOptions{})
		return err == nil && stored.Data["bootID"] == r.Machine(r.victim).BootID() && strings.Contains(stored.Data["addresses"], ceph.Address(r.victim))
	})
}

func (r *rig) networkFences() []unstructured.Unstructured {
	all := must(r.Dynamic.Resource(csiaddons.Fences).List(r.ctx, metav1.ListOptions{}))(r).Items
	return slices.DeleteFunc(all, func(fence unstructured.Unstructured) bool { return !r.Owns(&fence) })
}

func (r *rig) awaitReported(text string) {
	r.t.Helper()
	r.token("says "+text, func(token cancellation.Token) bool {
		return slices.ContainsFunc(token.Blockers, func(b belay.Blocker) bool { return strings.Contains(b.Message, text) })
	})
}

func TestANetworkFenceThroughFailureDelayAndUnfencing(t *testing.T) {
	r := newRig(t)
	ceph, p, old := r.withCeph()
	answers := make(chan error)
	ceph.OnCall(func(ctx context.Context, _ string) error {
		select {
		case err := <-answers:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	r.cutOff(r.victim)
	r.Must(ceph.Report(r.victim))

	r.awaitReported("has yet to fence")
	answers <- errors.New("mon: connection timed out")
	r.awaitReported("connection timed out")
	r.expectNo("deletion", func(w testbed.Write) bool { return w.Is("delete", standin.Pods) })
	answers <- nil
	r.awaitCopy(old)
	r.token("is Completed", func(token cancellation.Token) bool { return token.Outcome == cancellation.Completed })

	r.Must(r.revive())
	p.awaitBlocker(failover.ReasonRebootRequired)
	r.expectNo("unfencing", func(w testbed.Write) bool { return w.Resource == csiaddons.Fences && w.Verb != "create" })

	r.reboot()
	answers <- errors.New("mon: no quorum")
	r.Until("the failure to show", func() bool { return strings.Contains(fmt.Sprint(r.networkFences()), "no quorum") })
	if !ceph.Blocked(r.victim) || !r.storageFenced() {
		t.Errorf("the node is blocked: %t, and has the taints %v", ceph.Blocked(r.victim), r.node().Spec.Taints)
	}
	answers <- nil
	r.awaitFenceLifted()
	if left := r.networkFences(); ceph.Blocked(r.victim) || len(left) > 0 {
		t.Errorf("the node is blocked: %t, with the fences %v", ceph.Blocked(r.victim), left)
	}
}

func TestANetworkFenceThatHoldsAnotherNodeIsRefused(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	ceph, _, _ := r.withCeph()
	r.Must(ceph.Report(r.victim, strings.Replace(ceph.Address(r.victim), "/128", "/64", 1)))
	r.cutOff(r.victim)
	r.awaitReported("claim data cannot be fenced, as the node's addresses")
	r.expectNo("fence", func(w testbed.Write) bool { return w.Resource == csiaddons.Fences || isForce(w) })
}

// Deleting the object leaves the blocklist as it is.
func TestANetworkFenceThatWasDeletedIsStillUndone(t *testing.T) {
	testbed.Long(t)
	r := newRig(t)
	ceph, _, old := r.withCeph()
	r.cutOff(r.victim)
	r.awaitCopy(old)
	r.awaitVerified()
	name := r.networkFences()[0].GetName()
	r.Must(r.Dynamic.Resource(csiaddons.Fences).Delete(r.ctx, name, metav1.DeleteOptions{}))
	r.AwaitGone(csiaddons.Fences, "", name)
	r.reboot()
	r.awaitFenceLifted()
	if left := r.networkFences(); ceph.Blocked(r.victim) || len(left) > 0 {
		t.Errorf("the node is blocked: %t, with the fences %v", ceph.Blocked(r.victim), left)
	}
}
