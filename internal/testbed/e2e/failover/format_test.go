package failover_test

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/cancellation"
)

// The first release has powered a node off and stored this, in format version 1. It
// knew nothing of which sources had read on.
func TestAFailoverInTheFirstFormatIsFinished(t *testing.T) {
	r := newRig(t).withStatefulSet()
	stored := r.Kube.CoreV1().ConfigMaps(r.EvidenceNamespace)
	r.Must(stored.Delete(r.ctx, "power-sources."+r.victim, metav1.DeleteOptions{}))
	r.Machine(r.victim).PowerOff()
	r.MarkUnknown(r.victim)

	node := r.node()
	lease := must(r.Kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(r.ctx, r.victim, metav1.GetOptions{}))(r)
	ready := node.Status.Conditions[slices.IndexFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == corev1.NodeReady })]
	renewed, posted := lease.Spec.RenewTime.UTC().Format(metav1.RFC3339Micro), ready.LastHeartbeatTime.UTC().Format(metav1.RFC3339Micro)
	outage := sha256.Sum256(fmt.Appendf(nil, "%s\n%s\n%s\n%s", node.UID, node.Status.NodeInfo.BootID, renewed, posted))

	subject := cancellation.Subject{APIVersion: "v1", Kind: "Node", Name: r.victim, UID: node.UID}
	must(r.tokens.Open(r.ctx, cancellation.Spec{Subject: subject, HealthTested: true}))(r)
	must(r.tokens.Commit(r.ctx, subject.UID, "the node is being powered off"))(r)
	must(stored.Create(r.ctx, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "failover." + r.victim, Labels: map[string]string{"fencing.harvesterhci.io/failover": "true"}},
		Data: map[string]string{"version": "1", "failover": fmt.Sprintf(
			`{"node":%q,"asked":["redfish"],"outage":"%x","token":%q,"attempts":[{"fencer":"redfish","since":"2026-03-01T12:00:00Z"}],`+
				`"workloads":[{"namespace":%q,"pod":"db-0","kind":"StatefulSet","owner":"db","claims":["data"]}]}`,
			r.victim, outage[:10], subject.UID, r.Namespace)},
	}, metav1.CreateOptions{}))(r)
	must(stored.Create(r.ctx, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: r.victim, Labels: map[string]string{"fencing.harvesterhci.io/evidence": "true"}},
		Immutable:  ptr.To(true),
		Data: map[string]string{"version": "1", "evidence": fmt.Sprintf(
			`{"node":%q,"nodeUID":%q,"bootID":%q,"leaseRenewTime":%q,"readyHeartbeatTime":%q,`+
				`"state":"Off","strength":"Observed","method":"redfish","by":"belay","detail":"PowerState is Off"}`,
			r.victim, node.UID, node.Status.NodeInfo.BootID, renewed, posted)},
	}, metav1.CreateOptions{}))(r)

	r.run(recycle)
	r.awaitMoved()
	r.awaitBackInService()
	r.token("is Completed", func(token cancellation.Token) bool { return token.Outcome == cancellation.Completed })
}
