// Package lease makes Kubernetes Leases safe to build on.
//
// A Lease is not a fence. That one has expired, or changed hands, does not prove
// that its holder has stopped: a paused process can wake and write. Where that
// matters, have the resource refuse a [Grant.Epoch] below the highest it has
// seen, or get evidence from package fencing.
//
// A [Store] holds the Leases of one namespace. It writes by compare-and-swap,
// follows changes through one watch, and tells the API server's time, so that
// local clocks may be minutes apart. A [Lock] is an exclusive lock on one Lease.
package lease
