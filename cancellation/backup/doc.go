// Package backup gives Harvester's VirtualMachineBackups and
// VirtualMachineRestores a cancellation token, an abort and a timeout.
//
// An abort is a request. It can come too late, and it may not stop an upload
// that has begun: Longhorn has no call for that. Cancelling the token says only
// that an abort was asked for; the outcome says how the operation ended.
//
//   - A running backup is deleted, and is Aborted once its snapshots, Longhorn
//     backups and tickets are gone. One that finished first, was imported, was
//     once ready or is being restored from is never deleted.
//   - A restore to a new VM is aborted by deleting that VM, until it boots, and
//     only with [Options.DeleteRestoredVM]. The VM stays if Harvester would delete
//     the snapshots of a same-named VM along with it.
//   - A restore that replaces a VM is Committed from the start.
//
// A backup's status holds the VM's Secrets. This package never decodes them.
//
// Call [Controller.Step] and [Controller.StepRestore] from a reconciler, or
// [Controller.Run] for a ready loop.
package backup
