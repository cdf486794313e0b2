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
//
// # When a target is stopped
//
// A pod's deletion cannot be made to depend on the VMI. So unless the admission
// policy keeps the guest out, the target is stopped only once the migration is
// final or gone, and the VMI shows that it was never handed to the target, that
// it failed before the target published its ports, or that a virt-handler reported
// its failure with the guest still on the source. A target on a fenced node is
// removed at once.
//
// From KubeVirt 1.8.3, virt-controller can fail a migration with no word from a
// handler. Nothing is then deleted until a handler reports, the VMI ends, or the
// source's launcher has outlived the target by two of its handler's heartbeats.
//
// # Other cases
//
//   - A migration that KubeVirt failed by itself is not deleted, since that would
//     erase KubeVirt's back-off.
//   - A launcher that outlives its VMI may hold the guest, and is left to KubeVirt.
//   - KubeVirt's finalizer is never removed here, since the transfer would go on.
//   - If a later migration or VMI uses the volumes on the losing node, only this
//     migration's own pods are stopped, and the token settles with a note. If the
//     VM is migrating to a third node, the old target's orphaned ticket is still
//     removed, because Longhorn will not attach the volume there while it exists.
//   - Of a migration across clusters, only this cluster's half is deleted.
//   - If a hotplugged disk has lost its pod on the guest's node, no outcome is
//     written until that pod is back.
//   - Lost cannot verify the source of a VMI that had gone before its token was opened.
package migration
