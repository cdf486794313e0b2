package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// Write is one change to the cluster, with what licenses it.
type Write struct {
	belay.Action
	// Target is the object that is written, or whose Events tell of a refusal. Do needs it.
	Target *unstructured.Unstructured
	// Confirm is required. It reads again all that could make the write harmful, and
	// that the write's own preconditions do not cover. It returns what stands in the
	// way, or kube.ErrChanged to have the step taken again.
	Confirm func(context.Context) ([]belay.Blocker, error)
	// Reading is how long the step's observation took, if Confirm repeats all of it. That
	// lengthens the time limit, so it is not for a write that rests on evidence.
	Reading time.Duration
	// Do makes the write, within the time limit that began with Confirm.
	Do func(context.Context) error
	// Delegate, instead of Do, leaves it to a primitive that has a Writer of its own.
	Delegate func(context.Context) (belay.Progress, error)
}

// ByPreconditions is the Confirm of a write that rests on nothing but the object
// written, whose UID and resourceVersion it carries, or that destroys nothing.
func ByPreconditions(context.Context) ([]belay.Blocker, error) { return nil, nil }

// ErrUndone means that a write succeeded, but its result lacks the change.
var ErrUndone = errors.New("an admission webhook undid the change")

// The pause after a refused write doubles, up to four times the first. An outage may
// end at any moment; a denial waits for a person.
const (
	outagePause = time.Second
	denialPause = 15 * time.Second
)

func firstPause(blocker belay.Blocker) time.Duration {
	if blocker.Reason == belay.ReasonWebhookUnavailable {
		return outagePause
	}
	return denialPause
}

// Writer makes writes. However often a step is called, one that RBAC, a webhook or an
// admission policy refused is reported once, and repeated only after a pause.
type Writer struct {
	client *kube.Client
	dryRun bool

	mu      sync.Mutex
	refused map[writeKey]refusal
}

type writeKey struct {
	uid    types.UID
	action belay.Action
}

type refusal struct {
	blocker belay.Blocker
	pause   time.Duration
	until   time.Time
}

// NewWriter returns a Writer, which in a dry run returns each action confirmed and unmade.
func NewWriter(client *kube.Client, dryRun bool) *Writer {
	return &Writer{client: client, dryRun: dryRun, refused: map[writeKey]refusal{}}
}

// Write is done if the write was made. A lost race is an error for which kube.IsStale holds.
func (w *Writer) Write(ctx context.Context, write Write) (belay.Progress, error) {
	if write.Confirm == nil {
		return belay.Progress{}, fmt.Errorf("refusing to %s: nothing confirms it", write.Action)
	}
	key := writeKey{action: write.Action}
	if write.Target != nil {
		key.uid = write.Target.GetUID()
	}
	w.mu.Lock()
	last := w.refused[key]
	w.mu.Unlock()
	if left := last.until.Sub(w.client.Clock.Now()); left > 0 {
		return belay.Progress{RequeueAfter: left, Blockers: []belay.Blocker{last.blocker}}, nil
	}

	ctx, cancel := kube.FreshAfter(ctx, write.Reading)
	defer cancel()
	if blockers, err := write.Confirm(ctx); len(blockers) > 0 || err != nil {
		return belay.Progress{RequeueAfter: defaultPause, Blockers: blockers}, err
	}
	if err := kube.NeedLive(ctx); err != nil {
		return belay.Progress{}, err
	}
	if w.dryRun {
		return belay.Progress{RequeueAfter: defaultPause, Actions: []belay.Action{write.Action}}, nil
	}
	if write.Delegate != nil {
		return write.Delegate(ctx)
	}
	if err := write.Do(ctx); err != nil {
		return w.refuse(ctx, key, write, last, err)
	}
	w.client.Logger(ctx).Info("Acted", "action", write.String())
	return belay.Progress{Done: true, Actions: []belay.Action{write.Action}}, nil
}

// InOrder makes the writes until one is not made, since the later ones count on it.
func (w *Writer) InOrder(ctx context.Context, writes []Write) (sum belay.Progress, err error) {
	for _, write := range writes {
		result, err := w.Write(ctx, write)
		sum.Actions, sum.Blockers = append(sum.Actions, result.Actions...), result.Blockers
		if err != nil || !result.Done && !w.dryRun {
			return sum, err
		}
	}
	return sum, nil
}

func (w *Writer) refuse(ctx context.Context, key writeKey, write Write, last refusal, err error) (belay.Progress, error) {
	blocker, lasting := kube.BlockerFor(err)
	if errors.Is(err, ErrUndone) {
		lasting, blocker = true, belay.Blocker{
			Reason:  belay.ReasonWebhookDenied,
			Object:  write.Object,
			Message: fmt.Sprintf("Cannot %s %s: %v.", write.Verb, write.Detail, err),
			Remedy:  "Find the mutating webhook that covers the object, and clear what it objects to.",
		}
	}
	if !lasting {
		return belay.Progress{}, err
	}
	now, pause := w.client.Clock.Now(), min(max(2*last.pause, firstPause(blocker)), 4*firstPause(blocker))
	w.mu.Lock()
	// Nobody has come back to these.
	maps.DeleteFunc(w.refused, func(_ writeKey, old refusal) bool { return now.Sub(old.until) > 10*time.Minute })
	w.refused[key] = refusal{blocker: blocker, pause: pause, until: now.Add(pause)}
	w.mu.Unlock()
	if blocker.Reason != last.blocker.Reason {
		w.client.Logger(ctx).Info("Write refused", "action", write.String(), "blocker", blocker.String())
		w.client.Event(write.Target, corev1.EventTypeWarning, string(blocker.Reason), blocker.Message)
	}
	return belay.Progress{RequeueAfter: pause, Blockers: []belay.Blocker{blocker}}, nil
}
