package finalizer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
)

// ErrTooLate means that a finalizer cannot be added, because the object has
// gone or is being deleted.
var ErrTooLate = errors.New("the object has gone or is being deleted, and takes no new finalizer")

const (
	defaultGrace = time.Minute
	// poll is how often a step that waits asks to be called.
	poll = 2 * time.Second
	// attempts is how many races one step may lose before it asks to be called soon.
	attempts = 4
)

// Options says which finalizers an Editor may touch.
type Options struct {
	// Own lists the host's finalizers, which Add and Remove take. Every Hold
	// counts as the host's.
	Own []string
	// Allow lists other controllers' finalizers that Override may remove. Names
	// are matched exactly.
	Allow []string
	// Grace is how long after its deletion an object is left to its own
	// controllers, by the API server's clock. The default is a minute.
	Grace time.Duration
	// DryRun returns the actions without making them.
	DryRun bool
}

// Editor adds and removes finalizers. It is safe for concurrent use. Keep it
// between steps: it remembers a refused write, and waits before trying it again.
type Editor struct {
	client *kube.Client
	opts   Options
	writer *engine.Writer
}

// NewEditor returns an Editor. It needs get and patch on the objects that it is
// given and, for Override, create on Events.
func NewEditor(host belay.Host, opts Options) (*Editor, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	if opts.Grace < 0 {
		return nil, fmt.Errorf("finalizer.Options.Grace is negative: %v", opts.Grace)
	}
	for _, name := range slices.Concat(opts.Own, opts.Allow) {
		if err := validateName(name); err != nil {
			return nil, err
		}
		if slices.Contains(opts.Own, name) && slices.Contains(opts.Allow, name) {
			return nil, fmt.Errorf("finalizer %q is in both Own and Allow: it is the host's or another controller's", name)
		}
	}
	opts.Own, opts.Allow = slices.Clone(opts.Own), slices.Clone(opts.Allow)
	opts.Grace = cmp.Or(opts.Grace, defaultGrace)
	return &Editor{client: client, opts: opts, writer: engine.NewWriter(client, opts.DryRun)}, nil
}

func validateName(name string) error {
	if problems := validation.IsQualifiedName(name); len(problems) > 0 {
		return fmt.Errorf("%q is not a finalizer's name: %s", name, strings.Join(problems, "; "))
	}
	return nil
}

// Add puts one of the host's own finalizers on the object. It is done when the
// finalizer is there, and fails with ErrTooLate if it no longer can be.
func (e *Editor) Add(ctx context.Context, obj Object, name string) (belay.Progress, error) {
	if err := e.owns(name); err != nil {
		return belay.Progress{}, err
	}
	return e.step(ctx, obj, func(ctx context.Context, live *unstructured.Unstructured) (belay.Progress, error) {
		switch {
		case has(live, name):
			return belay.Progress{Done: true}, nil
		case live == nil || live.GetDeletionTimestamp() != nil:
			return belay.Progress{}, fmt.Errorf("add finalizer %s to %s: %w", name, obj.ref(), ErrTooLate)
		}
		action := belay.Action{Verb: "add finalizer", Object: obj.ref(), Detail: name}
		return e.act(kube.Live(ctx), live, action, Guard{}, func(ctx context.Context) error { return e.set(ctx, obj, live, name, true) })
	})
}

// Remove takes one of the host's own finalizers off the object. It is done when
// the finalizer or the object has gone.
func (e *Editor) Remove(ctx context.Context, obj Object, name string) (belay.Progress, error) {
	if err := e.owns(name); err != nil {
		return belay.Progress{}, err
	}
	return e.remove(ctx, obj, name, Guard{})
}

func (e *Editor) remove(ctx context.Context, obj Object, name string, guard Guard) (belay.Progress, error) {
	return e.step(ctx, obj, func(ctx context.Context, live *unstructured.Unstructured) (belay.Progress, error) {
		if !has(live, name) {
			return belay.Progress{Done: true}, nil
		}
		return e.act(ctx, live, removal(obj, name, guard.Why), guard, func(ctx context.Context) error { return e.set(ctx, obj, live, name, false) })
	})
}

func (e *Editor) owns(name string) error {
	if !e.isOwn(name) {
		return fmt.Errorf("finalizer %q is not in finalizer.Options.Own: list it there, or use Override if it is another controller's", name)
	}
	return validateName(name)
}

func (e *Editor) isOwn(name string) bool {
	return slices.Contains(e.opts.Own, name) || strings.HasPrefix(name, holdPrefix)
}

// judge decides on, and makes, at most one write. The object is nil if it has gone.
type judge func(ctx context.Context, live *unstructured.Unstructured) (belay.Progress, error)

// step reads the object and judges it, afresh after each lost race.
func (e *Editor) step(ctx context.Context, obj Object, judge judge) (belay.Progress, error) {
	if err := obj.validate(); err != nil {
		return belay.Progress{}, err
	}
	for range attempts {
		progress, err := e.attempt(ctx, obj, judge)
		if !kube.IsStale(err) {
			return engine.Result(progress, err)
		}
	}
	return engine.Failed(kube.ErrChanged)
}

func (e *Editor) attempt(ctx context.Context, obj Object, judge judge) (belay.Progress, error) {
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	live, err := obj.read(kube.Live(ctx), e.client)
	if err != nil {
		return belay.Progress{}, err
	}
	return judge(ctx, live)
}

func (e *Editor) act(ctx context.Context, live *unstructured.Unstructured, action belay.Action, guard Guard, do func(context.Context) error) (belay.Progress, error) {
	return e.writer.Write(ctx, engine.Write{
		Action: action, Target: live, Do: do,
		Confirm: func(ctx context.Context) ([]belay.Blocker, error) { return guard.check(ctx, live) },
	})
}

// set makes the finalizer present or absent, and checks the server's answer.
func (e *Editor) set(ctx context.Context, obj Object, live *unstructured.Unstructured, name string, present bool) error {
	names := slices.DeleteFunc(live.GetFinalizers(), func(other string) bool { return other == name })
	if present {
		names = append(names, name)
	}
	stored, err := obj.resource().Patch(ctx, e.client, live, kube.Fields{"metadata": kube.Fields{"finalizers": names}})
	if err == nil && has(stored, name) != present {
		return engine.ErrUndone
	}
	return err
}

func removal(obj Object, name, why string) belay.Action {
	if why != "" {
		name += ", as " + why
	}
	return belay.Action{Verb: "remove finalizer", Object: obj.ref(), Detail: name}
}

func waiting(blockers ...belay.Blocker) belay.Progress {
	return belay.Progress{RequeueAfter: poll, Blockers: blockers}
}

func has(live *unstructured.Unstructured, name string) bool {
	return live != nil && slices.Contains(live.GetFinalizers(), name)
}
