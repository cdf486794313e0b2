package cancellation

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// labelStamp holds the UID of a token's Lease.
const labelStamp = prefix + "stamp"

// Stamp labels an object that is about to be created, or a template of such, as the
// operation's. Where the admission policy belay-stamped-objects is in force, the API server
// refuses to create it from a moment after the token is cancelled until the token is
// collected. That moment has no bound, so undo the work as you would without it.
func (t Token) Stamp(obj metav1.Object) {
	obj.SetLabels(labels.Merge(obj.GetLabels(), labels.Set{labelStamp: string(t.leaseUID)}))
}
