package storagefence

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
)

// ReasonPending is the blocker of a fence that waits for its backend.
const ReasonPending belay.Reason = "StorageFencePending"

// Driver fences the volumes of one kind of backend. It applies no guard of its own, and
// its methods read live and write nothing.
type Driver interface {
	// Admit returns an offer, by the PersistentVolume's name, for each that is its kind.
	Admit(ctx context.Context, node *corev1.Node, outage string, pvs []*corev1.PersistentVolume) (map[string]Offer, error)
	// Next returns the next step of each volume, in order. With ended, the node has rebooted.
	Next(ctx context.Context, node string, volumes []Volume, ended bool) ([]Step, error)
}

// Offer is a volume as it would be recorded, or else why it cannot be fenced.
type Offer struct {
	Volume Volume
	// Refusal completes "The volume cannot be fenced: ".
	Refusal string
}

// Step is where the fence of one volume stands. It has at most one of Write and Blocker.
type Step struct {
	Stage   Stage
	Write   *engine.Write
	Blocker *belay.Blocker
	// Undo takes back what an Untouched fence has prepared, if that fence is withdrawn.
	Undo *engine.Write
}

// Stage is how far a fence has come.
type Stage int

// The stages, in order.
const (
	// Untouched: nothing has been done that the node's guest would notice.
	Untouched Stage = iota
	// Begun: there is no way back on this boot.
	Begun
	// Proven: the backend shows the proof, which must be recorded now.
	Proven
	// Holds: the proof is recorded and still stands, and the workload may move.
	Holds
	// Unfenced: the backend has let the rebooted node in again, which must be recorded now.
	Unfenced
	// Lifted: nothing is left in the backend.
	Lifted
)

// Waiting returns a step that waits for the backend or a person.
func Waiting(stage Stage, object belay.Ref, remedy, format string, args ...any) Step {
	return Step{Stage: stage, Blocker: &belay.Blocker{Reason: ReasonPending, Object: object, Message: fmt.Sprintf(format, args...), Remedy: remedy}}
}

// ID returns a Volume.ID, which is valid as a name.
func ID(node string, parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\n")))
	return kube.Shorten(fmt.Sprintf("%s-belay-fence-%x", node, sum[:10]))
}
