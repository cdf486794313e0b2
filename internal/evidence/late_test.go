package evidence

import (
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"
)

// nodeLease was last written at lastRenewal.
func nodeLease(seconds int32) *coordinationv1.Lease {
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: corev1.NamespaceNodeLease, Name: "node-1",
			ManagedFields: []metav1.ManagedFieldsEntry{{Manager: "kubelet", Time: ptr.To(metav1.NewTime(lastRenewal))}},
		},
		Spec: coordinationv1.LeaseSpec{LeaseDurationSeconds: &seconds, RenewTime: ptr.To(metav1.NewMicroTime(lastRenewal))},
	}
}

// storedAfter is a record that was stored that long after lastRenewal.
func storedAfter(after time.Duration, evidence string) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: DefaultNamespace, Name: "node-1", Labels: map[string]string{Label: "true"},
			CreationTimestamp: metav1.NewTime(lastRenewal.Add(after)),
		},
		Data: map[string]string{"version": "1", "evidence": evidence},
	}
}

func readySince(status corev1.ConditionStatus, after time.Duration) *corev1.Node {
	node := silentNode()
	node.Status.Conditions[0].Status, node.Status.Conditions[0].LastTransitionTime = status, metav1.NewTime(lastRenewal.Add(after))
	return node
}

func TestEvidenceWaitsForALateLease(t *testing.T) {
	const deleted = `{"node":"node-1","leaseRenewTime":"2026-03-01T12:00:07.250000Z","state":"Off","strength":"Attested","method":"attestation","by":"ann"}`
	early, ready := storedAfter(time.Second, goldenV1), readySince(corev1.ConditionTrue, -time.Hour)
	for name, tc := range map[string]struct {
		objects []runtime.Object
		wait    time.Duration
	}{
		"Ready":                        {[]runtime.Object{early, nodeLease(40), ready}, 12 * time.Second},
		"not Ready":                    {[]runtime.Object{early, nodeLease(40), readySince(corev1.ConditionFalse, 0)}, 12 * time.Second},
		"a longer Lease":               {[]runtime.Object{storedAfter(20*time.Second, goldenV1), nodeLease(120), ready}, 36 * time.Second},
		"late when it was stored":      {[]runtime.Object{storedAfter(12*time.Second, goldenV1), nodeLease(40), ready}, 0},
		"lost by Kubernetes":           {[]runtime.Object{early, nodeLease(40), readySince(corev1.ConditionUnknown, time.Minute)}, 0},
		"renewed since it was lost":    {[]runtime.Object{early, nodeLease(40), readySince(corev1.ConditionUnknown, -time.Minute)}, 12 * time.Second},
		"deleted, and lately renewing": {[]runtime.Object{storedAfter(time.Second, deleted), nodeLease(40)}, 12 * time.Second},
	} {
		store := storeWith(t, tc.objects...)
		for waited := time.Duration(0); waited <= tc.wait; waited += time.Second {
			if evidence, err := store.Evidence(ctx, "node-1"); err != nil || (evidence != nil) != (waited == tc.wait) {
				t.Errorf("%s, after %s: got %v, %v", name, waited, evidence, err)
			}
			store.client.Clock.Sleep(time.Second)
		}
	}
}
