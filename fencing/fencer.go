package fencing

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/fencing/internal/smbios"
	"github.com/belay-k8s/belay/internal/evidence"
)

// Fencer reads and switches the power of nodes. It applies no guard of its own.
//
// Its methods are safe for concurrent use and return soon after their context
// ends. They keep no state that a restart would lose, and their errors and
// readings hold no secret.
type Fencer interface {
	// Name is a short constant, such as "redfish": the method of its evidence.
	Name() string

	// Strength is the best that its readings can have. A fencer whose evidence
	// would not be accepted is never asked to power off.
	Strength() Strength

	// Status reads the machine's state, and changes nothing. A state that has
	// stopped must cover every power feed, and be later than the target's last
	// sign of life. An error means unknown.
	//
	// It is also called every few minutes while the node is healthy: a stop
	// counts only from a source that read [Running] or [Powered] during the same
	// boot. Another fencer's stop waits for its answer, so give up soon on a
	// source that cannot be reached.
	Status(ctx context.Context, target Target) (Reading, error)

	// PowerOff asks for the machine to be stopped at once. It may return before
	// that has happened, and is repeated until Status says so: success is not
	// evidence, and asking again must start nothing new.
	PowerOff(ctx context.Context, target Target) error

	// PowerOn undoes PowerOff: it starts the machine, or withdraws the request
	// that this fencer made. It does nothing to a machine that runs, and may
	// return before the machine has started.
	PowerOn(ctx context.Context, target Target) error
}

// ErrNotManaged is wrapped by a Fencer that has no power source for the node. An
// escalation passes over it at once.
var ErrNotManaged = evidence.ErrNotManaged

// Target is a node as it was just before a Fencer was called.
type Target struct {
	// Node is never nil, and must not be modified.
	Node *corev1.Node
	// Renewed is the renewTime of the node's Lease, by the node's own clock. It
	// is zero if there is none.
	Renewed time.Time
	// LateAfter is how long that Lease may go unchanged, and Late means that the Store
	// knows it to be late.
	LateAfter time.Duration
	Late      bool
}

// Outage identifies the node's present silence: any sign of life changes it. A
// Fencer that works through objects in the cluster stamps its requests with it,
// so that the result of an earlier one is never taken for a reading. It is a
// valid label value.
func (t Target) Outage() string { return evidence.Outage(t.Node, t.Renewed) }

// CheckUUID returns an error, for the Fencer to wrap, if a power source's system UUID is not
// the Node's. Where either has none, or a board's placeholder, the match rests on
// the operator's configuration. Firmware disagrees on the byte order of the first
// three fields, so both orders match.
func (t Target) CheckUUID(uuid string) error {
	own := t.Node.Status.NodeInfo.SystemUUID
	if !smbios.Known(own) || !smbios.Known(uuid) || smbios.Same(own, uuid) {
		return nil
	}
	return fmt.Errorf("%w: its UUID is %q, and that of node %s is %q", evidence.ErrWrongMachine, uuid, t.Node.Name, own)
}

// Reading is what a Fencer saw.
type Reading struct {
	State State
	// Strength is [Observed] or [Assumed] for a state that has stopped. Without
	// one, the reading is no evidence.
	Strength Strength
	// SystemUUID is the machine's, if the source knows it. It is checked with
	// [Target.CheckUUID].
	SystemUUID string
	// Device identifies what was read, such as an address and an outlet, and is the
	// same in every state. Having read on counts for that device alone, so a
	// configuration that has changed must do so again. Only its hash is stored.
	Device string
	// Partial means that the machine has power, and yet one of its feeds reads off.
	// That feed may be the wrong one, so the source has not read on.
	Partial bool
	// Delegated marks every reading of a fencer that cannot read the power, and
	// reports the work of an operator that releases the node's pods by itself. It
	// need not have read on, and nor need one whose strength is [Assumed].
	Delegated bool
	// Detail is a phrase for people, such as "PowerState is PoweringOff".
	Detail string
}

// State is a machine's power state. The zero value is [Unknown].
type State string

// The states of a machine.
const (
	// Unknown: the source cannot tell, or has not been asked to act.
	Unknown State = ""
	// Running: the machine has power.
	Running State = "Running"
	// Powered: the source says on, and yet the machine may be off, as behind a live
	// outlet or after a reading that is minutes old. It contradicts no other source.
	Powered State = "Powered"
	// Stopping: a power-off is under way, and the machine may still write.
	Stopping State = "Stopping"
	// Off: the machine has no power.
	Off State = evidence.Off
	// Gone: the instance no longer exists, and cannot come back.
	Gone State = evidence.Gone
	// Rebooted: the boot that the Node last reported has ended. The machine may
	// be up again, but runs no pod until its kubelet gives a sign of life.
	Rebooted State = evidence.Rebooted
)

func (s State) String() string {
	if s == Unknown {
		return "Unknown"
	}
	return string(s)
}
