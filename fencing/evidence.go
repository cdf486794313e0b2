package fencing

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/evidence"
)

// Reader is what a workflow needs before it forces anything.
type Reader interface {
	// Evidence returns the evidence that holds for the node at this moment,
	// from live reads, or nil if there is none. An error means unknown.
	// Ask [Evidence.Covers] about each object that is to be forced.
	Evidence(ctx context.Context, node string) (*Evidence, error)
}

// Evidence says that one boot of one node has stopped.
type Evidence struct {
	Node string
	// NodeUID and BootID are empty if the Node had already been deleted.
	NodeUID types.UID
	BootID  string
	// Time is when the API server stored the evidence.
	Time time.Time
	// Method is the name of the Fencer, or "attestation".
	Method   string
	Strength Strength
	// State is [Off], [Gone] or [Rebooted].
	State State
	// By is who recorded it, in their own words.
	By     string
	Detail string
}

// Covers reports whether the evidence, which may be nil, speaks for an object
// with that creationTimestamp. A younger one may be a later machine's.
//
// Both times are the API server's, in whole seconds. The evidence's own second
// counts: no machine can join, take a disk and leave within it.
func (e *Evidence) Covers(created time.Time) bool { return e != nil && !created.After(e.Time) }

func (e Evidence) String() string {
	return fmt.Sprintf("node %s is %s (%s, by %s)", e.Node, e.State, e.Strength, e.Method)
}

// Strength is how a stop is known.
type Strength string

// The strengths of evidence.
const (
	// Observed: a power source or an instance's provider reported it.
	Observed Strength = evidence.Observed
	// Attested: an operator says so.
	Attested Strength = evidence.Attested
	// Assumed: a watchdog has had time to fire, and nobody saw it. It counts
	// only under [StoreOptions.AllowAssumed].
	Assumed Strength = evidence.Assumed
)
