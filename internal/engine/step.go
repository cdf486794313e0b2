// Package engine is all that the workflows do alike: it queues their keys, gives a step
// its source of reads, confirms and makes its writes, and turns errors into blockers.
package engine

import (
	"context"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/view"
)

type readerKey struct{}

// Step takes one step, whose result keeps the contract of belay.Progress.
//
// It looks at the view or the host's caches first, if there are any, which costs no
// request. If that ends in anything but waiting, the step is taken again on live reads:
// it came to a write that needs them (kube.NeedLive), failed, or found nothing to do in
// a cache that will not wake it.
func Step(ctx context.Context, client *kube.Client, step func(context.Context) (belay.Progress, error)) (belay.Progress, error) {
	reader, running := ctx.Value(readerKey{}).(*view.Reader)
	if running {
		ctx = context.WithValue(ctx, readerKey{}, nil)
	} else if len(client.Caches) > 0 {
		reader = view.Lent(client)
	}
	var made []belay.Action
	if reader != nil {
		cached, end := kube.Cached(ctx, reader)
		progress, err := step(cached)
		stands := err == nil && cached.Err() == nil && (!progress.Done || running && !reader.Borrowed())
		if end(); stands {
			return Result(progress, nil)
		}
		made = progress.Actions
	}
	progress, err := step(ctx)
	// A dry run finds the same writes twice.
	made = slices.DeleteFunc(made, func(action belay.Action) bool { return slices.Contains(progress.Actions, action) })
	progress.Actions = append(made, progress.Actions...)
	if blocker, slow := TimedOut(err); slow && ctx.Err() == nil {
		progress.Done, progress.Blockers, err = false, append(progress.Blockers, blocker), nil
	}
	return Result(progress, err)
}

// Peek returns a context that reads the view or the host's caches, if there are any,
// for a read that only says where to look.
func Peek(ctx context.Context, client *kube.Client) context.Context {
	reader, running := ctx.Value(readerKey{}).(*view.Reader)
	switch {
	case kube.IsCached(ctx):
		return ctx
	case !running:
		reader = view.Lent(client)
	}
	return kube.WithSource(ctx, reader)
}
