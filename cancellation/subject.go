package cancellation

import (
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
)

// operationMark parts an object's UID from the name of one of its operations.
const operationMark = ".op."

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
	s.UID, _ = s.Split()
	switch number := strconv.Itoa(max(attempt, 1)); {
	case s.UID == "":
	case name != "":
		s.UID += types.UID(operationMark + name + "-" + number)
	case attempt > 1:
		s.UID += types.UID(operationMark + number)
	}
	return s
}

// Split returns the object's own UID, and what Operation added to it: "export-2" for
// the second attempt at an export, "2" if it has no name, and otherwise nothing.
func (s Subject) Split() (object types.UID, operation string) {
	uid, operation, _ := strings.Cut(string(s.UID), operationMark)
	return types.UID(uid), operation
}

// Ref names the subject.
func (s Subject) Ref() belay.Ref {
	return belay.Ref{Kind: s.Kind, Namespace: s.Namespace, Name: s.Name}
}
