// Package pulse is what a second heartbeat tells the evidence store and the failover.
package pulse

import (
	"context"

	corev1 "k8s.io/api/core/v1"
)

// Heartbeat is a sign of life that does not pass through the API server. It can
// only veto: silence is never evidence.
type Heartbeat interface{ source() Func }

// Func answers at once, from what has been seen so far. An error means that the heartbeat
// cannot be read; fencing.ErrNotManaged, that the node has none. Of a Node that was
// deleted, only the name is set.
type Func func(ctx context.Context, node *corev1.Node) (State, error)

func (f Func) source() Func { return f }

// Read asks the heartbeat about the node.
func Read(ctx context.Context, h Heartbeat, node *corev1.Node) (State, error) {
	return h.source()(ctx, node)
}

// State is what a Heartbeat shows.
type State int

// The states of a heartbeat.
const (
	// Unknown: it has not been watched for long enough. Callers wait.
	Unknown State = iota
	// Alive: it changed recently. Nothing of the node is released.
	Alive
	// Silent: it was watched for long enough, and did not change.
	Silent
)

func (p State) String() string {
	switch p {
	case Alive:
		return "Alive"
	case Silent:
		return "Silent"
	default:
		return "Unknown"
	}
}
