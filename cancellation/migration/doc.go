// Package migration aborts a KubeVirt live migration across the controllers
// that take part in it, and verifies how it ended.
//
// An abort is a request, and can lose the race. Cancelling the token says
// nothing of where the guest is; only the token's outcome does. The side that may
// hold the guest is never touched, and nothing is forced without fencing
// evidence: in doubt, a step returns a blocker.
//
// Three roles share each migration's token. One process can run them all, or
// each can be embedded in its own controller:
//
//   - [Owner] opens and renews the token, turns requests and failures into its
//     verdict, and verifies the outcome.
//   - [Compute] deletes the migration, and stops the pods of the losing side.
//   - [Storage] sees that side's attachments go, and removes a Longhorn ticket
//     that was orphaned.
//
// Each role reads the cluster for itself, and trusts no other's report. Call
// [Controller.Step] from a reconciler, or [Controller.Run] for a ready loop.
package migration
