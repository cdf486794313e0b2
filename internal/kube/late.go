package kube

import (
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
)

// DefaultLeaseSeconds is the kubelet's nodeLeaseDurationSeconds.
const DefaultLeaseSeconds = 40

// LateAfter returns how long a node's Lease, which may be nil, must go unchanged
// to be late. A kubelet renews four times in the Lease's duration, and gets a
// fifth of that period on top: 12 s by default. The result is whole seconds.
func LateAfter(lease *coordinationv1.Lease) time.Duration {
	seconds := int64(DefaultLeaseSeconds)
	if lease != nil && lease.Spec.LeaseDurationSeconds != nil && *lease.Spec.LeaseDurationSeconds > 0 {
		seconds = int64(*lease.Spec.LeaseDurationSeconds)
	}
	return time.Duration((3*seconds+9)/10) * time.Second
}
