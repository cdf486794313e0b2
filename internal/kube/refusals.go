package kube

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
)

// The pause after a refused write doubles up to maxRefusalPause. An outage may
// end at any moment; a denial waits for a person.
const (
	outagePause     = time.Second
	denialPause     = 15 * time.Second
	maxRefusalPause = time.Minute
)

// ErrUndone means that a write succeeded, but its result lacks the change.
var ErrUndone = errors.New("an admission webhook undid the change")

// Refusals remembers writes that RBAC or a webhook refused. However often a step
// is called, such a write is reported once and repeated only after a pause.
type Refusals struct {
	client *Client
	mu     sync.Mutex
	known  map[refusedWrite]refusal
}

type refusedWrite struct {
	uid    types.UID
	action belay.Action
}

type refusal struct {
	blocker belay.Blocker
	pause   time.Duration
	until   time.Time
}

// NewRefusals returns an empty memory.
func NewRefusals(client *Client) *Refusals {
	return &Refusals{client: client, known: map[refusedWrite]refusal{}}
}

// Try makes the write that the action describes, unless it was refused just now.
// The result is done, with the action, or carries the refusal as a blocker.
func (r *Refusals) Try(ctx context.Context, obj *unstructured.Unstructured, action belay.Action, write func() error) (belay.Progress, error) {
	key := refusedWrite{uid: obj.GetUID(), action: action}
	r.mu.Lock()
	last := r.known[key]
	r.mu.Unlock()
	if left := last.until.Sub(r.client.Clock.Now()); left > 0 {
		return belay.Progress{RequeueAfter: left, Blockers: []belay.Blocker{last.blocker}}, nil
	}

	err := write()
	if err == nil {
		r.client.Logger(ctx).Info("Acted", "action", action.String())
		return belay.Progress{Done: true, Actions: []belay.Action{action}}, nil
	}
	blocker, refused := BlockerFor(err)
	if errors.Is(err, ErrUndone) {
		refused, blocker = true, belay.Blocker{
			Reason:  belay.ReasonWebhookDenied,
			Object:  action.Object,
			Message: fmt.Sprintf("Cannot %s %s: %v.", action.Verb, action.Detail, err),
			Remedy:  "Find the mutating webhook that covers the object, and clear what it objects to.",
		}
	}
	if !refused {
		return belay.Progress{}, err
	}
	pause := min(max(2*last.pause, firstPause(blocker)), maxRefusalPause)
	r.remember(key, refusal{blocker: blocker, pause: pause, until: r.client.Clock.Now().Add(pause)})
	if blocker.Reason != last.blocker.Reason {
		r.client.Logger(ctx).Info("Write refused", "action", action.String(), "blocker", blocker.String())
		if r.client.Events != nil {
			r.client.Events.Event(obj, corev1.EventTypeWarning, string(blocker.Reason), blocker.Message)
		}
	}
	return belay.Progress{RequeueAfter: pause, Blockers: []belay.Blocker{blocker}}, nil
}

// remember also forgets the writes that nobody has come back to.
func (r *Refusals) remember(key refusedWrite, latest refusal) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.known, func(_ refusedWrite, old refusal) bool {
		return r.client.Clock.Since(old.until) > 10*maxRefusalPause
	})
	r.known[key] = latest
}

func firstPause(blocker belay.Blocker) time.Duration {
	if blocker.Reason == belay.ReasonWebhookUnavailable {
		return outagePause
	}
	return denialPause
}

// Blocked adds to a step's progress the blocker for an error that BlockerFor
// knows, with a pause. It passes any other error on.
func Blocked(progress belay.Progress, err error) (belay.Progress, error) {
	blocker, ok := BlockerFor(err)
	if !ok {
		return progress, err
	}
	progress.Done, progress.RequeueAfter = false, firstPause(blocker)
	progress.Blockers = append(progress.Blockers, blocker)
	return progress, nil
}
