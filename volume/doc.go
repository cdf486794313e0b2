// Package volume says why a CSI volume has not left a node, and releases it
// when that is safe.
//
// It does not stop writers. A volume is released only from a node that reports
// it unmounted, or that is fenced; elapsed time, NotReady and the
// out-of-service taint prove neither. Kubernetes has no transaction across
// objects, so each write follows live reads by at most ten seconds, and
// carries the UID and resourceVersion that were read.
//
// The package works with any CSI driver. A [Backend], such as the one in
// volume/longhorn, adds what only the storage system knows.
//
// On a fenced node, prefer a failover to [ReleaseOptions.DeleteAttachments].
// Without the out-of-service taint, Kubernetes is slow to notice the deletion, and
// to attach a ReadWriteOnce volume elsewhere.
package volume
