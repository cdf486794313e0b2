// Package cancellation lets controllers in different processes call off one
// operation together.
//
// Cancellation is cooperative. A token is not a fence: that it is cancelled or
// has lapsed does not prove that anyone has stopped, and never licenses force.
// What a token holds is a claim by whoever can edit its Lease, never an order.
//
// A token is a Lease named after the UID of its subject, an object of any kind.
// It is [Active] until one compare-and-swap makes it [Cancelled] or [Committed],
// for good, so every process sees the same verdict. [Manager.Own] is an owner's
// whole part. One that works in steps calls [Manager.Open], renews the token
// while the work is healthy, and calls [Manager.Settle] with the verified outcome.
//
// Others take part in either of two styles:
//
//   - With a context: [Manager.Do] runs work under a [Context] that ends on a
//     cancel, and then undoes it. [Manager.Join] returns only the Context.
//   - In steps: [Manager.Subscribe] says when to look, [Manager.Check] answers
//     from memory, and [Manager.Update] reports.
//
// Those need [Manager.Run]. Methods that only make requests work without it.
// Package cancellationtest has an in-memory cluster for unit tests.
package cancellation
