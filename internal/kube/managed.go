package kube

import (
	"bytes"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// LastWrite returns when the manager of a field last changed anything in the
// object, by the API server's clock. It is zero if the object does not show that.
func LastWrite(object metav1.Object, field string) time.Time {
	var last time.Time
	for _, manager := range object.GetManagedFields() {
		owns := manager.FieldsV1 != nil && bytes.Contains(manager.FieldsV1.Raw, []byte(`"f:`+field+`"`))
		if owns && manager.Time != nil && manager.Time.After(last) {
			last = manager.Time.Time
		}
	}
	return last
}
