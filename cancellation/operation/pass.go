package operation

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
)

// How soon a step asks to be called again. An abort is looked at often at first,
// and less as the wait grows.
const (
	soonest = 200 * time.Millisecond
	latest  = 15 * time.Second
)

// pass is one look at one operation, and the writes that follow from it.
type pass[T any] struct {
	*Controller[T]
	subject cancellation.Subject
	// abort is the caller's request to cancel.
	abort owner.Verdict

	status standing
	// token has no State if there is none.
	token    cancellation.Token
	now      time.Time
	progress belay.Progress
}

func (p *pass[T]) run(ctx context.Context) (belay.Progress, error) {
	err := p.advance(ctx)
	// Nobody may be watching this process's log.
	if failure, _ := engine.Failed(err); len(failure.Blockers) > 0 && p.token.State != "" {
		err = errors.Join(err, p.owner().Report(ctx, p.d.Participant, engine.Distinct(p.progress.Blockers, failure.Blockers)))
	}
	pause := latest
	switch token := p.token; {
	case p.progress.Done:
		return p.progress, err
	case token.State == cancellation.Cancelled:
		pause = p.now.Sub(token.Cause.At) / 4
	case token.State == cancellation.Active:
		if pause = token.Window / 3; !token.Deadline.IsZero() {
			pause = min(pause, token.Deadline.Sub(p.now))
		}
	}
	p.progress.RequeueAfter = max(soonest, min(pause, latest))
	return p.progress, err
}

func (p *pass[T]) advance(ctx context.Context) (err error) {
	if err := p.owner().Read(ctx); err != nil || p.token.Settled() {
		p.progress.Done = p.token.Settled()
		return err
	}
	// Only Own has a participant in the last stage.
	if slices.ContainsFunc(p.token.Participants, func(r cancellation.Report) bool { return r.Stage == math.MaxInt32 }) {
		return fmt.Errorf("%s has another owner: give this operation a Name", p.token.Lease)
	}
	if p.status, err = p.observe(ctx); err != nil {
		return err
	}
	s := &p.status
	if p.token.State == "" && (s.object == nil || s.Finished != "") {
		p.progress.Done = true
		return nil
	}
	var malformed error
	if s.object != nil {
		s.request, malformed = annotations.Parse(p.subject.Kind, s.object)
	}
	if err := p.own(ctx); err != nil {
		return err
	}

	undo, unread := (*Undo)(nil), s.Incomplete
	if p.token.State == cancellation.Cancelled {
		undo, unread = s.undo(ctx)
	}
	plan := decide(*s, p.token, p.d.Participant, undo)
	if plan.outcome != "" {
		err := p.owner().Settle(ctx, plan.outcome, plan.note)
		p.progress.Done = err == nil
		return err
	}
	made, err := p.writer.InOrder(ctx, p.writes(plan.Undo))
	unusable, unread := engine.Failed(errors.Join(malformed, unread))
	p.progress.Actions = append(p.progress.Actions, made.Actions...)
	p.progress.Blockers = slices.Concat(made.Blockers, plan.Blockers, unusable.Blockers)
	if err != nil {
		return err
	}
	report := cancellation.Report{Participant: p.d.Participant, Stopped: plan.undone && !owner.Stopped(p.token, p.d.Participant.Name), Blockers: p.progress.Blockers}
	return errors.Join(unread, p.owner().Update(ctx, cancellation.Change{Report: &report}))
}

// observe comes after the token is read, so that the object is no older than a verdict.
func (p *pass[T]) observe(ctx context.Context) (s standing, err error) {
	object, err := p.resource.Get(ctx, p.client, p.subject.Namespace, p.subject.Name)
	if err != nil {
		return s, err
	}
	seen := Seen[T]{Subject: p.subject, Facts: maps.Clone(p.token.Facts)}
	if uid, _ := p.subject.Split(); object != nil && p.meta(object).GetUID() == uid {
		seen.Object, seen.Superseded, s.object = object, p.current(p.subject, object) != p.subject, p.meta(object)
	}
	s.Status, err = p.d.Observe(ctx, seen)
	return s, err
}

// undo returns nil if there is nothing that may be undone, or that is not known.
func (s standing) undo(ctx context.Context) (*Undo, error) {
	switch {
	case !s.abortable() || s.Incomplete != nil:
		return nil, s.Incomplete
	case s.Undo == nil:
		return nil, errors.New("the operation is cancelled, but its Status has no Undo")
	}
	undo, err := s.Undo(ctx)
	if err != nil {
		return nil, err
	}
	return &undo, nil
}

func (p *pass[T]) owner() owner.Owner {
	return owner.Owner{
		Tokens: p.tokens, Subject: p.subject, DryRun: p.d.DryRun, Token: &p.token, Now: &p.now,
		Did: func(action belay.Action) { p.progress.Actions = append(p.progress.Actions, action) },
	}
}

// own brings the token up to date: it exists, holds the facts, and has any verdict that is due.
func (p *pass[T]) own(ctx context.Context) error {
	s, o := p.status, p.owner()
	if s.Finished != "" {
		return nil
	}
	timeout := s.request.Timeout
	if timeout == 0 || p.d.Timeout > 0 && p.d.Timeout < timeout {
		timeout = p.d.Timeout
	}
	if s.Committed != "" {
		timeout = 0
	}
	// A pass that knows less must not remove another's facts.
	facts := maps.Clone(s.Facts)
	maps.DeleteFunc(facts, func(_, value string) bool { return value == "" })
	if err := o.Open(ctx, cancellation.Spec{Window: p.d.Window, Timeout: timeout, Facts: facts, Participants: []cancellation.Participant{p.d.Participant}}); err != nil {
		return err
	}
	if err := o.Update(ctx, cancellation.Change{Facts: facts, Timeout: timeout, Renew: s.Stalled == "" && owner.RenewalDue(p.token, p.now)}); err != nil {
		return err
	}
	return o.Decide(ctx, judge(s, p.abort, p.token.Window > 0 && !p.now.Before(p.token.Expires())))
}

func untyped(r Resource) kube.Resource[metav1.PartialObjectMetadata] {
	return kube.Resource[metav1.PartialObjectMetadata]{GVR: r.GroupVersionResource, Kind: r.Kind}
}

// writes confirms each by observing and deciding again.
func (p *pass[T]) writes(undo Undo) (writes []engine.Write) {
	again := undo.Again
	if again == nil {
		again = p.undoAgain
	}
	for _, w := range undo.Writes {
		resource := untyped(w.resource)
		writes = append(writes, engine.Write{
			Action: w.Action, Target: resource.Reference(w.object),
			Confirm: func(ctx context.Context) ([]belay.Blocker, error) {
				now, err := again(ctx)
				if err == nil && !slices.ContainsFunc(now.Writes, func(wanted Write) bool { return wanted.Action == w.Action && reflect.DeepEqual(wanted.patch, w.patch) }) {
					err = kube.ErrChanged
				}
				return nil, err
			},
			Do: func(ctx context.Context) error {
				if w.Verb == "delete" {
					return resource.Delete(ctx, p.client, w.object)
				}
				_, err := resource.Patch(ctx, p.client, w.object, w.patch)
				return err
			},
		})
	}
	return writes
}

func (p *pass[T]) undoAgain(ctx context.Context) (Undo, error) {
	s, err := p.observe(ctx)
	if err != nil {
		return Undo{}, err
	}
	undo, err := s.undo(ctx)
	return decide(s, p.token, p.d.Participant, undo).Undo, err
}
