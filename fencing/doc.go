// Package fencing establishes, stores and checks [Evidence] that a node has
// stopped.
//
// Evidence stops nothing, and is only as good as its source: a BMC configured
// for the wrong machine or a mistaken operator can still cause two writers on
// one disk. Kubernetes has no transaction across objects either, so a node can
// come back between a read of the evidence and the write that relies on it. Read
// it just before each such write, never keep it, and apply it only to objects
// that it [Evidence.Covers].
//
// Elapsed time, NotReady and the out-of-service taint are not evidence.
//
// There are three sides:
//
//   - A controller that would force something asks a [Reader], usually a [Store].
//   - An operator who has seen the machine off calls [Store.Attest].
//   - A [Fencer] reads and switches a machine's power. The sub-packages hold
//     drivers, and package failover runs them behind its guards.
package fencing
