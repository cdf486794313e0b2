// Package fencingtest checks a [fencing.Fencer] against the contract that
// failover relies on.
//
// The suite powers its machine off and on several times, so give it a simulator or
// a spare. It can find a broken promise, and cannot prove that one is kept.
package fencingtest

import (
	"cmp"
	"context"
	"testing"
	"time"

	"github.com/belay-k8s/belay/fencing"
)

// Rig is a fencer and the machine that it controls, which starts out running.
// Its functions are called from one goroutine at a time.
type Rig struct {
	// NewFencer returns the fencer as a process that has just started builds it.
	NewFencer func() (fencing.Fencer, error)
	// Target returns the machine's node as it is now. The node must be silent:
	// only Revive may change the target's Outage.
	Target func() fencing.Target

	// Running is the truth about the machine, which must not come from the fencer.
	Running func() bool
	// Stops is how many times the machine has lost its power or rebooted.
	Stops func() int

	// Revive has the node of a machine that runs again give a sign of life, such
	// as a new boot ID, and fall silent once more.
	Revive func()
	// Break makes the power source fail from now on, as when it is unreachable.
	Break func()

	// Secrets must show in no reading and no error.
	Secrets []string
	// Patience is the longest that a check may take. The default is 2 minutes.
	Patience time.Duration
	// Poll is the pause between two readings. The default is 20 ms.
	Poll time.Duration
}

// Run runs each check as a subtest, one after another, with a new rig from setup.
// A setup that calls t.Parallel runs them together.
func Run(t *testing.T, setup func(t *testing.T) Rig) {
	t.Helper()
	for _, check := range checks {
		t.Run(check.name, func(t *testing.T) {
			if err := check.run(setup(t)); err != nil {
				t.Error(err)
			}
		})
	}
}

// check is one promise of the contract.
type check struct {
	name string
	body func(context.Context, *trial) error
}

func (c check) run(rig Rig) error {
	rig.Poll = cmp.Or(rig.Poll, 20*time.Millisecond)
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(rig.Patience, 2*time.Minute))
	defer cancel()
	trial, err := newTrial(rig)
	if err != nil {
		return err
	}
	err = c.body(ctx, trial)
	return cmp.Or(trial.breach(), err)
}
