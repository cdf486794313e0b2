package fencingtest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
)

var checks = []check{
	{"LeavesARunningMachineAlone", leavesRunningAlone},
	{"StopsOnceAndSaysSo", stopsOnce},
	{"ForgetsAnEarlierOutage", forgetsEarlierOutage},
	{"BrokenSourceIsNoEvidence", brokenSource},
}

// leavesRunningAlone covers all that must switch nothing.
func leavesRunningAlone(ctx context.Context, t *trial) error {
	if t.fencer.Name() == "" {
		return errors.New("the fencer has no name")
	}
	if s := t.fencer.Strength(); s != fencing.Observed && s != fencing.Assumed {
		return fmt.Errorf("the fencer's strength is %q, want Observed or Assumed", s)
	}
	target := t.Target()
	if _, err := t.status(ctx, target); err != nil {
		return fmt.Errorf("Status of a running machine: %w", err)
	}
	if err := t.powerOn(ctx, target); err != nil {
		return fmt.Errorf("PowerOn of a running machine: %w", err)
	}
	t.watch(ctx, target, func() {})
	if err := t.wantStops(0, "Status and PowerOn"); err != nil {
		return err
	}

	ended, cancel := context.WithCancel(ctx)
	cancel()
	if t.powerOff(ended, target) == nil {
		return errors.New("PowerOff succeeds under a context that has ended")
	}
	t.watch(ctx, target, func() {})
	if err := t.wantStops(0, "a PowerOff under a context that had ended"); err != nil {
		return err
	}

	stranger := fencing.Target{Node: &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "fencingtest-stranger", UID: "fencingtest-stranger"}}}
	if t.powerOff(ctx, stranger) == nil {
		return errors.New("PowerOff succeeds for a node that the fencer cannot know")
	}
	t.watch(ctx, stranger, func() {})
	return t.wantStops(0, "a PowerOff for another node")
}

// stopsOnce asks from several goroutines, then again, and then after a restart.
func stopsOnce(ctx context.Context, t *trial) error {
	target := t.Target()
	var racing sync.WaitGroup
	for range 2 {
		racing.Add(1)
		go func() {
			defer racing.Done()
			_ = t.powerOff(ctx, target) // one may lose the race
		}()
	}
	racing.Wait()
	if err := cmp.Or(t.fence(ctx), t.restart()); err != nil {
		return err
	}
	if reading, err := t.status(ctx, target); !evidence.Stopped(reading.State) {
		return errors.Join(fmt.Errorf("after a restart, Status of the stopped machine is %s", reading.State), err)
	}
	var again error
	t.watch(ctx, target, func() { again = cmp.Or(again, t.powerOff(ctx, target)) })
	if again != nil {
		return fmt.Errorf("PowerOff of a machine that has stopped: %w", again)
	}
	return t.wantStops(1, "repeated calls of PowerOff")
}

func forgetsEarlierOutage(ctx context.Context, t *trial) error {
	if err := t.fence(ctx); err != nil {
		return err
	}
	if err := t.revive(ctx); err != nil {
		return err
	}
	t.watch(ctx, t.Target(), func() {})
	if err := t.fence(ctx); err != nil {
		return fmt.Errorf("in a second outage: %w", err)
	}
	return t.wantStops(1, "a second outage")
}

func brokenSource(ctx context.Context, t *trial) error {
	t.Break()
	target := t.Target()
	t.watch(ctx, target, func() { _ = t.powerOff(ctx, target) }) // it may fail now, later or silently
	_ = t.powerOn(ctx, target)                                   // only for what its error reveals
	if t.stops() != 0 {
		return errors.New("the rig's Break left the power source working")
	}
	return nil
}
