package sim

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// Schedule is all that decides a run. Any part of its events is a schedule too.
type Schedule struct {
	Setup  Setup
	Events []Event
}

// Setup is what holds for a whole run.
type Setup struct {
	Release Release
	// Restarts is the run strategy Always.
	Restarts bool
	// Processes is how many controllers there are, from one to three.
	Processes int
	// Variant is the program's to interpret.
	Variant uint8
	// Skew is how far the first process's clock is ahead, and the third's behind.
	Skew time.Duration
	// Ending is what becomes of the nodes that are down when the faults stop.
	Ending Ending
	Mishap Mishap
	Policy Policy
	// Lagging means that the caches can be stale.
	Lagging bool
}

// Release is the KubeVirt that is played.
type Release uint8

// The releases, in order.
const (
	KubeVirt11 Release = iota
	KubeVirt17
	KubeVirt18
	KubeVirt19
	releases
)

// Ending is the fate of a node that is down.
type Ending uint8

// The endings.
const (
	Returns Ending = iota
	StaysDown
	IsFenced
	IsFailedOver
	endings
)

// Event is one thing that happens, if it can. A chooses whom it happens to.
type Event struct {
	Kind    Kind
	A, B, C uint8
}

// Kind is a kind of event.
type Kind uint8

// The kinds of event.
const (
	// Move lets the cluster make C moves.
	Move Kind = iota
	Wait

	// Step is undisturbed. Each of the next five disturbs one.
	Step
	// StepStalling lets C events pass before request B, and StepSlowly one before
	// each of C requests. StepWritingLate lets C pass before each destructive write.
	StepStalling
	StepSlowly
	StepWritingLate
	StepLosingReply
	StepDying

	// Migrate makes a migration, under a used name if one is free.
	Migrate
	Abort
	Annotate
	DeleteMigration
	BackdateToken
	DeleteToken

	PostCopy
	BreakCopy
	CrashGuest
	DeleteVMI
	DeleteTarget
	// EvictHotplugPod fails a migration, and leaves its target running.
	EvictHotplugPod

	PowerOff
	CutOff
	Fence
	FailOver
	Return
	SkewNode

	// Toggle stops a component, or starts it again. Recover starts them all.
	Toggle
	ToggleHandler
	ToggleKubelet
	Recover

	// These are what people do by hand.
	StripMigration
	StripAttachment
	StripToken
	SwapFacts
	kinds

	// TogglePolicy deletes the bar's policy or its binding, or puts it back. See withPolicy.
	TogglePolicy = kinds
	// HandOff lets the cluster move until a target is about to publish its ports.
	HandOff = kinds + 1
	// Sweep has a process look for stray holds on the policy. It stalls as StepStalling does.
	Sweep = kinds + 2
	// Lag stops some of the caches, and has the others catch up. See withLag.
	Lag = kinds + 3
)

var kindNames = [...]string{
	"Move", "Wait", "Step", "StepStalling", "StepSlowly", "StepWritingLate", "StepLosingReply", "StepDying",
	"Migrate", "Abort", "Annotate", "DeleteMigration", "BackdateToken", "DeleteToken",
	"PostCopy", "BreakCopy", "CrashGuest", "DeleteVMI", "DeleteTarget", "EvictHotplugPod",
	"PowerOff", "CutOff", "Fence", "FailOver", "Return", "SkewNode",
	"Toggle", "ToggleHandler", "ToggleKubelet", "Recover", "StripMigration", "StripAttachment", "StripToken", "SwapFacts",
	"TogglePolicy", "HandOff", "Sweep", "Lag",
}

func (e Event) String() string { return fmt.Sprintf("%s(%d,%d,%d)", kindNames[e.Kind], e.A, e.B, e.C) }

// weights are how often each kind comes, in a schedule that has it at all.
var weights = [kinds]int{
	Move: 130, Wait: 10, Step: 12, StepStalling: 8, StepSlowly: 8, StepWritingLate: 8, StepLosingReply: 3, StepDying: 3,
	Migrate: 16, Abort: 5, Annotate: 5, DeleteMigration: 5, BackdateToken: 4, DeleteToken: 2,
	PostCopy: 30, BreakCopy: 10, CrashGuest: 2, DeleteVMI: 2, DeleteTarget: 3, EvictHotplugPod: 5,
	PowerOff: 5, CutOff: 4, Fence: 20, FailOver: 10, Return: 5, SkewNode: 3,
	Toggle: 14, ToggleHandler: 6, ToggleKubelet: 5, Recover: 6,
	StripMigration: 8, StripAttachment: 60, StripToken: 2, SwapFacts: 5,
}

// Generate returns a seed's schedule. Each has only some kinds of fault, so that
// those get far.
func Generate(seed uint64) Schedule {
	r := rand.New(rand.NewPCG(seed, 0))
	s := Schedule{Setup: Setup{
		Release: Release(r.IntN(int(releases))), Restarts: r.IntN(3) > 0, Processes: 1 + r.IntN(6)/2, Variant: uint8(r.Uint32()),
		Skew: time.Duration(r.IntN(21)-10) * time.Minute, Ending: Ending(r.IntN(int(endings))),
	}}
	var deck []Kind
	for kind := range kinds {
		if kind == Move || kind == Step || r.IntN(5) < 2 {
			for range weights[kind] {
				deck = append(deck, kind)
			}
		}
	}
	event := func(kind Kind) Event {
		return Event{Kind: kind, A: uint8(r.Uint32()), B: uint8(1 + r.IntN(24)), C: uint8(1 + r.IntN(8))}
	}
	s.Events = append(s.Events, event(Migrate))
	for range 10 + r.IntN(50) {
		s.Events = append(s.Events, event(deck[r.IntN(len(deck))]))
	}
	s.Setup.Mishap = Mishap(r.IntN(int(mishaps)))
	return s.withPolicy(Policy(r.IntN(int(policies))), r.IntN, event).withLag(r.IntN, event)
}

// Shrink returns a schedule that still breaks the same rule, and from which no event can be dropped.
func Shrink(s Schedule, program Program) Schedule {
	rule := Run(s, program).Rule
	try := func(events []Event) bool {
		fails := Run(Schedule{s.Setup, events}, program).Rule == rule
		if fails {
			s.Events = events
		}
		return fails
	}
	for shrunk := true; shrunk; {
		shrunk = false
		for size := len(s.Events) / 2; size > 0; size /= 2 {
			for i := len(s.Events) - size; i >= 0; i = min(i, len(s.Events)) - size {
				shrunk = try(slices.Concat(s.Events[:i], s.Events[i+size:])) || shrunk
			}
		}
		for i, e := range s.Events {
			if e.Kind > Step && e.Kind <= StepDying {
				plain := slices.Clone(s.Events)
				plain[i].Kind = Step
				shrunk = try(plain) || shrunk
			}
		}
	}
	return s
}

func (s Schedule) String() string { return fmt.Sprintf("%+v %v", s.Setup, s.Events) }
