// Package evidence stores the evidence that nodes have stopped, and is the one place that
// decides whether it holds. Package fencing has the public part. Storing a reading is not
// public, since only a failover knows which sources have earned belief.
package evidence

import "errors"

// DefaultNamespace is where evidence is stored unless a host says otherwise.
const DefaultNamespace = "belay-fencing"

// Label is "true" on every ConfigMap that holds evidence.
const Label = "fencing.harvesterhci.io/evidence"

// The states and strengths that a record can have. Package fencing says what they mean.
const (
	Off      = "Off"
	Gone     = "Gone"
	Rebooted = "Rebooted"

	Observed = "Observed"
	Attested = "Attested"
	Assumed  = "Assumed"
)

// Stopped reports whether a node's workloads have ended in that state.
func Stopped[State ~string](s State) bool { return s == Off || s == Gone || s == Rebooted }

var (
	// ErrUnreadable means that a stored record is malformed, or of a later version.
	// It is left alone until it is revoked.
	ErrUnreadable = errors.New("the stored evidence cannot be read")
	// ErrAlive means that evidence was refused because the node shows life.
	ErrAlive = errors.New("the node shows signs of life")
	// ErrNotManaged means that a source knows nothing of the node.
	ErrNotManaged = errors.New("the fencer does not manage this node")
	// ErrWrongMachine means that a power source belongs to another machine.
	ErrWrongMachine = errors.New("the power source answers for another machine")
)
