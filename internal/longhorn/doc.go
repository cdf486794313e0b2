// Package longhorn reads and checks Longhorn's side of an attachment: tickets,
// engines and replicas.
//
// Longhorn does not know where a guest runs, and neither does this package.
// Removing the ticket of the node that a volume is attached to commits a live
// migration; removing the only one detaches the disk. The caller must know
// which side may hold the guest, and says what it means to do with an [Effect].
//
// A [Backend] reads a [State], a plain value whose methods do no I/O:
// [State.AttachedOnlyTo] verifies a rollback or a confirmed migration,
// [State.NoMigration] that none is left, [State.Detached] that a node is free.
// Each returns what is still missing, as blockers. A rebuild is reported, and
// never stopped.
package longhorn
