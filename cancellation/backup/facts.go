package backup

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// What a token remembers of an operation whose object may go. Anyone who can edit
// the Lease can edit these, so they say where to look and never what to delete.
const (
	factSnapshots = "snapshot-uids"
	factUploads   = "longhorn-backups"
	factHandles   = "longhorn-volumes"
	factSince     = "created"

	factTarget    = "target-vm"
	factVolumes   = "persistent-volumes"
	factCommitted = "committed"
)

// names is an ordered set of object names, stored as one fact.
type names []string

// parseNames drops whatever no object can be called.
func parseNames(fact string) (set names) {
	set.add(strings.Split(fact, ",")...)
	return set
}

func (n *names) add(more ...string) {
	for _, name := range more {
		if i, found := slices.BinarySearch(*n, name); !found && len(validation.IsDNS1123Subdomain(name)) == 0 {
			*n = slices.Insert(*n, i, name)
		}
	}
}

func (n names) String() string { return strings.Join(n, ",") }
