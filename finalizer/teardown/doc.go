// Package teardown sees the deletion of a KubeVirt VM through to a checked end.
//
// It cannot slow that deletion down. KubeVirt stops the guest and deletes its
// pods as soon as the VM is marked, so a migration's two sides lose their
// Longhorn tickets in no set order. To have the migration rolled back first,
// call [Controller.Quiesce] before deleting the VM. Teardown deletes no object,
// detaches no volume and forces no pod.
//
// While a VM lives, a [Controller] holds it and its claims (see [finalizer.Hold]).
// Once it is deleted, the Controller cancels its migrations and any token whose
// subject is the VM or whose fact "vm" is its name. It lets its backups finish,
// and checks, in order:
//
//  1. its migrations have ended;
//  2. its pods have stopped;
//  3. its VMI has gone, its volumes have left every node, and its migrations'
//     tokens are settled;
//  4. those of its claims that someone deleted have gone.
//
// The claims are released after the third, and the VM after the fourth. Pods and
// VMIs are never held: KubeVirt waits for them to go before it restarts a VM.
//
// It does not wait for what may itself be waiting for the VM to go: a backup,
// another operation's token, a claim that another workload uses, or any other
// finalizer on a claim. If the VM is deleted with --cascade=orphan, the holds are
// released and nothing is cancelled.
//
// A claim that leaves the VM's spec is released at once. One that is deleted while
// its VM lives is released when no pod uses it and its volume is detached. A VM or
// claim that was deleted before a Controller first saw it may go unchecked.
//
// [Guards] show when the finalizers of KubeVirt, Kubernetes and the CSI sidecars
// have served their purpose, for use with any [finalizer.Editor].
package teardown
