// Package lease has an exclusive lock on a Kubernetes Lease.
//
// A Lease is not a fence. That one has expired, or changed hands, does not prove
// that its holder has stopped: a paused process can wake and write. Where that
// matters, have the resource refuse a [Grant.Epoch] below the highest it has
// seen, or get evidence from package fencing.
package lease
