package leases

import (
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// OperationMark parts an object's UID from the name of one of its operations.
const OperationMark = ".op."

// SplitUID returns the object's own part of a subject's UID, and what Subject.Operation added:
// "export-2" for the second attempt at an export, "2" if it has no name, and otherwise nothing.
func SplitUID(subject types.UID) (object types.UID, operation string) {
	uid, operation, _ := strings.Cut(string(subject), OperationMark)
	return types.UID(uid), operation
}

// SubjectKey is the context key under which an owner names a token's subject. That is then
// warned of a Lease that cannot be used, even if the Lease does not say whose it is.
type SubjectKey struct{}
