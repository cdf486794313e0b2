// Package heartbeat is the storage heartbeat: a sign of life through shared storage.
//
// It can only veto. A silent heartbeat is never evidence that a node has
// stopped: its writer may have crashed, or lost only this one volume.
//
// A daemon on each node runs a [Writer], which keeps changing one small file. A
// [Reader] watches all the files, and tells a node that is cut off from the API
// server but still writes from one that is silent. It goes by the changes that
// it sees, so no two clocks are compared. Give it to
// [fencing.StoreOptions.Heartbeat].
//
// The directory must be one that every node mounts, and that shows each flushed
// write to the next open elsewhere, as NFS does.
package heartbeat
