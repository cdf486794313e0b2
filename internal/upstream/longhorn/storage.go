package longhorn

import "strconv"

// Cloned reports whether a clone has all its data. From 1.10 its replicas are rebuilt
// after that, while it is already in use.
func (v *Volume) Cloned() bool {
	return v.Status.Clone.State == "completed" || v.Status.Clone.State == "copy-completed-awaiting-healthy"
}

// Outgrows reports whether Longhorn has accepted a larger size, or is still at work on one.
func (v *Volume) Outgrows(bytes int64) bool {
	const unit = 2 << 20 // Longhorn rounds every size up to this.
	size, _ := strconv.ParseInt(v.Spec.Size, 10, 64)
	return v.Status.ExpansionRequired || size >= bytes+unit
}

// CloneTicketID is the ID of the ticket that keeps a clone's source attached.
func CloneTicketID(clone string) string { return "volume-clone-controller-" + clone }

// ExportTicketID is CloneTicketID for a volume that is exported to a backing image.
func ExportTicketID(backingImage string) string { return "bim-ds-controller-" + backingImage }

// Ready reports whether any disk has the whole file.
func (b *BackingImage) Ready() bool {
	for _, file := range b.Status.Files {
		if file.State == "ready" {
			return true
		}
	}
	return false
}
