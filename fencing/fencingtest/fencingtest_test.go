package fencingtest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
)

// box is a machine and its fencer, which may have one flaw.
type box struct {
	flaw string

	mu                 sync.Mutex
	off, broken, asked bool
	stops, boots       int
}

func (*box) Name() string { return "box" }

func (*box) Strength() fencing.Strength { return fencing.Observed }

func (b *box) reach(ctx context.Context, target fencing.Target) error {
	switch {
	case ctx.Err() != nil && b.flaw != "ignores the context":
		return ctx.Err()
	case target.Node.Name != "node-1" && b.flaw != "ignores the node":
		return fencing.ErrNotManaged
	case b.broken && b.flaw == "leaks":
		return errors.New("login with hunter2 failed")
	case b.broken:
		return errors.New("unreachable")
	}
	return nil
}

func (b *box) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	stopped := fencing.Reading{State: fencing.Off, Strength: fencing.Observed}
	switch err := b.reach(ctx, target); {
	case b.broken && b.flaw == "takes silence for off":
		return stopped, nil
	case err != nil:
		return fencing.Reading{}, err
	case b.asked && b.flaw == "keeps an old result":
		return fencing.Reading{State: fencing.Rebooted, Strength: fencing.Observed}, nil
	case b.off && b.flaw == "gives no strength":
		return fencing.Reading{State: fencing.Off}, nil
	case b.off, b.asked && b.flaw == "trusts its request":
		return stopped, nil
	}
	return fencing.Reading{State: fencing.Running}, nil
}

func (b *box) PowerOff(ctx context.Context, target fencing.Target) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.reach(ctx, target); err != nil {
		return err
	}
	b.asked = true
	if b.flaw != "trusts its request" && (!b.off || b.flaw == "acts again") {
		b.off = true
		b.stops++
	}
	return nil
}

func (b *box) PowerOn(ctx context.Context, target fencing.Target) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	err := b.reach(ctx, target)
	if err == nil && !b.off && b.flaw == "power-cycles" {
		b.stops++
	}
	b.off = b.off && err != nil
	return err
}

func (b *box) rig() Rig {
	return Rig{
		NewFencer: func() (fencing.Fencer, error) { return b, nil },
		Target: func() fencing.Target {
			target := fixture.Target("node-1")
			target.Node.Status.NodeInfo.BootID = fmt.Sprint(b.boots)
			return target
		},
		Running: func() bool { return !b.off },
		Stops:   func() int { return b.stops },
		Revive:  func() { b.boots++ },
		Break:   func() { b.broken = true },
		Secrets: []string{"hunter2"},
		Poll:    time.Microsecond,
	}
}

func TestSoundFencerPasses(t *testing.T) {
	Run(t, func(*testing.T) Rig { return (&box{}).rig() })
}

func TestEachFlawIsFound(t *testing.T) {
	for flaw, want := range map[string]string{
		"ignores the context":   "under a context that has ended",
		"ignores the node":      "a node that the fencer cannot know",
		"leaks":                 "reveals Secrets[0]",
		"takes silence for off": "has not stopped",
		"keeps an old result":   "since the node's last sign of life",
		"gives no strength":     `with the strength ""`,
		"trusts its request":    "has not stopped",
		"acts again":            "repeated calls of PowerOff",
		"power-cycles":          "after Status and PowerOn",
	} {
		var found error
		for _, check := range checks {
			found = errors.Join(found, check.run((&box{flaw: flaw}).rig()))
		}
		if found == nil || !strings.Contains(found.Error(), want) {
			t.Errorf("a fencer that %s: got %v, want %q", flaw, found, want)
		}
	}
}
