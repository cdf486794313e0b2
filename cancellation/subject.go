package cancellation

import (
	"strconv"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/leases"
)

// Subject is the object whose operation a token governs.
type Subject struct {
	APIVersion string `json:"apiVersion,omitempty"`
	Kind       string `json:"kind"`
	Namespace  string `json:"namespace,omitempty"`
	Name       string `json:"name"`
	// UID names the token. It is the object's, unless Operation has added to it.
	UID types.UID `json:"uid"`
}

// Operation returns the subject of one of several operations on the object, each with
// a token of its own. The name, of lower-case letters, digits and '-', tells apart those
// that run at once. The attempt, from 1, tells apart those that run in turn. With no
// name, the first attempt is the object's own token.
func (s Subject) Operation(name string, attempt int) Subject {
	s.UID, _ = leases.SplitUID(s.UID)
	switch number := strconv.Itoa(max(attempt, 1)); {
	case s.UID == "":
	case name != "":
		s.UID += types.UID(leases.OperationMark + name + "-" + number)
	case attempt > 1:
		s.UID += types.UID(leases.OperationMark + number)
	}
	return s
}

// Ref names the subject.
func (s Subject) Ref() belay.Ref {
	return belay.Ref{Kind: s.Kind, Namespace: s.Namespace, Name: s.Name}
}
