package fencingtest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
)

// trial is one check's use of a rig. It holds every answer of the fencer to the
// rules that always apply.
type trial struct {
	Rig
	fencer fencing.Fencer
	// stopsBefore is the count of stops when the node last gave a sign of life.
	stopsBefore int

	mu       sync.Mutex
	breaches []error
}

func newTrial(rig Rig) (*trial, error) {
	if rig.NewFencer == nil || rig.Target == nil || rig.Running == nil || rig.Stops == nil || rig.Revive == nil || rig.Break == nil {
		return nil, errors.New("the rig needs all its functions: NewFencer, Target, Running, Stops, Revive and Break")
	}
	if !rig.Running() {
		return nil, errors.New("the rig's machine must start out running")
	}
	t := &trial{Rig: rig, stopsBefore: rig.Stops()}
	return t, t.restart()
}

func (t *trial) restart() (err error) {
	if t.fencer, err = t.NewFencer(); err != nil {
		return fmt.Errorf("NewFencer: %w", err)
	}
	return nil
}

func (t *trial) stops() int { return t.Stops() - t.stopsBefore }

func (t *trial) fail(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.breaches = append(t.breaches, fmt.Errorf(format, args...))
}

// breach returns the first broken rule.
func (t *trial) breach() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.breaches) == 0 {
		return nil
	}
	return t.breaches[0]
}

func (t *trial) screen(method string, answers ...any) {
	text := fmt.Sprint(answers...)
	for i, secret := range t.Secrets {
		if secret != "" && strings.Contains(text, secret) {
			t.fail("%s reveals Secrets[%d]", method, i)
		}
	}
}

func (t *trial) status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	reading, err := t.fencer.Status(ctx, target)
	t.screen("Status", reading.Detail, err)
	switch stopped := evidence.Stopped(reading.State); {
	case !stopped:
	case err != nil:
		t.fail("Status says %s beside an error", reading.State)
	case t.stops() == 0:
		t.fail("Status says %s, but the machine has not stopped since the node's last sign of life", reading.State)
	case reading.State != fencing.Rebooted && t.Running():
		t.fail("Status says %s, but the machine runs", reading.State)
	case reading.Strength != fencing.Assumed && reading.Strength != t.fencer.Strength():
		t.fail("Status says %s with the strength %q, from a fencer whose best is %q", reading.State, reading.Strength, t.fencer.Strength())
	case target.CheckUUID(reading.SystemUUID) != nil:
		t.fail("Status says %s with another machine's UUID", reading.State)
	}
	return reading, err
}

func (t *trial) powerOff(ctx context.Context, target fencing.Target) error {
	err := t.fencer.PowerOff(ctx, target)
	t.screen("PowerOff", err)
	return err
}

func (t *trial) powerOn(ctx context.Context, target fencing.Target) error {
	err := t.fencer.PowerOn(ctx, target)
	t.screen("PowerOn", err)
	return err
}

// until repeats try, which returns why it has not succeeded.
func (t *trial) until(ctx context.Context, goal string, try func() error) error {
	for {
		err := try()
		if err == nil || t.breach() != nil {
			return err
		}
		if !t.pause(ctx) {
			return fmt.Errorf("gave up waiting until %s: %w", goal, err)
		}
	}
}

// observations is how often a check looks for what must not happen.
const observations = 3

// watch calls try and reads the status, several times over.
func (t *trial) watch(ctx context.Context, target fencing.Target, try func()) {
	for range observations {
		try()
		t.pause(ctx)
		_, _ = t.status(ctx, target) // it notes a reading that is wrong
	}
}

func (t *trial) pause(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(t.Poll):
		return true
	}
}

// fence does as failover does: it asks, except during a stop, until the status
// says that the machine has stopped.
func (t *trial) fence(ctx context.Context) error {
	target := t.Target()
	return t.until(ctx, "Status says that the machine has stopped", func() error {
		reading, err := t.status(ctx, target)
		if evidence.Stopped(reading.State) {
			return nil
		}
		if reading.State != fencing.Stopping {
			err = errors.Join(err, t.powerOff(ctx, target))
		}
		return errors.Join(fmt.Errorf("it is %s: %s", reading.State, reading.Detail), err)
	})
}

// revive undoes fence, and starts another outage.
func (t *trial) revive(ctx context.Context) error {
	before := t.Target()
	if err := t.until(ctx, "PowerOn succeeds", func() error { return t.powerOn(ctx, before) }); err != nil {
		return err
	}
	err := t.until(ctx, "the machine runs", func() error {
		if t.Running() {
			return nil
		}
		return errors.Join(errors.New("it is off"), t.powerOn(ctx, before))
	})
	if err != nil {
		return err
	}
	t.Revive()
	if t.Target().Outage() == before.Outage() {
		return errors.New("the rig's Revive left the target as it was")
	}
	t.stopsBefore = t.Stops()
	return nil
}

func (t *trial) wantStops(want int, after string) error {
	if got := t.stops(); got != want {
		return fmt.Errorf("after %s the machine has stopped %d times, want %d", after, got, want)
	}
	return nil
}
