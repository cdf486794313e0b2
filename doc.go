// Package belay holds the vocabulary shared by a library that lets Kubernetes
// controllers abort one operation together: one action stops it in every
// controller, in the right order, and ends in a verified outcome or in a named
// blocker with its remedy.
//
// A controller describes itself once, as a [Host], and hands that to the
// packages it needs:
//
//   - cancellation: the token, a context.Context backed by a Lease.
//   - lease: an exclusive lock.
//   - finalizer: guarded edits and ordered plans.
//   - volume: attachments, and how to release them.
//   - fencing: evidence that a node has stopped.
//
// The workflows built on them, such as cancellation/migration, share one
// shape. A step takes the key of an object that may be gone, observes the
// cluster, decides, acts, and returns [Progress] without waiting. All state
// lives in the cluster, so any process may take the next step. Constructors do
// no I/O, and background work runs only inside a call that blocks, such as Run.
//
// Under Run, workflows that share a client share one watch for each resource, so
// waiting costs no request. A bare Step reads [Host.Caches], or else the API
// server, and so does a Run that has no right to watch.
package belay
