package failover_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// No failover runs, so nobody removes the record while the later machine lives.
func TestF29AnAttestationNeverRevivesForALaterMachine(t *testing.T) {
	r := newRig(t)
	nodes := r.Kube.CoreV1().Nodes()
	r.Machine(r.victim).PowerOff()
	r.Must(nodes.Delete(r.ctx, r.victim, metav1.DeleteOptions{}))
	must(r.store.Attest(r.ctx, r.victim, fencing.Attestation{Reason: "it is in the skip", NodeDeleted: true}))(r)
	if r.evidence() == nil {
		t.Fatal("the attestation does not hold")
	}

	r.Machine(r.victim).PowerOn()
	r.Eventually("a later machine to join", func() error {
		_, err := nodes.Get(r.ctx, r.victim, metav1.GetOptions{})
		return err
	})
	r.cutOff(r.victim)
	// A kubelet gives its Lease to its Node, so the two go together.
	r.Must(nodes.Delete(r.ctx, r.victim, metav1.DeleteOptions{}))
	r.Must(r.Kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Delete(r.ctx, r.victim, metav1.DeleteOptions{}))
	r.AwaitGone(standin.Leases, corev1.NamespaceNodeLease, r.victim)
	if evidence := r.evidence(); evidence != nil {
		t.Errorf("nobody saw the later machine off, and yet %s", evidence)
	}
}
