// Package cancellation lets controllers in different processes abort one
// operation together.
//
// Cancellation is cooperative. A token is not a fence: that it is cancelled or
// has lapsed does not prove that anyone has stopped, and never allows force.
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
//
// # Participants
//
// Replicas that share a participant's name share its report. One that joins a
// token which is already cancelled gets a Context that has ended, and must still
// report that it has stopped. Under Own, a call to Do or Own returns an error
// instead of waiting for ever: at once if it is made inside another for the same
// token, after five minutes if nobody opens the token, and after one window if a
// participant has not joined or an earlier stage has not stopped.
//
// A Lease that is deleted and created again is another token, and the Contexts of
// the old one end as "VerdictUnknown". One that has only lost its label gets it
// back.
package cancellation
