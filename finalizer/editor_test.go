package finalizer_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
)

const mine, theirs = "example.com/mine", "example.com/theirs"

func guardThat(blockers []belay.Blocker, err error) finalizer.Guard {
	return finalizer.Guard{Why: "the test says so", Check: func(context.Context, *unstructured.Unstructured) ([]belay.Blocker, error) {
		return blockers, err
	}}
}

var (
	passes = guardThat(nil, nil)
	blocks = guardThat([]belay.Blocker{{Reason: belay.ReasonPodRunning}}, nil)
	fails  = guardThat(nil, errors.New("unreadable"))
)

func TestOverrideNeedsEveryCondition(t *testing.T) {
	for name, c := range map[string]struct {
		unlisted, noEvents, dryRun bool
		deleted                    time.Duration
		guard                      finalizer.Guard
		reason                     belay.Reason
		removed, failed            bool
	}{
		"all hold":                   {deleted: 61 * time.Second, guard: passes, removed: true},
		"not allowed":                {unlisted: true, deleted: anHour, guard: passes, reason: finalizer.ReasonFinalizerNotAllowed},
		"not allowed, still guarded": {unlisted: true, deleted: anHour, guard: blocks, reason: belay.ReasonPodRunning},
		"not deleted":                {guard: passes, reason: finalizer.ReasonNotDeleting},
		"grace may not have passed":  {deleted: time.Minute, guard: passes, reason: finalizer.ReasonGracePeriod},
		"a pod's deletion to come":   {deleted: -anHour, guard: passes, reason: finalizer.ReasonGracePeriod},
		"guard blocks":               {deleted: anHour, guard: blocks, reason: belay.ReasonPodRunning},
		"guard cannot tell":          {deleted: anHour, guard: fails, failed: true},
		"no guard":                   {deleted: anHour, failed: true},
		"no right to write Events":   {noEvents: true, deleted: anHour, guard: passes, reason: belay.ReasonForbidden},
		"dry run":                    {dryRun: true, deleted: anHour, guard: passes},
	} {
		t.Run(name, func(t *testing.T) {
			client := newCluster()
			obj := client.add(claims, "data", c.deleted, "example.com/other", theirs)
			opts := finalizer.Options{Allow: []string{theirs}, DryRun: c.dryRun}
			if c.unlisted {
				opts.Allow = nil
			}
			if c.noEvents {
				client.PrependReactor("create", "events", func(action k8stesting.Action) (bool, runtime.Object, error) {
					return true, nil, apierrors.NewForbidden(action.GetResource().GroupResource(), "", errors.New("no"))
				})
			}
			progress, err := must(finalizer.NewEditor(belay.Host{Client: client}, opts)).Override(context.Background(), obj, theirs, c.guard)

			var reason belay.Reason
			if len(progress.Blockers) > 0 {
				reason = progress.Blockers[0].Reason
			}
			if (err != nil) != c.failed || reason != c.reason || progress.Done != c.removed || (len(progress.Actions) == 1) != (c.removed || c.dryRun) {
				t.Errorf("got %+v, %v", progress, err)
			}
			if err == nil && !progress.Done && progress.RequeueAfter <= 0 {
				t.Error("it waits, but does not ask to be called again")
			}
			left := client.finalizers(obj)
			if left[0] != "example.com/other" || slices.Contains(left, theirs) == c.removed || (len(client.events) == 1) != c.removed {
				t.Errorf("finalizers %v, %d Events", left, len(client.events))
			}
		})
	}
}

func TestAnObjectWithAnotherUIDCountsAsGone(t *testing.T) {
	const name = "example.com/cleanup"
	client := newCluster()
	obj := client.add(vmis, "vm1", notEver, name)
	obj.UID = "an-earlier-one"
	editor := must(finalizer.NewEditor(belay.Host{Client: client}, finalizer.Options{Own: []string{name}}))
	if progress := must(editor.Remove(context.Background(), obj, name)); !progress.Done || len(client.finalizers(obj)) != 1 {
		t.Errorf("got %+v, and the successor's finalizers %q", progress, client.finalizers(obj))
	}
}

func TestALongReasonStillFitsAnEvent(t *testing.T) {
	client, guard := newCluster(), passes
	guard.Why = strings.Repeat("€", 2000)
	editor := must(finalizer.NewEditor(belay.Host{Client: client}, finalizer.Options{Allow: []string{theirs}}))
	must(editor.Override(context.Background(), client.add(claims, "data", anHour, theirs), theirs, guard))
	if message := client.events[0].Object["message"].(string); len(message) > 1024 || !utf8.ValidString(message) || !strings.Contains(message, theirs) {
		t.Errorf("message of %d bytes: %q", len(message), message)
	}
}

func TestBadInputIsNamed(t *testing.T) {
	ctx, client := context.Background(), newCluster()
	host := belay.Host{Client: client}
	editor := must(finalizer.NewEditor(host, finalizer.Options{Own: []string{mine}, Allow: []string{theirs}}))
	obj, going := client.add(claims, "data", notEver, theirs), client.add(claims, "going", anHour, theirs)
	noUID := obj
	noUID.UID = ""
	errOf := func(_ any, err error) error { return err }
	for want, err := range map[string]error{
		"Client is nil":           errOf(finalizer.NewEditor(belay.Host{}, finalizer.Options{})),
		"negative":                errOf(finalizer.NewEditor(host, finalizer.Options{Grace: -1})),
		`"*" is not`:              errOf(finalizer.NewEditor(host, finalizer.Options{Allow: []string{"*"}})),
		"both Own and Allow":      errOf(finalizer.NewEditor(host, finalizer.Options{Own: []string{mine}, Allow: []string{mine}})),
		"use Override":            errOf(editor.Remove(ctx, obj, theirs)),
		"has no UID":              errOf(editor.Add(ctx, noUID, mine)),
		"no resource and version": errOf(editor.Add(ctx, finalizer.Object{Name: "data"}, mine)),
		"not a finalizer's name":  errOf(editor.Add(ctx, obj, finalizer.Hold(""))),
		"takes no new finalizer":  errOf(editor.Add(ctx, going, mine)),
		"no resource was given":   errOf(editor.ReleaseHolds(ctx, "")),
		"not built by":            errOf(editor.Step(ctx, nil)),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	if slices.ContainsFunc(client.Actions(), func(a k8stesting.Action) bool { return a.GetVerb() != "get" }) {
		t.Errorf("bad input led to a write: %v", client.Actions())
	}
}

// Objects that an earlier release held must stay recognised.
func TestTheStoredFormOfAHold(t *testing.T) {
	const v1, later = "hold.cancellation.harvesterhci.io/v1.backup.7", "hold.cancellation.harvesterhci.io/v2.x"
	if got := finalizer.Hold("backup.7"); got != v1 {
		t.Errorf("Hold = %q", got)
	}
	client := newCluster()
	obj := client.add(claims, "data", anHour, v1, theirs, later)
	progress := must(must(finalizer.NewEditor(belay.Host{Client: client}, finalizer.Options{})).ReleaseHolds(context.Background(), "", claims, vmis))
	if left := client.finalizers(obj); !progress.Done || !slices.Equal(left, []string{theirs}) {
		t.Errorf("after %+v: %q", progress, left)
	}
}
