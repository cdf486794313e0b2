package main

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/belay-k8s/belay"
)

// A follower steps at least this often, since it has no watch to wake it.
const (
	longestPause = time.Second
	shortPause   = 200 * time.Millisecond
)

// follower takes a workflow's steps, and tells of each action and blocker as it
// first appears.
type follower struct {
	*printer
	dryRun  bool
	timeout time.Duration

	// Progress has all actions so far, and the rest of the latest step's result.
	belay.Progress
	told []belay.Blocker
}

func (f *follower) bind(flags *pflag.FlagSet) {
	flags.BoolVar(&f.dryRun, "dry-run", false, "Print the next writes, and make none")
	flags.DurationVar(&f.timeout, "timeout", 5*time.Minute, "How long to wait; 0 is for ever")
}

func (f *follower) check() error {
	if f.timeout < 0 {
		return fail(exitUsage, "--timeout must not be negative")
	}
	return nil
}

func (f *follower) note(progress belay.Progress) {
	for _, action := range progress.Actions {
		if slices.Contains(f.Actions, action) {
			continue
		}
		f.Actions = append(f.Actions, action)
		if f.dryRun {
			f.say("would %s", action)
		} else {
			f.say("%s", action)
		}
	}
	f.Done, f.Blockers = progress.Done, notIn(nil, progress.Blockers)
}

// follow steps until done. If the timeout or an interrupt comes first, the error's
// code is exitBlocked. A step that fails is tried again, as a controller would.
func (f *follower) follow(ctx context.Context, step func(context.Context) (belay.Progress, error)) error {
	if f.timeout > 0 {
		var stop context.CancelFunc
		ctx, stop = context.WithTimeoutCause(ctx, f.timeout, errors.New("the timeout of "+f.timeout.String()+" passed"))
		defer stop()
	}
	for {
		progress, err := step(ctx)
		if err != nil {
			// A step that was cut short has not seen all that blocks it.
			progress.Done, progress.Blockers = false, slices.Concat(progress.Blockers, f.Blockers)
		}
		f.note(progress)
		if progress.Done {
			return nil
		}
		if ctx.Err() == nil {
			f.warn(err)
		}
		for _, blocker := range notIn(f.told, f.Blockers) {
			f.told = append(f.told, blocker)
			f.say("waiting: %s", blocker)
		}
		select {
		case <-ctx.Done():
			return fail(exitBlocked, "%w. What was done stands: run the command again to carry on", context.Cause(ctx))
		case <-time.After(min(cmp.Or(progress.RequeueAfter, longestPause), longestPause)):
		}
	}
}

// progressView is the part of a result that every acting command has.
type progressView struct {
	DryRun   bool            `json:"dryRun,omitempty"`
	Actions  []belay.Action  `json:"actions,omitempty"`
	Blockers []belay.Blocker `json:"blockers,omitempty"`
}

func (f *follower) view() progressView {
	return progressView{DryRun: f.dryRun, Actions: f.Actions, Blockers: f.Blockers}
}
