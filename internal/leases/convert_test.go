package leases

import (
	"reflect"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/kube"
)

func TestConversionLosesNothing(t *testing.T) {
	at := time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC)
	want := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Name: "a", GenerateName: "b", Namespace: "c", UID: "d", ResourceVersion: "5", Generation: 6,
			CreationTimestamp: metav1.NewTime(at), DeletionTimestamp: &metav1.Time{Time: at.Add(time.Hour)}, DeletionGracePeriodSeconds: ptr.To[int64](0),
			Labels: map[string]string{"e": "f"}, Annotations: map[string]string{"g": ""}, Finalizers: []string{"h"},
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: "i", UID: "j", Controller: ptr.To(true)}},
			ManagedFields:   make([]metav1.ManagedFieldsEntry, 1),
		},
		Spec: coordinationv1.LeaseSpec{HolderIdentity: ptr.To("k"), RenewTime: &metav1.MicroTime{Time: at.Add(time.Microsecond)}},
	}
	for i, meta := 0, reflect.ValueOf(want.ObjectMeta); i < meta.NumField(); i++ {
		if name := meta.Type().Field(i).Name; meta.Field(i).IsZero() && name != "SelfLink" {
			t.Errorf("metadata has a field that is not tried, and may not be copied: %s", name)
		}
	}

	obj, err := untyped(want)
	if err != nil {
		t.Fatal(err)
	}
	if sent, err := kube.Leases.Decode(obj); err != nil || !equality.Semantic.DeepEqual([]any{sent.ObjectMeta, sent.Spec}, []any{want.ObjectMeta, want.Spec}) {
		t.Errorf("sent %v: %v", obj, err)
	}
	want.ManagedFields = nil
	if got, err := typed(obj, nil); err != nil || !equality.Semantic.DeepEqual(got, want) {
		t.Errorf("received %v: %v", got, err)
	}
}
